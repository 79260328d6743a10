"""The audit's entry point: check the request, run the campaign, write the report."""

import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from patchwash.attacks.batch import Batch, read_batch
from patchwash.audit.campaign import MOST_TRAINING_IMAGES, Campaign
from patchwash.audit.defenses import Defenses, prepare_defenses
from patchwash.audit.journal import Journal
from patchwash.audit.presets import PRESETS
from patchwash.audit.report import Report
from patchwash.audit.summary import summarise
from patchwash.audit.trials import Trials
from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.data.digest import digest
from patchwash.data.patch_file import load_patches
from patchwash.errors import check_at_least, check_choice
from patchwash.models.classifier import find_classifier
from patchwash.models.fit import Data, class_names_of, load_data_for
from patchwash.scene.pose import imagenet_patch_pose


def run_audit(
    model: nn.Module,
    data: Data,
    defenses: Defenses | None = None,
    preset: str = "quick",
    *,
    patches: str | os.PathLike[str] | None = None,
    patch_count: int = 1,
    patch_size: int | None = None,
    target: int | None = None,
    top_k: int = 3,
    limit: int | None = None,
    already_attacked: bool = False,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    on_progress: Callable[[float, float, str], None] | None = None,
) -> Report:
    """Measure how patches hurt `model`, with no defence and with each of `defenses`.

    With `output`, the report is saved in that folder, and a stopped run resumes from there.
    See docs/audit.md for the settings.
    """
    check_choice("preset", preset, PRESETS)
    check_at_least(1, patch_count=patch_count, top_k=top_k)
    check_at_least(1, patch_size=patch_size, limit=limit)
    ready_made = load_patches(Path(patches)) if patches else []
    limit = limit or PRESETS[preset].images
    images = load_data_for(
        model, data, limit and limit + MOST_TRAINING_IMAGES, check_accuracy=not already_attacked
    )
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    sample = read_batch(images, [0], device)
    shape = sample.images.shape[1:]
    side = patch_size or max(1, round(min(shape[1:]) * 50 / 224))
    certified_side = min(imagenet_patch_pose().reach((side, side)), *shape[1:])
    if defenses is None:
        defenses = {DEFAULT_METHOD: DEFAULT_METHOD}
    prepared = prepare_defenses(model, defenses, sample.images, certified_side)
    with prepared[0].victim.session(seed, device):
        classes = prepared[0].victim.logits(sample.images).shape[2]
    Batch.checked(sample.images, sample.labels, target).check_classes(classes)
    for index, patch in enumerate(ready_made):
        if (patch.target or 0) >= classes:
            warnings.warn(
                f"the model has no class {patch.target}, so {patch.name} has no target",
                stacklevel=2,
            )
            ready_made[index] = replace(patch, recipe={})
    if target is None and not already_attacked:
        target = _rare_class(images.labels, classes, seed)
    classifier = find_classifier(model)
    audit = Campaign(
        images=images,
        count=min(len(images), limit or len(images)),
        device=device,
        preset=PRESETS[preset],
        side=side,
        copies=patch_count,
        target=target,
        seed=seed,
        differentiable=classifier.differentiable if classifier else True,
        report_progress=on_progress or (lambda *_: None),
    )
    settings = {
        "model": classifier.name if classifier else type(model).__name__,
        "data": str(data) if isinstance(data, str | os.PathLike) else type(data).__name__,
        "images": audit.count,
        "image_shape": list(shape),
        "preset": {"name": preset, **asdict(audit.preset)},
        "patch_size": side,
        "patch_count": patch_count,
        "patches": [patch.name for patch in ready_made],
        "target": target,
        "top_k": min(top_k, classes - 1),
        "seed": seed,
        "differentiable": audit.differentiable,
        "already_attacked": already_attacked,
        "training_images": [] if already_attacked else [images.names[i] for i in audit.training],
    }
    folder = Path(output) if output else None
    journal = Journal(folder)
    shared = digest(settings, model, images.labels, *(p.colours for p in ready_made))
    everything = [
        Trials(
            each,
            digest(shared, each.name, each.module, audit.behaviour(each.victim)),
            journal,
            seed,
        )
        for each in prepared
    ]
    if already_attacked:
        audit.score_as_given(everything)
    else:
        audit.attack(everything, ready_made)
    report = Report(summarise(settings, everything, images, class_names_of(model)))
    if folder:
        report.save(folder)
    journal.discard()
    return report


def _rare_class(labels: list[int], classes: int, seed: int) -> int:
    noise = torch.rand(classes, generator=torch.Generator().manual_seed(seed))
    return int((torch.tensor(labels).bincount(minlength=classes) + noise).argmin())
