import colorsys

import pytest
import torch
from scipy import stats

from patchwash.attacks.rules import Adam
from patchwash.errors import PatchwashError
from patchwash.threats.harmony import SCHEMES, Harmony
from patchwash.threats.look import Look
from patchwash.threats.natural import SHIPPED, ClothLatent
from patchwash.threats.pattern import Layered
from patchwash.threats.reworked import Reworked

SIZE = 32, 32


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("kind", SHIPPED)
def test_samples_are_varied_and_patterned_and_smoother_than_noise(kind):
    pattern = ClothLatent(kind, SIZE, cells=1)
    samples = torch.stack([pattern.picture(pattern.init(seeded(seed))) for seed in range(32)])
    assert 0 <= samples.min() <= samples.max() <= 1
    assert samples.mean((2, 3)).std(0).min() > 0.08
    contrast = samples.std((2, 3)).mean()
    assert contrast > 0.06
    assert samples.diff().square().mean().sqrt() < contrast  # 1.41 times it, for white noise


@pytest.mark.parametrize("kind", SHIPPED)
def test_limits_on_colour_hold_for_blurred_cloth_at_any_size(kind):
    look = Look(kind, blur=1, hue=(60, 140), saturation=(0.2, 0.6), value=(0.3, 0.7))
    pattern = look.pattern(SIZE)
    parameters = pattern.init(seeded(0))
    piece = pattern.pieces(parameters, torch.zeros(1, 3))[0]
    for picture in (piece, pattern.picture(parameters, (45, 70))):
        found = torch.tensor([colorsys.rgb_to_hsv(*rgb) for rgb in picture.flatten(1).T.tolist()])
        assert (found > torch.tensor([60 / 360, 0.2, 0.3]) - 1e-5).all()
        assert (found < torch.tensor([140 / 360, 0.6, 0.7]) + 1e-5).all()
        assert found.std(0).min() > 0.001


def test_every_latent_is_projected_to_a_typical_length():
    pattern = ClothLatent("WGAN", (20, 30))
    stray = torch.randn(16 + 6 * 112, generator=seeded(0)) * torch.logspace(-2, 2, 16 + 6 * 112)
    projected = pattern.project(stray)
    for before, after in zip(*(z.split([16] + 6 * [112]) for z in (stray, projected)), strict=True):
        assert 0.4 < stats.chi(len(after)).cdf(after.norm()) < 0.6
        assert torch.cosine_similarity(before, after, 0) > 0.9999


def test_a_large_print_shows_the_same_cloth():
    pattern = ClothLatent("vae", (64, 96))
    parameters = pattern.init(seeded(0))
    large = torch.nn.functional.avg_pool2d(pattern.picture(parameters, (192, 288)), 3)
    assert (large - pattern.picture(parameters)).abs().mean() < 0.02


def test_gradients_are_right_after_inference_mode_and_the_random_state_is_kept():
    state = torch.get_rng_state()
    with torch.inference_mode():
        pattern = ClothLatent("wgan", (9, 9), cells=1)
        pattern.picture(pattern.init(seeded(0)).double())
    assert torch.get_rng_state().equal(state)
    parameters = pattern.init(seeded(0)).double().requires_grad_()
    assert torch.autograd.gradcheck(pattern.picture, parameters, fast_mode=True)


def test_an_unknown_source_is_named(tmp_path):
    with pytest.raises(PatchwashError, match="'gan' is neither wgan nor vae"):
        ClothLatent("gan", SIZE)
    (tmp_path / "notes.txt").write_text("cloth")
    with pytest.raises(PatchwashError, match="cannot read cloth decoder"):
        ClothLatent(tmp_path / "notes.txt", SIZE)


def waves():
    turns = torch.linspace(0, 9, 32)
    return 0.5 + 0.3 * torch.stack([(k * turns).sin().outer(turns.cos()) for k in (1, 2, 1.5)])


PATTERNS = {
    **{kind: lambda kind=kind: ClothLatent(kind, SIZE) for kind in SHIPPED},
    **{name: lambda name=name: Harmony(Layered(SIZE), name) for name in SCHEMES},
    "reworked": lambda: Reworked(waves(), SIZE),
}


class Projection:
    def __init__(self, pattern):
        self.project = lambda rows, _: pattern.project(rows[0])[None]


@pytest.mark.parametrize("name", PATTERNS)
def test_adam_at_the_patterns_step_size_finds_a_picture_that_it_can_make(name):
    pattern, steps = PATTERNS[name](), 100
    rows = pattern.init(seeded(0))[None]
    target = pattern.picture(pattern.project(torch.randn(rows.shape[1], generator=seeded(1))))
    rule, losses = Adam(Projection(pattern), rows, steps, pattern.step_size), []
    for step in range(steps):
        losses.append((pattern.picture(rows.requires_grad_()[0]) - target).square().mean())
        (gradient,) = torch.autograd.grad(losses[-1], rows)
        rows = rule.move(rows.detach(), gradient, None, None, step)
    assert losses[-1] < 0.1 * losses[0]
