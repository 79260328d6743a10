"""Patches that attack a frozen locator, each as loudly as it can while staying hidden."""

import math
import random
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from patchwash.clean.learned import LearnedLocator
from patchwash.clean.locator_net import CELL
from patchwash.models.quick.search import search_copy
from patchwash.threats.harmony import SCHEMES
from patchwash.threats.look import Look
from patchwash.train.graphics import honest_picture
from patchwash.train.photos import subject_of, to_tensor
from patchwash.train.scenes import Scenes
from patchwash.train.stickers import CANVAS, Backgrounds, Stickers
from patchwash.train.winners import Winners

_SIDE = 128  # of the crops, on which a step costs a third of what it does at 224 px
_VIEWS = 4  # of each patch at each step; with one, the gradient is too noisy to beat a hardened net
_PATIENCE = 40, 400  # steps that a patch trains in secret, so that the locator cannot adapt to it
_PUBLIC_LIFE = 150  # mean steps that it goes on afterwards, with the locator learning from it
_RISKED, _HIDDEN = 0.25, 0.7  # shares of a patch that are masked: what it aims at, and may reach
_HARMFUL = 0.8  # a quieter patch is an honest sticker
_MEMORY = 0.15


class Round(NamedTuple):
    winners: int
    steps: float  #: that the new patches which won had needed to hide and be harmful, on average
    potency: float  #: of the loudest of them: its logit, over an honest crop's usual top logit


@dataclass
class _Population:
    """One row for each patch."""

    colours: Tensor
    sides: Tensor
    turns: Tensor
    # Limits on its changes, as the textures against detectors have them; each from 0 to 1.
    smoothness: Tensor
    greyness: Tensor
    tiling: Tensor
    target: Tensor  #: -1 for whichever class is loudest
    cores_only: Tensor  #: it hides from the locator's gate, not from its whole score
    step_size: Tensor
    patience: Tensor
    age: Tensor
    won_at: Tensor
    stealth: Tensor
    mean: Tensor
    spread: Tensor
    logits: Tensor  #: lately, over an honest crop's usual top logit
    found: Tensor  #: lately

    @property
    def stickers(self) -> Stickers:
        return Stickers(self.colours, self.sides, self.turns)

    @property
    def potency(self) -> Tensor:
        return self.logits.amax(1)

    @property
    def winning(self) -> Tensor:
        return (self.found < _HIDDEN) & (self.potency > _HARMFUL)


