import re
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import patchwash
from patchwash import Cleaner, PatchwashError
from patchwash.clean.fillers import Filler
from patchwash.clean.learned import LearnedLocator
from patchwash.clean.locator import Locator
from patchwash.clean.locator_net import LocatorNet
from patchwash.export.graph import to_onnx

# 400 x 400 and 336 x 336 are ties for rounding the fillers' step; 403 x 611 has three levels.
SIZES = [(1, 1), (1, 9), (2, 3), (5, 5), (15, 25), (33, 47), (97, 64), (200, 230), (201, 224)]
SIZES += [(336, 336), (400, 400), (467, 611), (2, 2500)]
KINDS = ["learned", "tvr", "tvr-block", "lgs", "lgs-pyramid"]


def scenes(count, height, width):
    """8-bit images: faint grain, with a loud patch in a different place in each."""
    generator = torch.Generator().manual_seed(height * width)
    images = 0.1 + 0.04 * torch.rand(count, 3, height, width, generator=generator)
    images += torch.linspace(0, 0.1, width) + torch.linspace(0, 0.1, height)[:, None]
    for index, image in enumerate(images):
        patch = image[:, -height // 3 :, index * width // 3 : (index + 1) * width // 3]
        patch.copy_(torch.rand(patch.shape, generator=generator))
    return (images * 255).round() / 255


def seeded_locator():
    """An untrained net, with its heads and threshold set so that its masks are mixed."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        net = LocatorNet()
        for layer in net.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
    locator, images = LearnedLocator(net, 0.0), scenes(2, 96, 96)
    for head in (net.head, net.near_head):
        head.weight.copy_(head.weight[:1].abs())
        head.bias.zero_()
    for head, logits in zip((net.head, net.near_head), net(images).unbind(1), strict=True):
        head.bias.sub_(logits.quantile(0.7))
        head.weight.mul_(20), head.bias.mul_(20)  # so that the outline's slack decides little
    locator.threshold = next(locator.evidence(images))[1].quantile(0.78)
    return locator


@cache
def exported(kind):
    if kind == "learned":
        cleaner = Cleaner("tvr", filler="generator")
        cleaner.locator = seeded_locator()
    elif kind == "tvr-block":
        cleaner = Cleaner("tvr", block=7, filler="black")
    else:
        method, _, filler = kind.partition("-")
        cleaner = Cleaner(method, filler=filler or None)
    model = to_onnx(cleaner)
    return cleaner, model, load(model)


def load(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda images: map(torch.from_numpy, session.run(None, {"images": images.numpy()}))


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_pytorch(kind, size):
    cleaner, _, run = exported(kind)
    images = scenes(2, *size)
    cleaned, mask = run(images)
    expected = cleaner.locate(images)
    if kind == "learned":
        assert (cleaner.score(images)[mask != expected].abs() < 1e-3).all()
    else:
        torch.testing.assert_close(mask, expected, rtol=0, atol=1e-5 if "lgs" in kind else 0)
    if min(size) > 60:
        assert 0 < mask.mean() < 0.9
    torch.testing.assert_close(cleaned, cleaner.fill(images, mask), rtol=0, atol=1e-4)
    assert torch.equal(cleaned * (mask == 0), images * (mask == 0))


@pytest.mark.parametrize("kind", ["learned", "tvr", "lgs"])
def test_masks_of_a_single_column(kind):
    cleaner, _, run = exported(kind)
    images = scenes(3, 41, 1)
    torch.testing.assert_close(list(run(images))[1], cleaner.locate(images))


def test_fill_of_an_upright_image_masked_from_side_to_side():
    cleaner, _, run = exported("lgs-pyramid")
    images = scenes(1, 58, 12)
    torch.testing.assert_close(next(run(images)), cleaner(images), rtol=0, atol=1e-4)


def test_coarse_levels_count():
    """Guards the comparison above, which would prove little if the finest level decided alone."""
    locator, images = exported("learned")[0].locator, scenes(2, 467, 611)
    levels = list(locator.evidence(images))
    masks = [locator.combine(levels[:count]) > 0 for count in range(1, len(levels) + 1)]
    assert len(masks) >= 3
    assert all((finer != coarser).any() for finer, coarser in pairwise(masks))


@pytest.mark.parametrize("kind", KINDS)
def test_clean_images_pass_through_alone_and_beside_patched_ones(kind):
    cleaner, _, run = exported(kind)
    patched = scenes(1, 96, 96)
    images = torch.cat([patched, torch.full_like(patched, 0.1), patched.flip(1)])
    cleaned, mask = run(images)
    assert mask.flatten(1).any(1).tolist() == [True, False, True]
    torch.testing.assert_close(cleaned, cleaner.fill(images, mask), rtol=0, atol=1e-4)
    cleaned, mask = run(images[1:2])
    assert torch.equal(cleaned, images[1:2])
    assert torch.equal(mask, torch.zeros(1, 1, 96, 96))


@pytest.mark.parametrize("kind", KINDS)
def test_empty_batch(kind):
    cleaned, mask = exported(kind)[2](torch.zeros(0, 3, 20, 30))
    assert (cleaned.shape, mask.shape) == ((0, 3, 20, 30), (0, 1, 20, 30))


@pytest.mark.parametrize("block", [8, 300])
def test_tvr_keeps_ties_and_sees_one_level_more(block):
    # Mirrored blocks have the same TV, but add it up in another order.
    tile = torch.randint(255, (1, 3, block, block), generator=torch.Generator().manual_seed(0))
    tile[..., :2, :2] = 100
    row = torch.cat([tile, tile.flip(2), tile.flip(3), tile.transpose(2, 3)], 3)
    levels = torch.cat([row, row], 2)
    run = load(to_onnx(Cleaner("tvr", block=block)))
    assert not list(run(levels / 255))[1].any()
    levels[0, 1, 0, 0] += 1
    _, mask = run(levels / 255)
    assert mask.sum() == mask[..., :block, :block].sum() == block**2


@pytest.mark.parametrize("kind", KINDS)
def test_file_is_standard_quiet_and_names_no_local_path(kind, capfd):
    model = exported(kind)[1]
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
    assert [each.name for each in model.graph.output] == ["cleaned", "mask"]
    content = model.SerializeToString()
    for trace in (Path(patchwash.__file__).parent, sys.prefix, '.py"', "stack_trace"):
        assert str(trace).encode() not in content
    load(model)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("part", "own"), [("locator", Locator()), ("filler", Filler())])
def test_unknown_parts_are_refused(part, own):
    cleaner = Cleaner("lgs")
    setattr(cleaner, part, own)
    with pytest.raises(PatchwashError, match=f"the {part} .* cannot be exported"):
        to_onnx(cleaner)


def test_the_documented_snippet_needs_no_torch(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "deploy.md"
    snippet, *_ = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    cleaner, model, _ = exported("learned")
    onnx.save(model, tmp_path / "cleaner.onnx")
    images = scenes(1, 60, 90)
    photo = (images[0].permute(1, 2, 0) * 255).round().byte().numpy()
    Image.fromarray(photo).save(tmp_path / "photo.png")
    barred = "import sys; sys.modules.update(torch=None, patchwash=None, onnx=None)\n"
    output = subprocess.check_output([sys.executable, "-c", barred + snippet], cwd=tmp_path)
    assert output.strip() == b"patch found"
    expected = cleaner(images)[0].permute(1, 2, 0).numpy() * 255
    assert np.abs(np.asarray(Image.open(tmp_path / "cleaned.png")) - expected).max() < 0.53
