"""The audit's entry point: check the request, run the campaign, write the report."""

import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

import torch
from torch import nn

from patchwash.attacks.batch import Batch, read_batch
from patchwash.audit.campaign import Campaign
from patchwash.audit.defenses import Defenses, prepare_defenses
from patchwash.audit.journal import Journal
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.parts import OnPrepared
from patchwash.audit.patch_campaign import MOST_TRAINING_IMAGES, PatchCampaign
from patchwash.audit.presets import PRESETS
from patchwash.audit.report import Report
from patchwash.audit.studies import Extras, run_with_studies
from patchwash.audit.summary import summarise
from patchwash.audit.trials import Trials
from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.data.digest import digest
from patchwash.data.patch_file import StoredPatch, load_patches
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.models.classifier import find_classifier
from patchwash.models.detector import library_of
from patchwash.models.fit import Data, class_names_of, load_data_for
from patchwash.models.hardware import device_of
from patchwash.threats.ball import chosen_eps, parse_norm

if TYPE_CHECKING:
    from patchwash.audit.detectors.photos import DetectorData


def run_audit(
    model: nn.Module,
    data: "Data | DetectorData",
    defenses: Defenses | None = None,
    preset: str = "quick",
    *,
    threat: str = "patch",
    eps: float | None = None,
    patches: str | os.PathLike[str] | None = None,
    patch_count: int = 1,
    patch_size: int | None = None,
    target: int | None = None,
    top_k: int | None = None,
    limit: int | None = None,
    already_attacked: bool = False,
    label: int | str | None = None,
    size: int | None = None,
    scale: float | None = None,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    on_progress: Callable[[float, float, str], None] | None = None,
    on_prepared: OnPrepared | None = None,
    **extras: Unpack[Extras],
) -> Report:
    """Measure how a threat hurts a classifier or a detector, bare and behind each of `defenses`.

    With `output`, the report is saved in that folder, and a stopped run resumes from there.
    See docs/audit.md and docs/detector-audit.md for the settings.
    """
    preset = preset.lower()
    check_choice("preset", preset, PRESETS)
    check_at_least(1, patch_count=patch_count, top_k=top_k, patch_size=patch_size, limit=limit)
    for name in extras:
        check_choice("option", name, Extras.__annotations__)
    if _detects(model):
        from patchwash.audit.detectors.run import audit_detector

        owner = "a classifier's audit, and this is a detector"
        _refuse(owner, eps=eps, target=target, top_k=top_k, patch_size=patch_size, **extras)
        _refuse(owner, patch_count=patch_count > 1, already_attacked=already_attacked)
        return audit_detector(
            model,
            cast("DetectorData", data),
            defenses,
            preset,
            threat=threat,
            patches=patches,
            label=label,
            size=size,
            scale=scale,
            limit=limit,
            seed=seed,
            output=output,
            on_progress=on_progress,
            on_prepared=on_prepared,
        )
    owner = "a detector's audit, and this is a classifier"
    _refuse(owner, **{"class (label)": label}, size=size, scale=scale)
    _refuse(owner, **{"the threat garment": threat.lower().startswith("garment")})
    norm = None
    if threat.lower() in ("patch", "patches"):
        _refuse("the threats linf, l2 and l0", eps=eps, **extras)
    else:
        norm = parse_norm(threat, ("linf", "l2", "l0"), "threat (or patch)")
        _refuse("the threat patch", patches=patches, patch_size=patch_size, target=target)
        _refuse("the threat patch", patch_count=patch_count > 1, already_attacked=already_attacked)
    ready_made = load_patches(Path(patches)) if patches else []
    limit = limit or PRESETS[preset].images
    images = load_data_for(
        model,
        cast(Data, data),
        limit and limit + MOST_TRAINING_IMAGES,
        check_accuracy=not already_attacked,
    )
    device = device_of(model)
    sample = read_batch(images, [0], device)
    shape = sample.images.shape[1:]
    side = patch_size or max(1, round(min(shape[1:]) * 50 / 224))
    if defenses is None:
        defenses = {} if norm else {DEFAULT_METHOD: DEFAULT_METHOD}
    prepared = prepare_defenses(model, defenses, sample.images, side)
    with prepared[0].victim.session(seed, device):
        classes = prepared[0].victim.logits(sample.images).shape[2]
    Batch.checked(sample.images, sample.labels, target).check_classes(classes)

    classifier = find_classifier(model)
    common: dict[str, Any] = {
        "images": images,
        "count": min(len(images), limit or len(images)),
        "device": device,
        "preset": PRESETS[preset],
        "seed": seed,
        "differentiable": classifier.differentiable if classifier else True,
        "report_progress": on_progress or (lambda *_: None),
        "on_prepared": on_prepared,
    }
    campaign: Campaign
    if norm:
        campaign = NormCampaign(**common, norm=norm, eps=chosen_eps(eps, norm, shape))
    else:
        if target is None and not already_attacked:
            target = _rare_class(images.labels, classes, seed)
        campaign = PatchCampaign(
            **common,
            side=side,
            copies=patch_count,
            target=target,
            ready_made=[_within_classes(patch, classes) for patch in ready_made],
            already_attacked=already_attacked,
        )
    settings = {
        "model": classifier.name if classifier else type(model).__name__,
        "data": str(data) if isinstance(data, str | os.PathLike) else type(data).__name__,
        "images": campaign.count,
        "image_shape": list(shape),
        "preset": {"name": preset, **asdict(campaign.preset)},
        "top_k": min(top_k or 3, classes - 1),
        "seed": seed,
        "differentiable": campaign.differentiable,
        "already_attacked": already_attacked,
        **campaign.settings(),
    }
    folder = Path(output) if output else None
    journal = Journal(folder)
    shared = digest(settings, model, images.labels, *(p.colours for p in ready_made))
    everything = [
        Trials(
            each,
            digest(shared, each.name, each.module, campaign.behaviour(each.victim)),
            journal,
            seed,
        )
        for each in prepared
    ]
    studies = {}
    if isinstance(campaign, NormCampaign):
        studies = run_with_studies(campaign, model, everything, extras)
    else:
        campaign.offer_parts(everything)
        campaign.run(everything)
    report = Report(summarise(settings, everything, studies, images, class_names_of(model)))
    return journal.conclude(report)


def _detects(model: nn.Module) -> bool:
    if isinstance(model, nn.Sequential) and any(map(library_of, model)):
        raise PatchwashError("give the detector alone, and what stands before it in `defenses`")
    return library_of(model) is not None


def _refuse(owner: str, **settings: Any) -> None:
    for name, value in settings.items():
        if value is not None and value is not False:
            raise PatchwashError(f"{name} is a setting of {owner}")


def _within_classes(patch: StoredPatch, classes: int) -> StoredPatch:
    if (patch.target or 0) < classes:
        return patch
    warnings.warn(
        f"the model has no class {patch.target}, so {patch.name} has no target", stacklevel=3
    )
    return replace(patch, recipe={})


def _rare_class(labels: list[int], classes: int, seed: int) -> int:
    noise = torch.rand(classes, generator=torch.Generator().manual_seed(seed))
    return int((torch.tensor(labels).bincount(minlength=classes) + noise).argmin())
