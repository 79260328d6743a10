import copy
from pathlib import Path

import pytest
import torch

import patchwash as pw
from patchwash.attacks import GradientError
from patchwash.attacks.crops import Crops
from patchwash.attacks.detector_patches import METHODS, Plan, try_on
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.errors import PatchwashError
from patchwash.threats.printed import Printed
from patchwash.threats.worn import NEIGHBOUR, WEARER

CPU = torch.device("cpu")
BOXES = [torch.tensor([[8.0 + 6 * n, 10, 48 + 6 * n, 54 + 2 * n]]) for n in range(4)]
IMAGES = torch.full((4, 3, 70, 90), 0.1)
for image, ((left, top, right, bottom),) in zip(IMAGES, (b.int() for b in BOXES), strict=True):
    image[:, top:bottom, left:right] = 0.95


def toy(name="toy"):
    return pw.load_detector(f"{Path(__file__).with_name('toy_detector.py')}:{name}")


def attack(detector=None, images=IMAGES, boxes=BOXES, **options):
    options = {"size": 48, "patch_size": 16, "steps": 15, "batch_size": 2} | options
    return pw.attacks.detector_patch(detector or toy(), images, boxes, **options)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_hides_what_its_start_and_noise_do_not(method):
    start, trained = (
        attack(method=method, steps=steps) for steps in (0, 40 if method == "tc-ega" else 25)
    )
    assert trained.found_clean.all() and trained.success.all() and not trained.found.any()
    before, after = (
        toy().eval().candidates(r.images).score_logits[..., 1] for r in (start, trained)
    )
    assert after.mean() < before.mean() - 1
    victim = DetectorVictim(toy().eval(), "person")
    noise = Printed(trained.patch, trained.outline).control("random")
    (tried,) = try_on(victim, Crops(IMAGES, BOXES, 48), Plan.of(method).wear(noise), 0)
    assert tried.found(0.5).float().mean() >= 0.75


def test_the_result_is_what_the_detector_says_of_8_bit_pictures():
    for steps in (0, 15):
        r = attack(steps=steps)
        assert torch.equal(r.images, (255 * r.images).round() / 255)
        assert r.found.tolist() == [len(each["boxes"]) > 0 for each in toy().eval()(r.images)]
        clean = Crops(IMAGES, BOXES, 48).fixed(range(4), CPU).images
        assert torch.equal(r.images * (r.mask == 0), clean * (r.mask == 0))


@pytest.mark.parametrize("fails", [False, True])
def test_the_detector_and_the_random_state_are_left_as_they_were(fails):
    detector = toy().train()
    detector.norm.bias.requires_grad = False
    weights, state = copy.deepcopy(detector.state_dict()), torch.get_rng_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            attack(detector, on_step=lambda step: 1 / (3 - step))
    else:
        attack(detector)
    torch.testing.assert_close(detector.state_dict(), weights, rtol=0, atol=0)
    assert all(module.training for module in detector.modules())
    assert [(p.requires_grad, p.grad) for p in detector.parameters()] == [
        (True, None),
        (False, None),
    ]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("method", ["t-shirt", "tc-ega"])
def test_a_seed_fixes_the_result_in_any_gradient_mode(method):
    first = attack(method=method, steps=4)
    for mode in (torch.no_grad, torch.inference_mode):
        detector = toy()
        with mode():
            again = attack(detector, IMAGES.clone(), method=method, steps=4)
        assert torch.equal(first.patch, again.patch) and torch.equal(first.images, again.images)
    assert not torch.equal(first.patch, attack(method=method, steps=4, seed=1).patch)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    detector = toy().to(dtype)
    assert attack(detector, IMAGES.to(dtype)).success.all()
    assert detector.norm.weight.dtype == dtype


def test_grey_images_of_mixed_sizes_without_labels():
    images = [IMAGES[0, :1], IMAGES[1, :1, :60, :75]]
    r = attack(images=images, boxes=None, patch_size=(20, 12))
    assert r.success.tolist() == [True, True] and r.patch.shape == (3, 20, 12)


