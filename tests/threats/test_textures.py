import colorsys
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

from patchwash.attacks.rules import Adam
from patchwash.errors import PatchwashError
from patchwash.threats.expandable import RandomCrops, Toroidal
from patchwash.threats.generated import Generated, ToroidalLatent
from patchwash.threats.limited import HsvLimited, Smoothed
from patchwash.threats.pattern import Layered
from patchwash.threats.texture_networks import CELL, LATENT, PARAMETERS, TextureNetworks

SIZE = (32, 40)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def lively(pattern):
    """Parameters far from the start, so that no layer is zero."""
    start = pattern.init(seeded())
    return pattern.project(start + 0.1 * torch.randn(start.shape, generator=seeded(1)))


TC_EGA = ToroidalLatent(lively(Generated(SIZE)), SIZE)
TILED = [Toroidal(SIZE, (50, 37)), TC_EGA, Smoothed(Toroidal(SIZE), 2), HsvLimited(TC_EGA, (0, 90))]
EXPANDABLE = [RandomCrops(SIZE), Generated(SIZE), *TILED]


def name(pattern):
    return type(pattern).__name__


def seams(pattern):
    """Down and across: the step between two copies over the steps inside, in 16 textures."""
    starts = [pattern.init(seeded(seed)) for seed in range(16)]
    tiles = torch.stack([pattern.picture(start) for start in starts])
    for lines in (tiles, tiles.mT):
        # Averaged along the line, so that pixel noise does not hide a break in coarse shapes.
        steps = functional.avg_pool2d(lines - lines.roll(1, 2), (1, 8)).square().mean((0, 1, 3))
        yield steps[0] / steps[1:].amax()


@pytest.mark.parametrize("pattern", TILED, ids=name)
def test_toroidal_patterns_have_no_seam(pattern):
    assert max(seams(pattern)) < 1.3
    tile = pattern.picture(lively(pattern))
    assert tile.shape[1:] == pattern.period
    large = pattern.picture(lively(pattern), (150, 170))
    assert torch.equal(large, tile.repeat(1, 5, 5)[:, :150, :170])


def test_the_check_finds_the_seam_of_a_tiled_cloth():
    assert min(seams(RandomCrops(SIZE))) > 2


@pytest.mark.parametrize("pattern", EXPANDABLE, ids=name)
def test_a_larger_picture_holds_the_smaller(pattern):
    large = pattern.picture(lively(pattern), (301, 203))
    assert pattern.expandable
    assert large.shape == (3, 301, 203)
    assert 0 <= large.min() < large.max() <= 1
    torch.testing.assert_close(pattern.picture(lively(pattern), (21, 47)), large[:, :21, :47])


@pytest.mark.parametrize("pattern", [RandomCrops(SIZE), *TILED], ids=name)
def test_pieces_are_cut_from_what_is_exported(pattern):
    parameters = lively(pattern)
    large = pattern.picture(parameters, (128, 128))
    rows, columns = pattern.period or (33, 41)
    pieces = pattern.pieces(parameters, torch.tensor([[0, 0.999, 0], [0.999, 0, 0]]))
    torch.testing.assert_close(pieces[0], large[:, :32, columns - 1 : columns + 39])
    torch.testing.assert_close(pieces[1], large[:, rows - 1 : rows + 31, :40])


def test_generator_is_translation_equivariant():
    generate = TextureNetworks(torch.randn(PARAMETERS, generator=seeded())).generate
    latents = torch.randn(1, LATENT, 7, 8, generator=seeded())
    part = generate(latents)[..., CELL:-CELL, 2 * CELL : -CELL]
    torch.testing.assert_close(generate(latents[..., 1:-1, 2:-1]), part, atol=1e-4, rtol=0)


def test_rolling_the_latent_tile_rolls_the_picture():
    latents = TC_EGA.init(seeded()).view(LATENT, 4, 4)
    rolled = TC_EGA.picture(latents.roll((1, 2), (1, 2)).flatten())
    torch.testing.assert_close(rolled, TC_EGA.picture(latents.flatten()).roll((16, 32), (1, 2)))


