"""Patches that start as photos, and hide no more than they must.

From grey, a patch has to pass through the noise that a hardened cleaner knows best, and gets stuck.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import Fool, Goal, Hide, Outcome
from patchwash.attacks.victim import Victim
from patchwash.images import as_float
from patchwash.models.resizing import resized
from patchwash.threats.patches import Patches

_CANDIDATES = 128
_RISKED = 0.15  # the share of the patch that may be masked
_RATE, _LEAST_SHARE = 0.05, 0.02  # of the weight: its change for each image, and its floor


@dataclass(frozen=True)
class FoolOnTheVerge(Goal):
    """The weight of hiding rises while the patch is found, up to `most`, and falls otherwise."""

    hide: Hide
    most: float
    weight: Tensor

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        fooling, met = Fool().assess(outcome)
        hiding, found = self.hide.exposure(outcome)
        hiding = hiding * self.weight.clone()
        self.weight.mul_((_RATE * (found - _RISKED).sum()).exp())
        self.weight.clamp_(_LEAST_SHARE * self.most, self.most)
        # The best iterate is chosen by the loss's value, which must not move with the weight.
        return fooling + 5 * found + (hiding - hiding.detach()), met & (found == 0)


def loudest_photo(
    victim: Victim, threat: Patches, start: Tensor, fetch: Callable[[Tensor], Batch], count: int
) -> Tensor:
    """Of the first images, the one that raises its class or the target most, as a patch on grey."""
    patches, loudness = [], []
    for rows in torch.arange(min(count, _CANDIDATES)).split(8):
        batch = fetch(rows)
        images = as_float(batch.images)
        small = resized(images, start.shape[-2:])[:, None].expand(-1, *start.shape[1:])
        centred = images.new_full((len(batch), threat.draw_size), 0.5)
        shown = threat.apply(small, torch.full_like(images, 0.5), batch.labels, centred).images
        logits = victim.search_logits(shown, "bypass").mean(0)
        batch.check_classes(logits.shape[1])
        logits = logits - logits.mean(1, True)
        aimed = None if batch.targets is None else logits.gather(1, batch.targets[:, None])[:, 0]
        patches.append(small)
        loudness.append(logits.amax(1) if aimed is None else aimed)
    return torch.cat(patches)[torch.cat(loudness).argmax()][None].clamp(0, 1)


@torch.enable_grad()
def what_is_covered(threat: Patches, start: Tensor, batch: Batch, draws: Tensor) -> Tensor:
    """Patches that look like what lies under them. Pasting's gradient carries the pixels back."""
    images, leaf = as_float(batch.images), start.clone().requires_grad_()
    pasted = threat.apply(leaf, images, batch.labels, draws).images
    (sums,) = torch.autograd.grad(pasted, leaf, images, retain_graph=True)
    (counts,) = torch.autograd.grad(pasted, leaf, torch.ones_like(images))
    return (sums / counts).where(counts > 0, start).clamp(0, 1)
