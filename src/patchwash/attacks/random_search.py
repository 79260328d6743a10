"""A patch attack without gradients, after Croce et al., "Sparse-RS" (2022)."""

import math
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.descent import Found
from patchwash.attacks.inquiry import NoAnswerError
from patchwash.attacks.oracle import BlackBox, Oracle
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.result import PatchResult, even_if_blind
from patchwash.attacks.scoring import score_patches
from patchwash.errors import check_at_least
from patchwash.images import as_float
from patchwash.scene.pose import Pose

_MOVE_EVERY = 4
_FIRST_SHARE = 0.6  # of the patch's side that a repainted square takes at the start


def patch_search(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    target: Classes | None = None,
    queries: int = 1000,
    seed: int = 0,
    **options: Any,
) -> PatchResult:
    """Repaint a random square or move the patch, and keep the change if the scores like it.

    Each image costs at most `queries` passes, the final check included.
    """
    check_at_least(1, queries=queries)
    batch, recipe = Batch.checked(images, labels, target), PatchRecipe.of(**options)
    victim, threat = Oracle(model, recipe.defense), recipe.threat(Pose())
    with victim.session(seed, images.device) as generator:
        best = threat.init(as_float(images), generator)
        draws = threat.draw(len(batch), generator, images.device)
        best_loss = best.new_full((len(batch),), math.inf)
        rows = batch.rows()
        spent, moved_loss = torch.zeros_like(rows), torch.zeros_like(rows, dtype=torch.bool)
        for query in range(queries - 1):
            left = 1 - query / queries
            patches, scenes, part = best[rows], draws[rows], batch[rows]
            if query % _MOVE_EVERY == _MOVE_EVERY - 1:
                scenes = scenes.lerp(threat.draw(len(rows), generator, images.device), left**2)
            else:
                patches = _repaint(patches, _FIRST_SHARE * left**2, generator)
            attacked = threat.apply(
                threat.finish(patches, images), as_float(part.images), part.labels, scenes
            )
            loss, solved = victim.judge(attacked.images, part)
            spent[rows] += 1
            moved_loss[rows] |= (loss != best_loss[rows]) & best_loss[rows].isfinite()
            better = (loss <= best_loss[rows]) | solved
            kept = rows[better]
            best[kept], draws[kept] = patches[better], scenes[better]
            best_loss[kept] = loss[better].to(best.dtype)
            rows = rows[~solved & ~(loss.isnan() & (query == 0))]  # labels alone are no guide
            if not len(rows):
                break
        blind = ~moved_loss & (spent > _MOVE_EVERY)
        found = Found(threat.finish(best, images), spent, blind, best_loss, torch.zeros_like(blind))
        result = even_if_blind(score_patches)(victim, threat, found, batch, draws, shared=False)
    return NoAnswerError.check(result)


def _repaint(patches: Tensor, share: float, generator: torch.Generator) -> Tensor:
    inside = torch.ones(1, dtype=torch.bool)
    for dim in (3, 4):
        size = patches.shape[dim]
        side = max(1, round(share * size))
        start = torch.randint(size - side + 1, (*patches.shape[:2], 1, 1, 1), generator=generator)
        offset = torch.arange(size).view(-1, *[1] * (4 - dim)) - start
        inside = inside & (offset >= 0) & (offset < side)
    colour = torch.randint(2, (*patches.shape[:3], 1, 1), generator=generator)
    return torch.where(inside.to(patches.device), colour.to(patches), patches)
