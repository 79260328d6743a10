"""A garment audit: check the request, train the garments, score them, write the report."""

import os
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from patchwash.attacks.detector_patches import THRESHOLD
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.garment_recall import UNSEEN_POSES
from patchwash.audit.defenses import Defenses
from patchwash.audit.detectors.patches import Progress
from patchwash.audit.detectors.photos import DetectorData
from patchwash.audit.detectors.pipeline import prepare_pipelines
from patchwash.audit.garments.backgrounds import load_backgrounds
from patchwash.audit.garments.campaign import Campaign
from patchwash.audit.garments.plots import recall_plots
from patchwash.audit.garments.presets import DISTANCE, GARMENT_PRESETS
from patchwash.audit.garments.summary import leading, summarise
from patchwash.audit.garments.verdict import judge
from patchwash.audit.garments.wardrobe import controls, ready_made, trained
from patchwash.audit.journal import Journal
from patchwash.audit.records import data_uri
from patchwash.audit.report import STAMP, Report
from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.errors import check_at_least
from patchwash.images import to_picture
from patchwash.models.hardware import device_of
from patchwash.models.load_detector import load_detector


def audit_garments(
    model: nn.Module,
    data: DetectorData,
    defenses: Defenses | None,
    preset: str,
    patches: str | os.PathLike[str] | None,
    label: int | str | None,
    size: int | None,
    limit: int | None,
    seed: int,
    output: str | os.PathLike[str] | None,
    on_progress: Progress | None,
) -> Report:
    """What `run_audit` does with the threat "garment"."""
    check_at_least(32, size=size)
    effort, detector = GARMENT_PRESETS[preset], load_detector(model)
    side = size or getattr(detector, "size", None) or effort.size
    if hasattr(detector, "size"):
        detector = load_detector(detector, side)
    label = detector.label_of("person" if label is None else label)
    ready = ready_made(Path(patches)) if patches else []
    victim, views = DetectorVictim(detector, label), effort.azimuths * effort.repeats
    most = min(limit or views, views)
    scored, training = load_backgrounds(data, victim, side, most, effort.training_images)
    journal, progress = Journal(Path(output) if output else None), on_progress or (lambda *_: None)
    if defenses is None:
        defenses = {DEFAULT_METHOD: DEFAULT_METHOD}
    sample = torch.full((3, side, side), 0.5)
    pipelines = prepare_pipelines(detector, label, defenses, sample, journal, seed)
    plain, random = controls(seed)
    with victim.session(seed, device_of(detector)):  # the backgrounds are screened as they come
        campaign = Campaign(pipelines, scored.backdrops, effort, side, seed, progress)
        campaign.survey(plain)
        made = [g for p in pipelines for g in trained(p, training, effort, side, seed, progress)]
        tried = [plain, random, *made, *ready]
        table = campaign.score(tried)
        summaries, azimuths = summarise(table, tried), campaign.azimuths.tolist()
        for pipeline in pipelines:
            summary = summaries[pipeline.name]
            shown = leading(pipeline.name, table[pipeline.name], tried)
            rows = {each.name: summary["attacks"][each.name] for each in shown}
            summary["plots"] = recall_plots(rows, azimuths, list(effort.distances))
            summary["gallery"] = campaign.gallery(pipeline, table, plain, shown)
    settings = {
        "model": detector.name,
        "data": str(data) if isinstance(data, str | os.PathLike) else type(data).__name__,
        "threat": "garment",
        "class": victim.class_name,
        "images": len(scored.names),
        "views": views,
        "azimuths": azimuths,
        "distance": DISTANCE,
        "distances": list(effort.distances),
        "poses": list(UNSEEN_POSES),
        "size": side,
        "threshold": THRESHOLD,
        "preset": {"name": preset, **asdict(effort)},
        "seed": seed,
        "training_images": training.names,
    }
    report = Report(
        STAMP,
        kind="garment",
        settings=settings,
        verdict=judge(settings, summaries),
        defenses=summaries,
        patches={each.name: data_uri(to_picture(each.texture), 120) for each in tried},
        images={"names": scored.names},
    )
    return journal.conclude(report)