@pytest.mark.parametrize("name", ["detached", "rounded", "undefined"])
def test_a_blind_search_is_reported_though_penalties_have_a_gradient(name):
    with pytest.raises(GradientError) as caught:
        attack(toy(name), method="thys", steps=4)
    assert caught.value.result.inconclusive.all()


def test_an_ensemble_is_fooled_as_a_whole_whatever_it_numbers_the_class():
    red, blue = toy("red").eval(), toy("blue").eval()
    alone, both = attack(red), attack([red, blue])
    assert alone.success.all() and all(len(each["boxes"]) for each in blue(alone.images))
    assert both.success.all()
    assert not any(len(each["boxes"]) for one in (red, blue) for each in one(both.images))
    unmoved = toy("detached")
    unmoved.norm.bias.data += 1  # sees no darkness
    assert not attack([red, unmoved]).success.any()


@pytest.mark.parametrize("method", METHODS)
def test_textures_export_at_any_size(method):
    r = attack(method=method, steps=2)
    assert r.texture((37, 150)).shape == (3, 37, 150)
    torch.testing.assert_close(r.texture(r.patch.shape[1:]), r.patch, atol=0.5 / 255 + 1e-6, rtol=0)


@pytest.mark.parametrize("look", [{}, {"blur": 1.0}, {"hue": (330, 30)}])
@pytest.mark.parametrize("method", ["tca", "tc-ega"])
def test_toroidal_textures_repeat_without_a_seam(method, look):
    r = attack(method=method, steps=4, patch_size=64, **look)
    cloth = r.texture((128, 128))
    torch.testing.assert_close(cloth, cloth[:, :64, :64].repeat(1, 2, 2))
    for dim in (1, 2):
        jumps = cloth.diff(dim=dim).abs().mean((0, 3 - dim))
        assert jumps[63] < 1.25 * jumps[:63].max()


def test_crops_keep_their_boxes_on_the_objects():
    boxes = torch.tensor([[20.0, 5, 60, 65], [62, 30, 72, 40]])
    image = torch.zeros(3, 70, 140)
    image[0, 5:65, 20:60], image[2, 30:40, 62:72] = 1, 1
    crops = Crops([image], [boxes], 96)
    assert (len(crops), len(boxes)) == (1, 2)
    batch = crops.sample(20, torch.Generator().manual_seed(0), CPU)
    assert (batch.labels[:, 1, 4] == NEIGHBOUR).any()
    for crop, truth in zip(batch.images, batch.labels, strict=True):
        for role, channel in ((WEARER, 0), (NEIGHBOUR, 2)):
            places = (crop[channel] - crop[1] > 0.5).nonzero().flip(1)
            if len(places):
                seen = torch.cat([places.amin(0), places.amax(0) + 1]).float()
                torch.testing.assert_close(
                    truth[truth[:, 4] == role][0, :4], seen, atol=1.5, rtol=0
                )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "dpatch"}, "unknown method"),
        ({"colour": 1}, "unknown option"),
        ({"label": "tram"}, "tram"),
        ({"scale": 25}, "scale must lie"),
        ({"tv_weight": -1}, "tv_weight"),
        ({"pick": "top", "iou": 0.2}, "no threshold"),
        ({"harmony_hue": 10}, "needs a harmony"),
        ({"palette": ((0, 0, 0),)}, "print weight"),
        ({"stealth": 1}, "needs a defence"),
        ({"images": 255 * IMAGES}, "divide by 255"),
        ({"boxes": BOXES[:2]}, "one for each image"),
        ({"boxes": [box / 90 for box in BOXES]}, "at least 32 px"),
        ({"boxes": [box / 0 for box in BOXES]}, "infinite"),
        ({"detector": torch.nn.Flatten()}, "needs a detector"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(PatchwashError, match=cause):
        attack(**options)
