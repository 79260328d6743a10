import copy

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms, tv_tensors

import patchwash as pw
from patchwash.audit.demo import PATCH
from patchwash.clean.fillers import pyramid_fill

METHODS = ["learned", "tvr", "lgs"]
FILLERS = ["black", "pyramid", "generator"]


def patched_cat():
    pixels = data.chelsea()[:240, :300].copy()
    pixels[100:150, 60:110] = np.array(Image.open(PATCH))
    return pixels


def as_images(pixels):
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 255


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_only_masked_pixels_change(method, dtype):
    images = torch.cat([as_images(patched_cat()), torch.full((1, 3, 240, 300), 0.3)]).to(dtype)
    original, cleaner = images.clone(), pw.Cleaner(method)
    cleaned, mask = cleaner(images), cleaner.locate(images)
    assert torch.equal(images, original)
    assert (cleaned.dtype, mask.dtype, mask.shape) == (dtype, dtype, (2, 1, 240, 300))
    outside = (mask == 0).expand_as(images)
    assert torch.equal(cleaned[outside], images[outside])
    assert (cleaned != images)[0, :, 100:150, 60:110].float().mean() > 0.5
    assert 0 <= cleaned.min() <= cleaned.max() <= 1
    assert not mask[1].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "shape", [(0, 3, 9, 9), (1, 1, 1, 1), (2, 3, 1, 40), (3, 33, 2), (1, 70, 9)]
)
def test_any_shape_works(method, shape):
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    cleaner = pw.Cleaner(method)
    mask_shape = (*shape[:-3], 1, *shape[-2:])
    assert cleaner(images).shape == shape
    assert cleaner.locate(images).shape == cleaner.score(images).shape == mask_shape


@pytest.mark.parametrize("method", METHODS)
def test_decoded_pixels_and_tensors_give_the_same_result(method):
    pixels = np.array(Image.fromarray(patched_cat()).resize((701, 563), 0))
    cleaner, images = pw.Cleaner(method), as_images(pixels)
    finding = cleaner.clean_pixels(pixels)
    assert np.array_equal(finding.mask > 0, cleaner.locate(images)[0, 0] > 0)
    assert (as_images(pixels) - cleaner(images)).abs().max() < 0.51 / 255


@pytest.mark.parametrize("filler", FILLERS)
@pytest.mark.parametrize("size", [(40, 57), (500, 731)])
def test_no_filler_reads_under_the_mask(filler, size):
    torch.manual_seed(0)
    images, other = torch.rand(2, 1, 3, *size)
    mask = torch.nn.functional.interpolate(torch.rand(1, 1, 7, 9), size) > 0.7
    mask |= torch.rand(mask.shape) > 0.95
    cleaner = pw.Cleaner("tvr", filler=filler)
    filled = cleaner.fill(images.requires_grad_(), mask)
    assert torch.equal(filled, cleaner.fill(torch.where(mask, other, images), mask))
    (gradient,) = torch.autograd.grad(filled.sum(), images)
    assert not gradient[mask.expand_as(images)].any()


@pytest.mark.parametrize("size", [(31, 18), (900, 640)])
def test_the_pyramid_continues_a_plain_colour(size):
    images = torch.tensor([0.2, 0.5, 0.9]).view(1, 3, 1, 1).expand(1, 3, *size)
    mask = torch.ones(1, 1, *size, dtype=torch.bool)
    mask[..., :5, :5] = False
    torch.testing.assert_close(pw.Cleaner("tvr").fill(images * ~mask, mask), images)


@pytest.mark.parametrize("box", [np.s_[96:151, 63:104], np.s_[127:129, 128:160], np.s_[230:, :3]])
def test_the_generator_gives_the_same_near_the_holes_as_on_the_whole_picture(box):
    filler, images = pw.Cleaner().filler, as_images(patched_cat())
    holes = torch.zeros(1, 1, 240, 300, dtype=torch.bool)
    holes[0, 0][box] = True
    whole = filler.correct(pyramid_fill(images, holes), holes)
    torch.testing.assert_close(filler(images, holes), whole)


