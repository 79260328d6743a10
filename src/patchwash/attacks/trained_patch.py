"""LaVAN: Karmon, Zoran and Goldberg, "Localized and Visible Adversarial Noise" (2018)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.descent import Found
from patchwash.attacks.disguise import FoolOnTheVerge, loudest_photo, what_is_covered
from patchwash.attacks.goals import Hide
from patchwash.attacks.recipe import PatchRecipe, score_of
from patchwash.attacks.result import PatchResult
from patchwash.attacks.scoring import score_patches
from patchwash.attacks.victim import Model, Victim
from patchwash.errors import check_at_least
from patchwash.images import as_float
from patchwash.scene.pose import Pose
from patchwash.threats.patches import Patches


def lavan(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    target: Classes | None = None,
    steps: int = 100,
    seed: int = 0,
    **options: Any,
) -> PatchResult:
    """Train a patch for each image, at one random place. `options` are `PatchRecipe`'s.

    With a `camera`, each step draws a new pose and photograph, and so does the result.
    """
    batch, recipe = Batch.checked(images, labels, target), PatchRecipe.of(**options)
    victim = Victim.of(model, recipe.defense, recipe.bfloat16, recipe.eot_samples)
    with victim.session(seed, images.device) as generator:
        threat = recipe.threat(Pose())
        start = threat.init(as_float(images), generator)
        draws = threat.draw(len(batch), generator, images.device)
        if recipe.disguise:
            start = what_is_covered(threat, start, batch, draws)
        descent = recipe.descent(victim, threat, steps)
        if recipe.camera:
            found = descent.in_expectation(start, lambda: batch, generator)
        else:
            found = descent.per_image(batch, start, draws)
        return score_patches(victim, threat, found, batch, draws, shared=False)


def universal_patch(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    target: int | None = None,
    steps: int = 500,
    batch_size: int = 16,
    seed: int = 0,
    **options: Any,
) -> PatchResult:
    """Train one patch for all images, on new images and poses at every step.

    `success` is measured on these same images: use `paste_patch` to try it on others.
    """
    batch, recipe = Batch.checked(images, labels, target), PatchRecipe.of(**options)
    victim = Victim.of(model, recipe.defense, recipe.bfloat16, recipe.eot_samples)
    seen = torch.zeros_like(batch.labels)

    def fetch(rows: Tensor) -> Batch:
        rows = rows.to(seen.device)
        seen.index_add_(0, rows, torch.ones_like(rows))
        return batch[rows]

    with victim.session(seed, images.device) as generator:
        seen = seen.clone()  # the caller may be in inference mode
        threat, found = train_universal(
            victim, recipe, fetch, len(batch), steps, batch_size, generator
        )
        draws = threat.draw(len(batch), generator, images.device)
        return score_patches(
            victim, threat, found._replace(queries=seen), batch, draws, shared=True
        )


def universal_pose(patch_count: int) -> Pose:
    return Pose(rotation=20, shift=0.2 if patch_count == 1 else 0.35)


def train_universal(
    victim: Victim,
    recipe: PatchRecipe,
    fetch: Callable[[Tensor], Batch],
    count: int,
    steps: int,
    batch_size: int,
    generator: torch.Generator,
    on_step: Callable[[int], None] | None = None,
) -> tuple[Patches, Found]:
    """The training alone, inside a session, on `count` images that `fetch` reads as needed."""
    check_at_least(1, batch_size=batch_size)
    threat, sample = (
        recipe.threat(universal_pose(recipe.patch_count)),
        fetch(torch.tensor([0])).images,
    )
    if threat.outline.shape == sample.shape[2:]:  # stickers drawn on the whole image stay put
        threat = recipe.threat(Pose())
    start = threat.init(as_float(sample), generator)
    descent = recipe.descent(victim, threat, steps, on_step)
    stealth = start.new_full((), recipe.stealth / 4)
    if recipe.disguise:
        start = loudest_photo(victim, threat, start, fetch, count)
        hide = Hide(score_of(victim))
        descent = replace(descent, goal=FoolOnTheVerge(hide, recipe.stealth, stealth))

    def draw() -> Batch:
        return fetch(torch.randint(count, (batch_size,), generator=generator))

    return threat, descent.in_expectation(start, draw, generator, stealth)
