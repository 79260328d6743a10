import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from patchwash.errors import PatchwashError
from patchwash.threats.harmony import Harmony
from patchwash.threats.limited import HsvLimited, Smoothed
from patchwash.threats.reworked import Reworked

SIZE = 40, 56


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def extreme(pattern, seed=0):
    """Far outside the bounds, and not projected."""
    return 100 * (noise(len(pattern.init(torch.Generator())), seed=seed) - 0.5)


def jacobian_determinants(shift):
    (x_down, y_down), (x_across, y_across) = torch.gradient(shift, dim=(1, 2))
    return (1 + x_across) * (1 + y_down) - x_down * y_across


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_bounds_of_zero_give_the_picture_back_and_so_does_the_start(channels):
    source = noise(channels, *SIZE).round(decimals=1)
    colours, alpha = source[:3].expand(3, -1, -1), source[3] if channels == 4 else torch.ones(SIZE)
    still, free = Reworked(source, (8, 8), recolour=0, bend=0), Reworked(source, (8, 8))
    assert torch.allclose(still.picture(extreme(still)), colours, rtol=0, atol=1e-7)
    assert still.outline(extreme(still), SIZE).equal(alpha)
    start = free.init(torch.Generator())
    assert ((free.picture(start) - colours) * alpha).abs().max() < 1e-4
    assert free.pieces(start, torch.zeros(2, 3)).shape == (2, 3, 8, 8)
    assert free.outline(start).shape == (8, 8)


@pytest.mark.parametrize("bound", [0.02, 0.3])
def test_recolouring_reaches_its_bound_and_never_passes_it(bound):
    source = noise(3, *SIZE)
    pattern = Reworked(source, SIZE, recolour=bound, bend=0)
    for parameters in (extreme(pattern), extreme(pattern).abs()):
        change = (pattern.picture(parameters) - source).abs().max()
        assert 0.5 * bound < change <= bound + 1e-6
    assert change > 0.999 * bound


def test_recolouring_is_smooth():
    ramp = torch.linspace(0.3, 0.7, 200).expand(3, 200, -1)
    pattern = Reworked(ramp, SIZE, recolour=0.2, bend=0)
    picture = pattern.picture(extreme(pattern))
    assert max(picture.diff(dim=dim).abs().max() for dim in (1, 2)) < 0.012


@pytest.mark.parametrize("bend", [0.01, 0.05, 0.07, 0.2])
def test_bending_keeps_its_bound_and_a_search_finds_no_fold(bend):
    pattern = Reworked(noise(3, *SIZE), SIZE, bend=bend)
    parameters = pattern.project(extreme(pattern))
    for _ in range(20):
        shift = pattern.displacement(parameters.requires_grad_(), SIZE)
        assert 0.4 < shift.norm(dim=0).max() / (bend * min(SIZE)) <= 1 + 1e-6
        least = jacobian_determinants(shift).min()
        assert least > 0.1
        (slope,) = torch.autograd.grad(least, parameters)
        parameters = pattern.project(parameters.detach() - slope / slope.abs().max())


def test_colours_and_alpha_follow_the_displacement_as_scipy_samples_it():
    source = noise(4, *SIZE)
    opaque, logo = (Reworked(each, SIZE, recolour=0, bend=0.1) for each in (source[:3], source))
    parameters = extreme(logo)
    places = np.indices(SIZE) + logo.displacement(parameters, SIZE).flip(0).numpy()
    expected = [map_coordinates(layer, places, order=1, mode="nearest") for layer in source]
    np.testing.assert_allclose(opaque.picture(parameters), expected[:3], atol=1e-4)
    np.testing.assert_allclose(logo.outline(parameters), expected[3], atol=1e-4)


def test_black_under_transparent_pixels_leaves_no_fringe():
    logo = Reworked((noise(*SIZE) > 0.5).float().expand(4, -1, -1), (17, 23), recolour=0)
    visible = logo.outline(extreme(logo)) > 0.1
    assert logo.picture(extreme(logo), logo.size)[:, visible].min() > 0.99


@pytest.mark.parametrize("limit", [Smoothed, HsvLimited, lambda logo: Harmony(logo, "analogous")])
def test_a_limit_on_the_look_keeps_a_logos_outline(limit):
    logo = Reworked(noise(4, *SIZE), (17, 23))
    for size in (None, SIZE):
        assert limit(logo).outline(extreme(logo), size).equal(logo.outline(extreme(logo), size))


def test_gradients_are_right_also_after_inference_mode():
    with torch.inference_mode():
        pattern = Reworked(0.25 + noise(4, 9, 9) / 2, (6, 7))
        pattern.picture(extreme(pattern).double(), pattern.size)
    parameters = (extreme(pattern) / 100).double().requires_grad_()
    for part in (pattern.picture, pattern.outline):
        assert torch.autograd.gradcheck(part, (parameters, pattern.size), fast_mode=True)


@pytest.mark.parametrize(
    ("source", "bounds", "cause"),
    [
        (noise(8, 8, 3), {}, "channels x h x w"),
        (255 * noise(3, 8, 8), {}, "divide by 255"),
        (noise(3, 8, 8), {"recolour": 20}, "recolour must lie in 0..1"),
        (noise(3, 8, 8), {"bend": 0.3}, "bend must lie in 0..0.2"),
        (noise(3, 8, 8), {"bend": -0.1}, "bend must"),
    ],
)
def test_bad_input_is_named(source, bounds, cause):
    with pytest.raises(PatchwashError, match=cause):
        Reworked(source, SIZE, **bounds)