class Evaders:
    """They draw from the global generator of the backgrounds' device."""

    def __init__(
        self, model: nn.Module, scenes: Scenes, count: int, rng: random.Random, device: torch.device
    ) -> None:
        self.backgrounds = Backgrounds(scenes, 24 * count, rng, device)
        self.starts = _starting_pictures(scenes, 8 * count, rng).to(device)
        crops = self.backgrounds.take(_VIEWS * count, _SIDE, rng)
        self.model = search_copy(model.requires_grad_(False), crops[:1])
        honest = self._logits(crops)
        self.usual_top, self.classes = honest.amax(1).median(), honest.shape[1]
        known = [patch for pool, _ in scenes.pools for patch in pool]
        self.winners = Winners(self.backgrounds, len(known) + 256 * count)
        for first in range(0, len(known), len(crops)):  # nudged, they teach as much as winners do
            stickers = Stickers.of(known[first : first + len(crops)], device)
            shown = stickers.pasted_on(crops[: len(stickers.sides)], False)[0]
            lift = (self._logits(shown) - honest[: len(shown)]).amax(1)
            self.winners.add(stickers.only(lift > _HARMFUL * self.usual_top))
        self.patches = self._newcomers(count)
        self.revealed = torch.zeros_like(self.patches.winning)
        self.history: list[Round] = []

    def step(self, locator: LearnedLocator, rng: random.Random) -> None:
        """It never waits for the device, which then works while the next step is queued."""
        own, count = self.patches, len(self.patches.colours)
        own.colours.requires_grad_()
        crops = self.backgrounds.take(_VIEWS * count, _SIDE, rng)
        images, masks = own.stickers.pasted_on(crops, rng.random() < 0.1)
        logits = self._logits(images).view(_VIEWS, count, -1).mean(0) / self.usual_top
        own.logits.lerp_(logits.detach(), _MEMORY)
        aimed = functional.one_hot(own.target.clamp_min(0), self.classes)
        aim = aimed.where(own.target[:, None] >= 0, (10 * own.logits).softmax(1))
        exposure, found = _exposure(locator, images, masks, own.cores_only)
        loss = own.stealth * exposure - (aim * logits).sum(1) / own.potency.clamp_min(0.4)
        (gradient,) = torch.autograd.grad(loss.sum(), own.colours)
        own.colours = own.colours.detach()
        self._move(gradient)
        # Hiding gets the weight that keeps a patch on the verge, where it is loudest. With much
        # more, it would fade to a grey that never finds its way back.
        own.stealth.mul_((0.3 * (found - _RISKED)).exp()).clamp_(0.02, 0.25)
        own.found.lerp_(found, _MEMORY)
        own.age += 1
        own.won_at = own.age.where(own.winning & own.won_at.isnan(), own.won_at)

    def end_round(self, steps: int) -> None:
        """Hand the winners to the locator, and replace patches that have had their time."""
        own = self.patches
        due = own.age >= own.patience
        wins = due & own.winning
        self.winners.add(own.stickers.only(wins))
        new = wins & ~self.revealed
        needed, loudest = own.won_at[new].mean().nan_to_num(), (own.potency * new).max()
        self.history.append(Round(int(wins.sum()), round(float(needed)), round(float(loudest), 2)))
        old = torch.rand_like(own.age) < steps / _PUBLIC_LIFE
        retired = due & (old | (own.potency < _HARMFUL))
        newcomers = self._newcomers(len(due))
        for field in fields(own):
            getattr(own, field.name)[retired] = getattr(newcomers, field.name)[retired]
        self.revealed = due & ~retired

    def _logits(self, images: Tensor) -> Tensor:
        """Centred, since loudness is a ratio of them."""
        logits = self.model(images)
        return logits - logits.mean(1, True)

    def _move(self, gradient: Tensor) -> None:
        own = self.patches
        gradient = gradient.lerp(functional.avg_pool2d(gradient, 3, 1, 1), _rows(own.smoothness))
        gradient = gradient.lerp(gradient.mean(1, True), _rows(own.greyness))
        tile = gradient.unflatten(3, (2, -1)).unflatten(2, (2, -1)).mean((2, 4))
        gradient = gradient.lerp(tile.repeat(1, 1, 2, 2), _rows(own.tiling))
        gradient = gradient / gradient.square().mean((1, 2, 3), True).sqrt().clamp_min(1e-30)
        own.mean.lerp_(gradient, 0.2)
        own.spread.lerp_(gradient.square(), 0.02)
        annealed = 0.57 + 0.43 * (math.pi * (own.age / own.patience).clamp_max(1)).cos()
        step = _rows(own.step_size * annealed) * own.mean / (own.spread.sqrt() + 1e-6)
        own.colours.sub_(step).clamp_(0, 1)

    def _newcomers(self, count: int) -> _Population:
        device = self.starts.device

        def uniform(low: float = 0, high: float = 1) -> Tensor:
            return low + (high - low) * torch.rand(count, device=device)

        def log_uniform(low: float, high: float) -> Tensor:
            return uniform(math.log(low), math.log(high)).exp()

        grey = 0.45 + 0.1 * torch.rand(count, 3, CANVAS, CANVAS, device=device)
        pictures = self.starts[uniform(0, len(self.starts)).long()]
        if len(self.winners):
            earlier = grey.lerp(self.winners.pick(count).colours, _rows(uniform(0.4, 1)))
            pictures = earlier.where(_rows(uniform() < 0.4), pictures)
        from_grey, zeros = uniform() < 0.25, uniform(0, 0)
        return _Population(
            colours=grey.where(_rows(from_grey), pictures),
            sides=(2 * uniform(20, CANVAS / 2).round()).where(uniform() < 0.3, 50),
            turns=uniform(0, 30).where(uniform() < 0.3, 20),
            smoothness=uniform(0.5, 1) * (uniform() < 0.2),
            greyness=uniform(0.5, 1) * (uniform() < 0.15),
            tiling=(uniform() < 0.04).float(),
            target=uniform(0, self.classes).long().where(from_grey & (uniform() < 0.4), -1),
            cores_only=uniform() < 0.65,
            step_size=log_uniform(0.01, 0.04),
            patience=log_uniform(*_PATIENCE),
            age=zeros.clone(),
            won_at=zeros + math.nan,
            stealth=zeros + 0.05,
            mean=torch.zeros_like(grey),
            spread=torch.ones_like(grey),
            logits=zeros.new_zeros(count, self.classes),
            found=zeros.clone(),
        )


def _exposure(
    locator: LearnedLocator, images: Tensor, masks: Tensor, cores_only: Tensor
) -> tuple[Tensor, Tensor]:
    """For each patch, the loss of being seen and the share of it that is masked."""
    ((cells, cores),) = locator.evidence(images)
    score, inside = locator.level_score(cells, cores, None), functional.avg_pool2d(masks, CELL)
    shares = inside / inside.sum((1, 2, 3), True)
    of_score = (functional.softplus(score + 1) * shares).sum((1, 2, 3))
    highest_core = (2 * cores.masked_fill(inside == 0, -30)).logsumexp((1, 2, 3)) / 2
    of_cores = functional.softplus(highest_core - locator.threshold)
    found = ((score > 0) * shares).sum((1, 2, 3))
    exposure = of_cores.where(cores_only.repeat(_VIEWS), of_score)
    return exposure.view(_VIEWS, -1).mean(0), found.view(_VIEWS, -1).mean(0)


def _starting_pictures(scenes: Scenes, count: int, rng: random.Random) -> Tensor:
    """Subjects of photos, honest stickers, known patches, and cloth in free or matched colours."""
    size, generator = (CANVAS, CANVAS), torch.Generator().manual_seed(rng.getrandbits(32))
    looks = [Look(form, harmony=each) for form in ("wgan", "vae") for each in (None, *SCHEMES)]
    cloths = [look.pattern(size) for look in looks]

    def picture() -> Image.Image:
        if (kind := rng.random()) < 0.6:
            return subject_of(scenes.photos.pick(rng), CANVAS, rng)
        if kind < 0.8:
            return honest_picture(scenes.photos, (), rng).resize(size)
        return scenes.patch(rng)[0].resize(size)

    woven = [each.picture(each.init(generator), size) for each in rng.choices(cloths, k=count // 8)]
    drawn = to_tensor([picture() for _ in range(count - len(woven))])
    return torch.stack([*woven, *drawn]).detach()


def _rows(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)
