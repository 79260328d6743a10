import math

import pytest
import torch
from torch.nn import functional

from patchwash.attacks.detector_patches import Plan
from patchwash.scene.printer import PrinterMap
from patchwash.scene.printing import PRINTABLE_COLOURS
from patchwash.scene.tps import ClothWarp
from patchwash.threats.generated import Generated
from patchwash.threats.on_boxes import OnBoxes
from patchwash.threats.pattern import Layered
from patchwash.threats.printed import Printed
from patchwash.threats.worn import NEIGHBOUR, PADDING, WEARER

BOX = [60.0, 20, 180, 180]  # its diagonal is 200
STILL = {"rotation": 0, "shift": 0}


def seeded():
    return torch.Generator().manual_seed(0)


def wear(colours, truth=((*BOX, WEARER),), count=1, channels=3, background=0.0, **settings):
    threat = OnBoxes(Printed(colours, torch.ones(colours.shape[1:])), **settings)
    images = torch.full((count, channels, 200, 240), background)
    draws, truths = threat.draw(count, seeded(), "cpu"), torch.tensor([truth] * count)
    return *threat.apply(threat.init(images, seeded()), images, truths, draws)[:2], draws


def test_an_upright_patch_lands_pixel_for_pixel():
    colours = torch.rand(3, 50, 50, generator=seeded())
    images, mask, _ = wear(colours, scale=0.25, **STILL)
    torch.testing.assert_close(
        images[0], functional.pad(colours, (95, 95, 75, 75)), atol=1e-4, rtol=0
    )
    assert mask.sum().item() == pytest.approx(50**2)


@pytest.mark.parametrize("shape", [(8, 8), (20, 45), (300, 300)])
@pytest.mark.parametrize("scale", [0.1, 0.3])
def test_the_side_is_scale_times_the_diagonal_at_any_angle(shape, scale):
    _, mask, _ = wear(torch.ones(3, *shape), count=6, scale=scale, rotation=180, shift=0)
    assert mask.sum((1, 2, 3)).sqrt().tolist() == pytest.approx([200 * scale] * 6, rel=0.005)


def test_only_wearers_wear_it_and_the_edge_cuts_it():
    truth = ((*BOX, NEIGHBOUR), (-60, 20, 60, 180, WEARER), (PADDING,) * 5)
    images, mask, _ = wear(torch.ones(3, 50, 50), truth, channels=1, **STILL)
    assert mask.sum().item() == pytest.approx(25 * 50) and not mask[..., 26:].any()
    torch.testing.assert_close(images, mask)


def test_folds_follow_the_exact_spline_and_are_not_cut_off():
    warp, steps = ClothWarp(0.25), (torch.arange(100) + 0.5) / 100
    ramps = torch.stack([*torch.meshgrid(steps, steps, indexing="xy"), torch.ones(100, 100)])
    images, mask, draws = wear(ramps, count=3, scale=0.5, warp=warp, **STILL)
    xs, ys = ((torch.arange(side) + 0.5 - side / 2) / 50 for side in (240, 200))
    worn = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).expand(3, -1, -1, -1)
    flat = worn + warp.displacement(worn.clamp(-1, 1), draws[:, -warp.draws :])
    inside = flat.abs().amax(3) < 0.95
    assert (mask[:, 0][inside] > 0.999).all() and not mask[:, 0][flat.abs().amax(3) > 1.05].any()
    shown = 2 * images[:, :2].movedim(1, 3) - 1
    assert (shown - flat)[inside].abs().max() < 0.025 < (shown - worn)[inside].abs().max()


def test_the_printer_changes_the_pattern_and_ambient_light_the_scene():
    chart = torch.rand(30, 3, generator=seeded())
    printer = PrinterMap.fitted(chart, chart / 2)
    colours = torch.full((3, 50, 50), 0.8)
    images, _, _ = wear(colours, count=20, background=0.2, printer=printer, ambient=0.3, **STILL)
    gains = images[:, 0, 0, 0] / 0.2
    assert 0.7 <= gains.min() < 0.85 and 1.15 < gains.max() <= 1.3
    torch.testing.assert_close(images[:, 0, 100, 120], 0.4 * gains)


def test_the_gradient_of_the_whole_chain():
    threat = OnBoxes(Layered((4, 4), 2), grain=0.05, warp=ClothWarp(), scale=0.5, ambient=0.1)
    images = torch.full((1, 3, 10, 10), 0.3, dtype=torch.float64)
    truth, draws = torch.tensor([[[1.0, 1, 9, 9, WEARER]]]), threat.draw(1, seeded(), "cpu")
    start = threat.init(images, seeded()).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda p: threat.apply(p, images, truth, draws).images, start, fast_mode=True
    )


@pytest.mark.parametrize("contrast", [0.01, 1])
def test_thys_penalties_have_the_published_scale(contrast):
    patch = 0.5 + contrast * (torch.rand(3, 9, 9, generator=seeded()) - 0.5)
    steps = (patch[:, 1:] - patch[:, :-1]).abs().sum() + (
        patch[..., 1:] - patch[..., :-1]
    ).abs().sum()
    pixels = patch.flatten(1).T.tolist()
    distances = sum(min(math.dist(p, colour) for colour in PRINTABLE_COLOURS) for p in pixels)
    expected = max(2.5 * steps.item() / patch.numel(), 0.1) + 0.01 * distances / patch.numel()
    threat = Plan.of("thys").wear(Printed(patch, torch.ones(9, 9)))
    penalty = threat.penalty(torch.zeros(4, 0), None, threat.draw(4, seeded(), "cpu"))
    assert penalty.mean().item() == pytest.approx(expected, rel=1e-5)


def test_a_batch_in_parts_bears_its_penalty_once():
    threat = OnBoxes(Generated((16, 16)))
    parameters, draws = threat.init(torch.zeros(6), seeded()), threat.draw(6, seeded(), "cpu")
    first, later = (threat.penalty(parameters[:3], None, part) for part in draws.split(3))
    torch.testing.assert_close(first.sum() / 6, threat.pattern.penalty(parameters[0], draws))
    assert later == 0


def test_a_huge_patch_is_shrunk_once_for_all_wearers():
    printed = Printed(torch.ones(3, 1024, 600), torch.ones(1024, 600))
    assert printed.pieces(torch.zeros(0), torch.zeros(2, 3)).shape == (2, 3, 512, 300)
    assert printed.outline(torch.zeros(0)).shape == (512, 300)
