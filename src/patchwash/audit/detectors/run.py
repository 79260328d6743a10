"""A detector's audit: prepare the campaign, train the outfits, score them, write the report."""

from typing import Any

import torch
from torch import nn

from patchwash.attacks.detector_patches import THRESHOLD
from patchwash.audit.detectors.campaign import Campaign
from patchwash.audit.detectors.garments.prepare import garment_campaign
from patchwash.audit.detectors.parts import work_of
from patchwash.audit.detectors.patches.prepare import patch_campaign
from patchwash.audit.records import data_uri
from patchwash.audit.report import STAMP, Report
from patchwash.audit.request import Request
from patchwash.images import to_picture

_THUMBNAIL = 120


@torch.inference_mode(False)
def audit_detector(
    model: nn.Module, request: Request, label: int | str, size: int | None, scale: float | None
) -> Report:
    if request.threat == "garment":
        return _run(garment_campaign(model, request, label, size))
    return _run(patch_campaign(model, request, label, size, scale))


def _run(campaign: Campaign[Any]) -> Report:
    request, bare = campaign.request, campaign.bare
    with campaign.session():
        if request.on_prepared:
            request.on_prepared(work_of(campaign))
        settings = {
            **request.settings(bare.victim.detectors[0].name, campaign.effort, bare.device),
            "threat": request.threat,
            "class": bare.victim.class_name,
            "images": len(campaign.names),
            "threshold": THRESHOLD,
            **campaign.survey(),
        }
        outfits = campaign.outfits()
        defenses = campaign.score(outfits)
    report = Report(
        STAMP,
        kind=campaign.kind,
        settings=settings,
        verdict=campaign.judge(settings, defenses),
        defenses=defenses,
        patches={
            outfit.name: data_uri(to_picture(picture), _THUMBNAIL)
            for outfit in outfits
            if (picture := campaign.picture_of(outfit.cloth)) is not None
        },
        images={"names": campaign.names},
    )
    return request.conclude(report)
