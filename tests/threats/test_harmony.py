import colorsys

import pytest
import torch

from patchwash.errors import PatchwashError
from patchwash.threats.expandable import Toroidal
from patchwash.threats.harmony import SCHEMES, Harmony
from patchwash.threats.pattern import Layered

PIXELS = Layered((20, 24), layers=1)


def wild(pattern):
    generator = torch.Generator().manual_seed(0)
    return 0.4 * torch.randn(pattern.init(generator).shape, generator=generator)


def hue_offsets(picture, hue):
    """Of the pixels that have a hue, in -90..270 degrees."""
    colours = [each for each in picture.flatten(1).T.tolist() if max(each) - min(each) > 0.01]
    hues = torch.tensor([360 * colorsys.rgb_to_hsv(*each)[0] for each in colours])
    return (hues - hue + 90) % 360 - 90


@pytest.mark.parametrize("hue", [0, 17.3, 220, 350, -40])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_scheme_holds_and_is_used_in_full(scheme, hue):
    pattern = Harmony(PIXELS, scheme, hue)
    parameters = wild(pattern)
    piece = pattern.pieces(parameters, torch.zeros(2, 3))[1]
    for picture in (piece, pattern.picture(parameters, (31, 29))):
        assert 0 <= picture.min() <= picture.max() <= 1
        offsets = hue_offsets(picture, hue)
        if scheme == "analogous":
            assert -30.01 < offsets.min() < -25
            assert 25 < offsets.max() < 30.01
        else:
            expected = {0} if scheme == "monochrome" else {0, 180}
            assert set(offsets.round(decimals=1).tolist()) == expected


@pytest.mark.parametrize("level", [-0.5, 0.0, 0.5])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_black_grey_and_white_have_a_gradient(scheme, level):
    parameters = torch.full_like(wild(PIXELS), level, requires_grad=True)
    Harmony(PIXELS, scheme, 0).picture(parameters)[1:].add(1).square().sum().backward()
    assert parameters.grad.isfinite().all()
    assert parameters.grad.view(3, -1).abs().sum(0).min() > 0


def test_complementary_hues_meet_without_a_jump():
    ramp = torch.zeros(3, 1, 201)
    ramp[0] = torch.linspace(-0.5, 0.5, 201)
    picture = Harmony(Layered((1, 201), layers=1), "complementary", 30).picture(ramp.flatten())
    assert picture.diff().abs().max() < 0.0051


def test_a_tile_stays_a_tile():
    pattern = Harmony(Toroidal((8, 12)), "Analogous", 100)
    assert (pattern.expandable, pattern.period, pattern.size) == (True, (8, 12), (8, 12))
    parameters = wild(pattern)
    assert pattern.picture(parameters, (16, 36)).equal(pattern.picture(parameters).repeat(1, 2, 3))


@pytest.mark.parametrize(
    ("scheme", "hue", "cause"), [("pastel", 0, "choose from"), ("analogous", torch.nan, "degrees")]
)
def test_bad_settings_are_named(scheme, hue, cause):
    with pytest.raises(PatchwashError, match=cause):
        Harmony(PIXELS, scheme, hue)