def test_the_pyramid_is_differentiable():
    images = torch.rand(1, 1, 6, 7, dtype=torch.double).mul(0.8).add(0.1).requires_grad_()
    mask = torch.zeros(1, 1, 6, 7, dtype=torch.bool)
    mask[..., 1:4, 2:6] = True
    assert torch.autograd.gradcheck(lambda x: pw.Cleaner("tvr").fill(x, mask), images)


def test_lgs_equals_a_literal_loop():
    pixels = patched_cat()[70:163, 30:147]
    grey = np.pad(pixels / 255 @ [0.299, 0.587, 0.114], (0, 1), "edge")
    g = np.hypot(np.diff(grey, axis=0)[:, :-1], np.diff(grey, axis=1)[:-1])
    g = (g - g.min()) / (g.max() - g.min())
    kept = np.zeros_like(g)
    for top in [*range(0, 93 - 15, 10), 93 - 15]:
        for left in [*range(0, 117 - 15, 10), 117 - 15]:
            window = np.s_[top : top + 15, left : left + 15]
            if g[window].mean() > 0.1:
                kept[window] = g[window]
    expected = pixels / 255 * (1 - np.clip(2.3 * kept, 0, 1))[..., None]
    assert 0 < (kept > 0).mean() < 0.8
    cleaned = pw.Cleaner("lgs")(as_images(pixels.copy()))[0].permute(1, 2, 0)
    np.testing.assert_allclose(cleaned, expected, atol=1e-5)


class Cats(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(Image.fromarray(patched_cat()))


@pytest.mark.parametrize("method", METHODS)
def test_as_a_transform_in_a_worker(method):
    cleaner = pw.Cleaner(method)
    transform = transforms.Compose([transforms.ToTensor(), copy.deepcopy(cleaner)])
    (batch,) = DataLoader(Cats(transform), batch_size=2, num_workers=1)
    torch.testing.assert_close(batch[:1], cleaner(as_images(patched_cat())))


def test_the_state_dict_carries_the_sensitivity():
    saved, loaded, images = pw.Cleaner(sensitivity=1), pw.Cleaner(), as_images(patched_cat())
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.score(images), saved.score(images))


def test_a_tagged_image_stays_tagged():
    image = tv_tensors.Image(as_images(patched_cat())[0])
    assert isinstance(pw.Cleaner()(image), tv_tensors.Image)


def test_making_a_cleaner_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    pw.Cleaner()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.full((1, 3, 8, 8), 200.0), "0..255"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "0..255"),
        (torch.linspace(-2, 2, 192).view(1, 3, 8, 8), "normalised"),
        (torch.zeros(1, 8, 8, 3), "channels-last"),
        (torch.zeros(8, 8, 3), "channels-last"),
        (torch.full((1, 3, 8, 8), torch.nan), "NaN"),
        (np.zeros((8, 8, 3)), "ToTensor"),
    ],
)
def test_other_conventions_are_refused_by_name(images, cause):
    with pytest.raises(pw.PatchwashError, match=cause):
        pw.Cleaner()(images)


def test_rounding_error_at_the_ends_is_not_refused():
    images = torch.full((1, 3, 32, 32), 1 + 1e-6)
    assert torch.equal(pw.Cleaner()(images), images)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "magic"}, "choose from learned, tvr, lgs"),
        ({"filler": "telea"}, "unknown filler"),
        ({"block": 28}, "setting of the method 'tvr'"),
        ({"method": "tvr", "block": 1}, "at least 2"),
        ({"sensitivity": 3}, r"\[0, 1\]"),
        ({"weights": "missing.safetensors"}, "cannot read"),
        ({"weights": PATCH}, "cannot read"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(pw.PatchwashError, match=cause):
        pw.Cleaner(**settings)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_agrees_with_the_cpu(method):
    images = as_images(patched_cat())
    cleaned = pw.Cleaner(method).cuda()(images.cuda())
    assert cleaned.is_cuda
    assert (cleaned.cpu() - pw.Cleaner(method)(images)).abs().mean() < 1e-3
