"""Check a request for the threat garment, and load what it needs."""

import torch
from torch import nn

from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.audit.detectors.garments.backgrounds import load_backgrounds
from patchwash.audit.detectors.garments.campaign import GarmentCampaign
from patchwash.audit.detectors.garments.wardrobe import controls, load_garments
from patchwash.audit.detectors.pipeline import prepare_pipelines
from patchwash.audit.presets import GARMENT_PRESETS
from patchwash.audit.request import Request
from patchwash.errors import check_at_least
from patchwash.models.detectors.load_detector import load_detector


def garment_campaign(
    model: nn.Module, request: Request, label: int | str, size: int | None
) -> GarmentCampaign:
    check_at_least(32, size=size)
    effort, detector = GARMENT_PRESETS[request.preset], load_detector(model)
    side = size or getattr(detector, "size", None) or effort.size
    if hasattr(detector, "size"):
        detector = load_detector(detector, side)
    label = detector.label_of(label)
    ready = load_garments(request.patches) if request.patches else []
    victim, views = DetectorVictim(detector, label), effort.azimuths * effort.repeats
    most = min(request.limit or views, views)
    scored, training = load_backgrounds(request.data, victim, side, most, effort.training_images)
    pipelines = prepare_pipelines(detector, label, request, torch.full((3, side, side), 0.5))
    return GarmentCampaign(
        request,
        effort,
        pipelines,
        scored.names,
        controls(request.seed),
        ready,
        scored.backdrops,
        training,
        side,
    )
