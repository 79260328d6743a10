"""The patches that a locator learns from, made by attacking classifiers on small crops."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import Fool, Goal, Outcome
from patchwash.attacks.victim import Victim
from patchwash.images import to_picture
from patchwash.models.hardware import device_of
from patchwash.scene.pose import Pose
from patchwash.threats.patches import Patches
from patchwash.train.photos import Photos, log_uniform, random_crop, subject_of, to_tensor

_GROUP = 16  # patches that are trained together, with the same settings


@dataclass(frozen=True)
class _Look:
    sizes: tuple[int, int]
    steps: tuple[int, int]
    step_sizes: tuple[float, float]
    slopes: tuple[float, float]  # the change's amplitude falls as frequency to this power
    from_photo: bool = False
    shouts: bool = False  # such patches end up drawing their target, as published ones do


_QUICK = {
    _Look((32, 56), (24, 60), (0.15, 0.9), (0, 0.3)): 3,  # loud and grainy
    _Look((40, 56), (50, 130), (0.06, 0.35), (0.4, 1.1)): 4,  # loud and shaped
    _Look((32, 56), (20, 40), (0.02, 0.1), (0, 0.7)): 3,  # faint
    _Look((48, 72), (30, 70), (0.04, 0.25), (1.1, 1.8)): 2,  # smooth
    _Look((48, 72), (25, 60), (0.04, 0.2), (0.3, 1.4), from_photo=True): 3,  # natural
}
_CONVERGED = {_Look((44, 54), (70, 120), (0.15, 0.5), (0.3, 0.8), shouts=True): 1}
_AMPLIFIED = {_Look((44, 54), (40, 70), (0.12, 0.35), (0.2, 0.6), from_photo=True, shouts=True): 1}
#: The pool's parts in order: their looks, where they end, and their share of the training scenes.
_PARTS = ((_QUICK, 8 / 13, 0.42), (_CONVERGED, 10 / 13, 0.2), (_AMPLIFIED, 1, 0.38))


def make_patches(
    models: Sequence[nn.Module],
    photos: Photos,
    count: int,
    seed: int,
    on_done: Callable[[int], None],
) -> list[Image.Image]:
    victims = [Victim(model) for model in models]
    patches: list[Image.Image] = []
    while len(patches) < count:
        looks = next(looks for looks, end, _ in _PARTS if len(patches) < round(end * count))
        patches += _make_group(victims, photos, looks, f"patches {seed} {len(patches) // _GROUP}")
        on_done(min(len(patches), count))
    return patches[:count]


def with_shares(pool: list[Image.Image]) -> list[tuple[Sequence[Image.Image], float]]:
    ends = [round(end * len(pool)) for _, end, _ in _PARTS]
    spans = zip([0, *ends], ends, _PARTS, strict=False)
    return [(pool[start:end], share) for start, end, (_, _, share) in spans]


def _make_group(
    victims: list[Victim], photos: Photos, looks: dict[_Look, int], seed: str
) -> list[Image.Image]:
    rng = random.Random(seed)
    (look,) = rng.choices(list(looks), list(looks.values()))
    victim = victims[0] if look.shouts else rng.choice(victims)
    with victim.session(rng.getrandbits(32), device_of(victim.models[0])) as generator:
        return [to_picture(patch) for patch in _attack(victim, photos, look, rng, generator)]


@dataclass(frozen=True)
class _ShapedChange(Patches):
    """A fixed picture (the last three channels) plus a change with a chosen spectrum and chroma."""

    slope: float = 0.0
    chroma: float = 1.0

    def colours(self, parameters: Tensor) -> Tensor:
        change, picture = parameters.split(3, 2)
        side = change.shape[-1]
        frequency = torch.fft.fftfreq(side)[:, None].hypot(torch.fft.rfftfreq(side))
        gain = frequency.clamp_min(2 / side) ** -self.slope
        gain = gain.to(change.device)
        spectrum = torch.fft.rfft2(change) * (gain / gain.square().mean().sqrt())
        change = torch.fft.irfft2(spectrum, change.shape[-2:])
        change = change.mean(2, True).lerp(change, self.chroma)
        return (picture.detach().logit(0.03) + change).sigmoid()

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        return parameters


@dataclass(frozen=True)
class _Shout(Goal):
    """Raise the label's logit alone, as a patch must that has a whole photo to outvote."""

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        loss = -outcome.logits[0].gather(1, outcome.labels[:, None])[:, 0]
        return loss, torch.zeros_like(loss, dtype=torch.bool)


def _attack(
    victim: Victim, photos: Photos, look: _Look, rng: random.Random, generator: torch.Generator
) -> Tensor:
    size, device = rng.randint(*look.sizes), device_of(victim.models[0])
    turned = Pose(rng.uniform(5, 45), 0.08, (0.8, 1.1), bilinear=rng.random() < 0.7)
    threat: Patches = _ShapedChange(
        torch.ones(size, size),
        pose=Pose() if rng.random() < 0.25 and not look.shouts else turned,
        slope=rng.uniform(*look.slopes),
        chroma=rng.choice((1, 0.8, 0.7, 0.5, 0.3)),
    )
    side = 16 * math.ceil((size + 8) / 16)
    scenes = to_tensor([random_crop(photos.pick(rng), side, rng) for _ in range(4 * _GROUP)])
    scenes = scenes.to(device)
    classes = victim.search_logits(scenes[:1], "bypass").shape[2]
    targets = torch.randint(classes, (_GROUP,), generator=generator)
    if look.from_photo and look.shouts:
        pictures, targets = _clear_subjects(victim, photos, size, rng)
    elif look.from_photo:
        pictures = to_tensor([subject_of(photos.pick(rng), size, rng) for _ in range(_GROUP)])
    else:
        tint = (torch.rand(_GROUP, 3, 2, 2, generator=generator) - 0.5) * rng.choice((0, 0.2, 0.6))
        pictures = 0.5 + functional.interpolate(tint, size, mode="bilinear")
    pictures, targets = pictures.to(device), targets.to(device)
    start = torch.cat([torch.zeros_like(pictures), pictures], 1)[:, None]
    steps, step_size = round(log_uniform(rng, *look.steps)), log_uniform(rng, *look.step_sizes)
    if look.shouts and rng.random() < 0.2:  # straight on the pixels
        threat = Patches(threat.outline, pose=replace(turned, rotation=rng.uniform(20, 45)))
        start, step_size = pictures[:, None], step_size / 3

    def sample() -> Batch:
        rows = torch.randperm(len(scenes), generator=generator)[:_GROUP]
        return Batch(scenes[rows], targets, targets)

    descent = Descent(victim, threat, _Shout() if look.shouts else Fool(), steps, step_size)
    return descent.in_expectation(start, sample, generator).parameters[:, 0]


def _clear_subjects(
    victim: Victim, photos: Photos, size: int, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """Subjects that the model is sure of, with their classes, which differ as far as they can."""
    subjects = [subject_of(photos.pick(rng), 128, rng) for _ in range(3 * _GROUP)]
    shown = to_tensor(subjects).to(device_of(victim.models[0]))
    confidence, classes = victim.search_logits(shown, "bypass")[0].max(1)
    repeats = (classes[:, None] == classes).tril(-1).any(1)
    chosen = confidence.masked_fill(repeats, -math.inf).topk(_GROUP).indices
    return to_tensor([subjects[i].resize((size, size)) for i in chosen.tolist()]), classes[chosen]
