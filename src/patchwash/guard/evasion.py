"""The attacker who knows a guard. Its gate and its choice of windows give no gradient to follow."""

import copy
import math
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import Outcome, lead_of
from patchwash.attacks.victim import Through, Victim
from patchwash.errors import check_choice
from patchwash.guard.guarded import Guard
from patchwash.guard.inquest import Inquest, Look
from patchwash.guard.suspicion import DISSENT, HEAT, dissent
from patchwash.threats.threat import Attacked

#: Follow the gradient of every pass; slip past the windows or the gate; lure the window off the
#: patch and win with what it leaves.
Tactic = Literal["whole", "slip", "lure"]

_LOW = -9.0  # below any logarithm of activity
_CLOSE_CALL = 3.0  # in logits; a patch that slips past cannot turn a wider lead
_HEAT_ROOM, _DISSENT_ROOM = 0.14, 0.5


class GuardVictim(Victim):
    """Takes a model's place in any attack. The guard itself judges, and `tactic` leads the search.

    `weight` is that of evading the guard against fooling the model.
    """

    def __init__(self, guard: Guard, tactic: Tactic = "whole", weight: float = 1.0) -> None:
        check_choice("tactic", tactic, get_args(Tactic))
        self.inner = Guard(guard.model, cleaner=nn.Identity(), patch_size=guard.patch_size)
        self.inner.filler = guard.filler
        super().__init__(self.inner, None if type(guard.cleaner) is nn.Identity else guard.cleaner)
        self._stand_ins = [guard.model]
        self.tactic, self.weight = tactic, weight

    def using(self, tactic: Tactic, weight: float = 1.0) -> "GuardVictim":
        """Another tactic, with the same quick copy of the model."""
        other = copy.copy(self)
        other.tactic, other.weight = tactic, weight
        return other

    def outcome(
        self,
        attacked: Attacked,
        batch: Batch,
        searched: Tensor | None = None,
        through: Through = "bpda",
    ) -> Outcome:
        if searched is None or self.tactic == "whole":
            return super().outcome(attacked, batch, searched, through)
        if not self._probed:
            with torch.no_grad():
                self.search_logits(searched[:1], through)
        images = self.defend_in_search(searched, through)
        inquest = self._inquest(images)
        look = inquest.look(images)
        batch.check_classes(look.logits.shape[1])
        covered = functional.adaptive_max_pool2d(attacked.mask.detach(), inquest.windows.grid) > 0
        if self.tactic == "slip":
            loss = self._slip(inquest, look, covered, batch)
        else:
            loss = self._lure(inquest, look, covered, batch, images)
        logits = _logits_that_lose(loss, look.logits, batch)[None]
        return Outcome(attacked.images, attacked.mask, logits, batch.labels, batch.targets)

    def _inquest(self, images: Tensor) -> Inquest:
        return self.inner.inquest(images, lambda some: self._run(self._searched, some)[0])

    def _search_once(self, images: Tensor, through: Through) -> Tensor:
        images = self.defend_in_search(images, through)
        return self._inquest(images)(images).logits[None]

    def _slip(self, inquest: Inquest, look: Look, covered: Tensor, batch: Batch) -> Tensor:
        """Be less active than two honest windows, or else cool and plausible to the rest."""
        with torch.no_grad():
            clean = inquest.forward(batch.images)
            honest = look.activity.log().masked_fill(covered, _LOW)
            taken = inquest.windows.near(inquest.windows.peaks(honest), 0.5)
        unseen = 8 * (_peak(honest, ~taken) - _peak(look.activity.log(), covered))
        cool = 10 * (math.log(HEAT) - _HEAT_ROOM - _peak(look.heat.log(), covered))
        plausible = 1.5 * (DISSENT - _DISSENT_ROOM - dissent(look.logits, clean))
        trusted = functional.logsigmoid(cool) + functional.logsigmoid(plausible)
        free = functional.logsigmoid(unseen).logaddexp(functional.logsigmoid(-unseen) + trusted)
        loss = _to_fool(look.logits, batch) - self.weight * free
        # Among images that share a patch, those that are close calls get the say.
        lead = lead_of(batch.labels, clean, soft=False).clamp_min(_CLOSE_CALL)
        return loss.detach() + (loss - loss.detach()) * (_CLOSE_CALL / lead) ** 3

    def _lure(
        self, inquest: Inquest, look: Look, covered: Tensor, batch: Batch, images: Tensor
    ) -> Tensor:
        """Put the peak of activity at a corner, and fool the model with that window filled too."""
        windows, activity = inquest.windows, look.activity.log()
        middle = windows.peaks(windows.smoothed(windows.smoothed(covered.float())))
        corner = middle + windows.side / 2
        there = windows.near(corner, 0.2)
        here = windows.near(middle, 0.75) & ~windows.near(corner, 0.25)
        astray = functional.softplus(_peak(activity, here) - _peak(activity, there), beta=10)
        mask = windows.masks(windows.peaks(activity))
        masked = inquest.filled(images.detach(), mask).where(mask, images)
        fooling = _to_fool(look.logits, batch) + _to_fool(inquest.forward(masked), batch)
        return fooling + 8 * self.weight * astray


def _peak(maps: Tensor, inside: Tensor) -> Tensor:
    return maps.masked_fill(~inside, _LOW).amax((1, 2, 3))


def _to_fool(logits: Tensor, batch: Batch) -> Tensor:
    if batch.targets is None:
        return functional.softplus(lead_of(batch.labels, logits, soft=False) + 0.5)
    return functional.softplus(-lead_of(batch.targets, logits))


def _logits_that_lose(loss: Tensor, like: Tensor, batch: Batch) -> Tensor:
    """Logits on which the goal `Fool` has this very loss, so that every attack can descend it."""
    loss = loss.clamp_min(1e-6)
    lead = loss + (-torch.expm1(-loss)).log()
    classes = (batch.labels if batch.targets is None else batch.targets)[:, None]
    logits = torch.full_like(like, -1e4).scatter(1, (classes + 1) % like.shape[1], 0.0)
    return logits.scatter(1, classes, (lead if batch.targets is None else -lead)[:, None])
