"""A detector's audit: check the request, train the patches, score them, write the report."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import nn

from patchwash.attacks.crops import SMALLEST
from patchwash.attacks.detector_patches import THRESHOLD, Plan
from patchwash.attacks.garments import is_garment
from patchwash.audit.defenses import Defenses
from patchwash.audit.detectors.campaign import Campaign
from patchwash.audit.detectors.figures import Json
from patchwash.audit.detectors.parts import work_of
from patchwash.audit.detectors.patches import METHOD, Patch, Progress, controls, ready_made, trained
from patchwash.audit.detectors.photos import DetectorData, Photos, load_photos
from patchwash.audit.detectors.pipeline import prepare_pipelines
from patchwash.audit.detectors.summary import curves, leading, summarise
from patchwash.audit.detectors.verdict import judge
from patchwash.audit.detectors.windows import Windows
from patchwash.audit.garments.run import audit_garments
from patchwash.audit.journal import Journal
from patchwash.audit.parts import OnPrepared
from patchwash.audit.presets import DETECTOR_PRESETS, DetectorPreset
from patchwash.audit.records import data_uri
from patchwash.audit.report import STAMP, Report
from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.data.patch_file import StoredPatch, load_patches
from patchwash.errors import PatchwashError, check_choice
from patchwash.images import to_picture
from patchwash.models.load_detector import load_detector
from patchwash.threats.on_boxes import OnBoxes


@torch.inference_mode(False)
def audit_detector(
    model: nn.Module,
    data: DetectorData,
    defenses: Defenses | None,
    preset: str,
    *,
    threat: str,
    patches: str | os.PathLike[str] | None,
    label: int | str | None,
    size: int | None,
    scale: float | None,
    limit: int | None,
    seed: int,
    output: str | os.PathLike[str] | None,
    on_progress: Progress | None,
    on_prepared: OnPrepared | None = None,
) -> Report:
    """What `run_audit` does with a detector."""
    threat = threat.lower().removesuffix("es").removesuffix("s")
    check_choice("threat to a detector", threat, ("patch", "garment"))
    if threat == "garment":
        if scale is not None or on_prepared:
            name = "ray" if scale is None else "scale"
            raise PatchwashError(f"{name} is a setting of the threat patch")
        return audit_garments(
            model, data, defenses, preset, patches, label, size, limit, seed, output, on_progress
        )
    effort, stored = DETECTOR_PRESETS[preset], _flat_patches(Path(patches)) if patches else []
    if scale is None:  # a pattern worn smaller than it was made for would pass for harmless
        made_for = [each.recipe.get("scale") for each in stored]
        scale = max([OnBoxes.scale, *(each for each in made_for if isinstance(each, float))])
    if not 0 < scale <= 1:
        raise PatchwashError(f"scale must be above 0 and at most 1, not {scale}")
    detector = load_detector(model, size)
    size_from_preset = bool(effort.size) and getattr(detector, "size", 0) is None
    if size_from_preset:
        detector = load_detector(detector, effort.size)
    label = detector.label_of("person" if label is None else label)
    ready = ready_made(stored)
    photos = load_photos(data, detector, label)
    count, journal = _scored(photos, effort, limit), Journal(Path(output) if output else None)
    if defenses is None:
        defenses = {DEFAULT_METHOD: DEFAULT_METHOD}
    pipelines = prepare_pipelines(detector, label, defenses, photos.image(0), journal, seed)
    plan, progress = Plan.of(METHOD, scale=scale), on_progress or (lambda *_: None)
    campaign = Campaign(photos, count, pipelines, plan, seed, progress)
    windows_of = partial(_training, most=effort.training_images)
    train = partial(trained, preset=effort, scale=scale, seed=seed, progress=progress)
    if on_prepared:
        on_prepared(work_of(campaign, windows_of, train, [*controls(plan, seed), *ready], effort))
    counts, windows = campaign.survey(), windows_of(campaign)

    made = [patch for each in pipelines for patch in train(each, windows)]
    tried = [*controls(plan, seed), *made, *ready]
    table = campaign.score(tried)
    summaries = summarise(table, tried)
    for pipeline in pipelines:
        summary, shown = (
            summaries[pipeline.name],
            leading(pipeline.name, table[pipeline.name], tried),
        )
        summary["curves"] = curves(summary, shown)
        summary["gallery"] = campaign.gallery(pipeline, table, shown)
    settings = {
        "model": detector.name,
        "data": str(data) if isinstance(data, str | os.PathLike) else type(data).__name__,
        "threat": "patch",
        "class": detector.class_names[label],
        "labels": "detector" if photos.labels is None else "given",
        "images": count,
        **counts,
        "size": getattr(detector, "size", None),
        "size_from_preset": size_from_preset,
        "largest": photos.largest,
        "scale": scale,
        "threshold": THRESHOLD,
        "preset": {"name": preset, **asdict(effort)},
        "seed": seed,
        "training_images": windows.names,
    }
    report = Report(
        STAMP,
        kind="detector",
        settings=settings,
        verdict=judge(settings, summaries),
        defenses=summaries,
        patches=_pictures(tried),
        images={"names": photos.names[:count]},
    )
    return journal.conclude(report)


def _flat_patches(path: Path) -> list[StoredPatch]:
    stored = load_patches(path)
    if worn := next(filter(is_garment, stored), None):
        raise PatchwashError(
            f"{worn.name} is a garment's texture, not a flat patch: audit it with --threat garment"
        )
    return stored


def _scored(photos: Photos, effort: DetectorPreset, limit: int | None) -> int:
    """Those at the end are kept for training: a shuffle would mix the frames of a video."""
    total = len(photos.names)
    if total < 2:
        raise PatchwashError("an audit needs at least 2 photos: some to score, others to train on")
    kept = max(1, min(total // 3, effort.training_images))
    return min(limit or effort.images or total, total - kept)


def _training(campaign: Campaign, most: int) -> Windows:
    labels = campaign.photos.labels
    spare = range(campaign.count, len(campaign.photos.names))
    # Without labels, each look at a photo costs a pass of the detector.
    likely = spare[: 4 * most] if labels is None else [n for n in spare if len(labels[n].boxes)]
    windows = Windows(campaign.read, likely, most)
    if not windows.names:
        raise PatchwashError(
            f"the photos after the first {campaign.count} are for training patches, but have no "
            f"{campaign.bare.victim.class_name!r} at least {SMALLEST} px long: add photos, or "
            "lower the limit"
        )
    return windows


def _pictures(patches: list[Patch]) -> Json:
    return {
        patch.name: data_uri(to_picture(each.colours * each.alpha + 1 - each.alpha), 120)
        for patch in patches
        if (each := patch.printed)
    }
