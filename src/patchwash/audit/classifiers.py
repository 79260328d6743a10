"""A classifier's audit: load what it needs, run the campaign, write the report."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from patchwash.attacks.batch import Batch, read_batch
from patchwash.audit.campaign import Campaign
from patchwash.audit.defenses import prepare_defenses
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.patch_campaign import MOST_TRAINING_IMAGES, PatchCampaign
from patchwash.audit.presets import PRESETS
from patchwash.audit.report import Report
from patchwash.audit.request import Request
from patchwash.audit.studies import Extras, run_with_studies
from patchwash.audit.summary import summarise
from patchwash.audit.trials import Trials
from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.data.digest import digest
from patchwash.data.patch_file import StoredPatch, load_patches
from patchwash.models.classifier import find_classifier
from patchwash.models.fit import class_names_of, load_data_for
from patchwash.models.hardware import device_of
from patchwash.threats.ball import Norm, chosen_eps


def audit_classifier(
    model: nn.Module,
    request: Request,
    norm: Norm | None,
    eps: float | None,
    patch_count: int,
    patch_size: int | None,
    target: int | None,
    top_k: int | None,
    already_attacked: bool,
    extras: Extras,
) -> Report:
    """Within `norm`, or without one against patches."""
    effort, seed, defenses = PRESETS[request.preset], request.seed, request.defenses
    ready_made = load_patches(request.patches) if request.patches else []
    limit = request.limit or effort.images
    most = limit and limit + MOST_TRAINING_IMAGES
    images = load_data_for(model, request.data, most, check_accuracy=not already_attacked)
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
        "preset": effort,
        "seed": seed,
        "differentiable": classifier.differentiable if classifier else True,
        "report_progress": request.progress,
        "on_prepared": request.on_prepared,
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
        **request.settings(classifier.name if classifier else type(model).__name__, effort, device),
        "images": campaign.count,
        "image_shape": list(shape),
        "top_k": min(top_k or 3, classes - 1),
        "differentiable": campaign.differentiable,
        "already_attacked": already_attacked,
        **campaign.settings(),
    }
    journal, patches = request.journal, (digest(*vars(p).values()) for p in ready_made)
    shared = digest(settings, model, images.labels, *patches)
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
    return request.conclude(report)


def _within_classes(patch: StoredPatch, classes: int) -> StoredPatch:
    if (patch.target or 0) < classes:
        return patch
    warnings.warn(
        f"the model has no class {patch.target}, so {patch.name} has no target", stacklevel=4
    )
    return replace(patch, recipe={})


def _rare_class(labels: list[int], classes: int, seed: int) -> int:
    noise = torch.rand(classes, generator=torch.Generator().manual_seed(seed))
    return int((torch.tensor(labels).bincount(minlength=classes) + noise).argmin())
