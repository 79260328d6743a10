"""The one place where patches are pasted for good and judged."""

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Found
from patchwash.attacks.result import PatchResult
from patchwash.attacks.victim import Victim
from patchwash.images import as_float, pass_size
from patchwash.threats.patches import Patches


def score_patches(
    victim: Victim, threat: Patches, found: Found, batch: Batch, draws: Tensor, *, shared: bool
) -> PatchResult:
    images = torch.empty_like(batch.images)
    mask, success = images[:, :1].clone(), torch.empty_like(batch.labels, dtype=torch.bool)
    broken = torch.empty_like(success)
    for rows in batch.rows().split(pass_size(images)):
        part, patches = batch[rows], found.parameters if shared else found.parameters[rows]
        attacked = threat.apply(patches, as_float(part.images), part.labels, draws[rows])
        images[rows], mask[rows] = attacked.images.to(images.dtype), attacked.mask.to(mask.dtype)
        loss, success[rows] = victim.judge(images[rows], part)
        broken[rows] = loss.isnan()
    result = PatchResult(
        images=images,
        success=success,
        distance=(mask > 0).float().mean((1, 2, 3)),
        queries=found.queries + 1,
        inconclusive=~success & (broken | (found.blind & bool(threat.outline.any()))),
        mask=mask,
        patch=found.parameters.squeeze(1)[0] if shared else found.parameters.squeeze(1),
        outline=threat.outline.to(images.device),
    )
    return result.checked()
