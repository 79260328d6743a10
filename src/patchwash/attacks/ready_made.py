"""Ready-made patches, pasted as in Pintor et al., "ImageNet-Patch" (2023)."""

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.descent import Found
from patchwash.attacks.result import PatchResult
from patchwash.attacks.scoring import score_patches
from patchwash.attacks.victim import Model, Victim
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, check_images
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose, imagenet_patch_pose
from patchwash.threats.patches import Patches


def paste_patch(
    model: Model,
    images: Tensor,
    labels: Classes,
    patch: Tensor,
    *,
    target: Classes | None = None,
    patch_count: int = 1,
    outline: Tensor | None = None,
    pose: Pose | None = None,
    camera: Camera | None = None,
    seed: int = 0,
) -> PatchResult:
    """Paste a C x h x w patch, or K x C x h x w patches, `patch_count` times on every image."""
    batch, victim = Batch.checked(images, labels, target), Victim.of(model, None)
    threat, patches = ready_threat(patch, outline, patch_count, pose, camera)
    with victim.session(seed, images.device) as generator:
        threat.check_fit(images)
        nothing = torch.zeros_like(batch.labels)
        never = nothing.bool()
        found = Found(patches.to(images.device), nothing, never, nothing.float(), never)
        draws = threat.draw(len(batch), generator, images.device)
        return score_patches(victim, threat, found, batch, draws, shared=True)


def ready_threat(
    patch: Tensor,
    outline: Tensor | None,
    patch_count: int,
    pose: Pose | None,
    camera: Camera | None,
) -> tuple[Patches, Tensor]:
    """The threat that pastes these patches, and its parameters."""
    check_at_least(1, patch_count=patch_count)
    patches = patch[None] if isinstance(patch, Tensor) and patch.ndim == 3 else patch
    check_images(patches)
    if outline is None:
        outline = torch.ones(patches.shape[2:])
    if outline.shape != patches.shape[2:]:
        raise PatchwashError(f"the outline must be {tuple(patches.shape[2:])}, like the patch")
    count = len(patches) * patch_count
    threat = Patches(outline.float(), count, pose or imagenet_patch_pose(count), camera)
    return threat, as_float(patches.detach()).repeat(patch_count, 1, 1, 1)[None]