def test_draws_alone_fix_a_generated_piece():
    pattern, draws = Generated(SIZE), torch.rand(3, 3, generator=seeded())
    state = torch.get_rng_state()
    pieces = pattern.pieces(pattern.init(seeded()), draws)
    torch.testing.assert_close(pattern.pieces(pattern.init(seeded()), draws[1:2]), pieces[1:2])
    assert (pieces[0] - pieces[1]).std() > 0.1
    assert torch.equal(state, torch.get_rng_state())


def descend(pattern, loss, steps):
    generator = seeded()
    current = pattern.init(generator)[None]
    threat = SimpleNamespace(project=lambda rows, _: pattern.project(rows[0])[None])
    rule, losses = Adam(threat, current, steps, pattern.step_size), []
    for step in range(steps):
        leaf = current[0].detach().requires_grad_()
        value = loss(leaf, torch.rand(2, 3, generator=generator))
        current = rule.move(current, torch.autograd.grad(value, leaf)[0][None], value, None, step)
        losses.append(value.item())
    return losses[0], np.mean(losses[-10:])


@pytest.mark.parametrize("pattern", EXPANDABLE, ids=name)
def test_every_pattern_learns_to_excite_a_filter(pattern):
    stripes = torch.sin(torch.arange(12) * math.pi / 6).expand(1, 3, 12, 12)

    def loss(parameters, draws):
        return -functional.conv2d(pattern.pieces(parameters, draws), stripes, stride=3).abs().mean()

    first, last = descend(pattern, loss, 60)
    assert last < 2.5 * first < 0


def test_information_loss_falls_below_what_independence_allows():
    pattern = Generated(SIZE)
    assert descend(pattern, pattern.penalty, 100)[1] < 0.8 * 0.5 * 2 * math.log(2)


@pytest.mark.parametrize(
    ("pattern", "mode"), [(Toroidal(SIZE, (5, 37)), "wrap"), (Layered(SIZE), "nearest")]
)
def test_smoothing_equals_scipy(pattern, mode):
    parameters = lively(pattern)
    true = ndimage.gaussian_filter(pattern.picture(parameters), (0, 2, 2), mode=mode, truncate=3)
    np.testing.assert_allclose(Smoothed(pattern, 2).picture(parameters), true, atol=1e-5)


@pytest.mark.parametrize(("hue", "span"), [((330, 30), 60), ((-20, 200), 220), ((90, 90), 0)])
def test_hsv_limits_hold_and_are_reached(hue, span):
    pattern = HsvLimited(Layered(SIZE), hue, (0.3, 0.8), (0.2, 0.6))
    picture = pattern.picture(20 * lively(pattern), (45, 45))
    found = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in picture.flatten(1).T.tolist()])
    found[:, 0] = (360 * found[:, 0] - hue[0] + 1) % 360 - 1
    np.testing.assert_allclose(found.min(0), [0, 0.3, 0.2], atol=2e-4)
    np.testing.assert_allclose(found.max(0), [span, 0.8, 0.6], atol=2e-4)


@pytest.mark.parametrize("level", [-0.5, 0.0, 0.5])
def test_hsv_gradients_live_at_grey_and_at_the_limits(level):
    pattern = HsvLimited(Layered((1, 1), layers=1), (300, 60), (0.2, 0.9), (0.2, 0.9))
    slopes = torch.autograd.functional.jacobian(pattern.picture, torch.full((3,), level))
    assert slopes.isfinite().all()
    assert slopes.view(3, 3).abs().amax(0).min() > 0.01


@pytest.mark.parametrize(
    "build",
    [
        lambda: RandomCrops(SIZE, (64, 39)),
        lambda: Toroidal(SIZE, (0, 8)),
        lambda: ToroidalLatent(torch.zeros(5), SIZE),
        lambda: Smoothed(Layered(SIZE), -1),
        lambda: HsvLimited(Layered(SIZE), saturation=(20, 80)),
        lambda: HsvLimited(Layered(SIZE), hue=(0, math.nan)),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(PatchwashError):
        build()
