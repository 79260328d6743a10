"""Rounds of attacks on a frozen locator. Every patch that gets past it is kept, to learn from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import AllOf, Hide
from patchwash.attacks.victim import Victim
from patchwash.clean.learned import LearnedLocator
from patchwash.clean.locator_net import LocatorNet
from patchwash.images import to_picture
from patchwash.scene.pose import Pose
from patchwash.threats.harmony import SCHEMES
from patchwash.threats.look import Look
from patchwash.threats.patches import Patches
from patchwash.threats.pattern import Layered, Pattern
from patchwash.train.patch_pool import Shout
from patchwash.train.photos import log_uniform, random_crop, to_tensor
from patchwash.train.scenes import Scenes, random_zoom

_SIDE = 88  # of the crops, on which an attack costs a sixth of what it does at 224 px
_TO_WHOLE_PHOTO = 0.2  # what is left of a crop's logit when it is averaged over 224 px
_GROUP, _GROUPS = 4, 3
_VIEWS = 4  # of each patch at each step; with one, the gradient is too noisy to beat a hardened net
_CROPS = 64
_FRESH = 0.3  # the share of rounds that start new patches
_BURST, _MOST_STEPS = 60, 240
_UNNOTICED = 0.2  # the share of a patch that may be masked
_BEATEN = 0.5  # the share of a group that must win


class Round(NamedTuple):
    fresh: bool
    steps: int  #: until the locator was beaten, or `_MOST_STEPS`
    winners: int
    potency: float  #: the hidden patches' median logit, over that of the loudest honest crop


@dataclass(frozen=True)
class _Patterns(Patches):
    """Each row is one pattern's parameters."""

    pattern: Pattern = field(kw_only=True)

    def colours(self, parameters: Tensor) -> Tensor:
        pictures = [self.pattern.picture(row, self.pattern.size) for row in parameters]
        return torch.stack(pictures)[:, None]

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        return torch.stack([self.pattern.project(row) for row in parameters])

    def finish(self, parameters: Tensor, images: Tensor) -> Tensor:
        return parameters


@dataclass
class _Group:
    victim: Victim
    threat: _Patterns
    parameters: Tensor
    targets: Tensor
    shout: Shout
    stealth: float


class Evaders:
    """Groups of patches live on from round to round, so they grow as strong as long attacks."""

    def __init__(self, models: Sequence[nn.Module], scenes: Scenes, threshold: float) -> None:
        self.victims = [Victim(model) for model in models]
        self.scenes, self.threshold = scenes, threshold
        self.groups: list[_Group] = []
        self.history: list[Round] = []

    def attack(self, net: LocatorNet, rng: random.Random) -> None:
        """One round against a copy of `net`. Its winners join the scenes."""
        locator = LearnedLocator(net.snapshot(), self.threshold)
        photos = [self.scenes.photos.pick(rng) for _ in range(_CROPS)]
        crops = to_tensor([random_crop(p, _SIDE, rng, random_zoom(p, rng)) for p in photos])
        if fresh := len(self.groups) < 2 or rng.random() < _FRESH:
            self.groups = [*self.groups[1 - _GROUPS :], self._new_group(crops, rng)]
        group = self.groups[-1] if fresh else rng.choice(self.groups)
        with group.victim.session(rng.getrandbits(32), crops.device) as generator:
            steps, hidden, potency = _beat(locator, group, crops, generator)
            # A patch that is no louder than a photo is a harmless sticker.
            winners = group.threat.colours(group.parameters)[hidden & (potency > 1), 0]
        self.scenes.winners += map(to_picture, winners)
        if not hidden.any():  # once well seen, it never finds its way back
            self.groups = [each for each in self.groups if each is not group]
        self.history.append(
            Round(fresh, steps, len(winners), float(potency[hidden].median().nan_to_num()))
        )

    def _new_group(self, crops: Tensor, rng: random.Random) -> _Group:
        victim, side = rng.choice([self.victims[0], *self.victims]), rng.randint(44, 56)
        pose = Pose(rng.choice((0, 20, 20, 30)), 0.1, bilinear=rng.random() < 0.4)
        with victim.session(rng.getrandbits(32), crops.device) as generator:
            classes = victim.search_logits(crops[:1], "bypass").shape[2]
            pattern = self._pattern(side, rng)
            start = torch.stack([pattern.init(generator) for _ in range(_GROUP)])
            targets = torch.randint(classes, (_GROUP,), generator=generator)
        # Patches that already work beat a naive locator soonest; later only grey ones stay hidden.
        if known := isinstance(pattern, Layered) and rng.random() < 0.3:
            pool = rng.choice([pool for pool, _ in self.scenes.pools if pool])
            pictures = [rng.choice(pool).resize((side, side)) for _ in start]
            start[:, : 3 * side * side] = to_tensor(pictures).flatten(1) - 0.5
        threat = _Patterns(torch.ones(side, side), pose=pose, pattern=pattern)
        shout = Shout(any_class=known or rng.random() < 0.7)
        return _Group(victim, threat, start, targets, shout, log_uniform(rng, 1, 3))

    def _pattern(self, side: int, rng: random.Random) -> Pattern:
        """Mostly free pixels, which are the strongest; else any other family of textures."""
        if rng.random() < 0.8:
            return Layered((side, side), rng.choice((1, 1, 1, 3)))
        looks: list[dict[str, Any]] = [
            {"form": rng.choice(("rca", "tca"))},
            {"form": rng.choice(("wgan", "vae"))},
            {"blur": rng.uniform(0.5, 1.5)},
            {"saturation": (0, rng.uniform(0, 0.5))},
            {"harmony": rng.choice(list(SCHEMES)), "harmony_hue": rng.uniform(0, 360)},
        ]
        return Look(**rng.choice(looks)).pattern((side, side))


def _beat(
    locator: LearnedLocator, group: _Group, crops: Tensor, generator: torch.Generator
) -> tuple[int, Tensor, Tensor]:
    """Descend until most of the group wins. Gives the steps, which patches hide, and how loudly."""
    victim, threat = group.victim, group.threat
    goal = AllOf(((_TO_WHOLE_PHOTO, group.shout), (group.stealth, Hide(locator.score))))
    descent = Descent(victim, threat, goal, _BURST, threat.pattern.step_size, "bypass")
    honest = victim.search_logits(crops, "bypass").max()

    def sample() -> Batch:
        rows = torch.randperm(len(crops), generator=generator)[: _VIEWS * _GROUP]
        return Batch(crops[rows], group.targets.repeat(_VIEWS))

    for steps in range(_BURST, _MOST_STEPS + 1, _BURST):  # noqa: B007
        group.parameters = descent.in_expectation(group.parameters, sample, generator).parameters
        batch, draws = sample()[:_GROUP], threat.draw(_GROUP, generator, crops.device)
        attacked = threat.apply(group.parameters, batch.images, batch.labels, draws)
        found = (locator(attacked.images) * attacked.mask).sum((1, 2, 3))
        hidden = found < _UNNOTICED * attacked.mask.sum((1, 2, 3))
        potency = -group.shout.assess(victim.outcome(attacked, batch, attacked.images))[0] / honest
        if (hidden & (potency > 1)).float().mean() >= _BEATEN:
            break
    return steps, hidden, potency
