"""Check a request for the threat patch, and load what it needs."""

from torch import nn

from patchwash.attacks.detector_patches import Plan
from patchwash.audit.detectors.outfit import ready_made
from patchwash.audit.detectors.patches.campaign import PatchCampaign
from patchwash.audit.detectors.patches.wardrobe import METHOD, controls, load_flat
from patchwash.audit.detectors.photos import check_two, load_photos
from patchwash.audit.detectors.pipeline import prepare_pipelines
from patchwash.audit.presets import DETECTOR_PRESETS
from patchwash.audit.request import Request
from patchwash.errors import PatchwashError
from patchwash.models.detectors.load_detector import load_detector
from patchwash.threats.on_boxes import OnBoxes
from patchwash.threats.printed import Printed


def patch_campaign(
    model: nn.Module, request: Request, label: int | str, size: int | None, scale: float | None
) -> PatchCampaign:
    effort = DETECTOR_PRESETS[request.preset]
    stored = load_flat(request.patches) if request.patches else []
    if scale is None:  # a pattern worn smaller than it was made for would pass for harmless
        made_for = [each.recipe.get("scale") for each in stored]
        scale = max([OnBoxes.scale, *(each for each in made_for if isinstance(each, float))])
    if not 0 < scale <= 1:
        raise PatchwashError(f"scale must be above 0 and at most 1, not {scale}")
    detector = load_detector(model, size)
    size_from_preset = bool(effort.size) and getattr(detector, "size", 0) is None
    if size_from_preset:
        detector = load_detector(detector, effort.size)
    label = detector.label_of(label)
    cloths: list[tuple[str, Printed | None]] = [(p.name, Printed.stored(p)) for p in stored]
    photos = load_photos(request.data, detector, label)
    check_two(total := len(photos.names))
    # Those at the end are kept for training: a shuffle would mix the frames of a video.
    kept = max(1, min(total // 3, effort.training_images))
    count = min(request.limit or effort.images or total, total - kept)
    plan = Plan.of(METHOD, scale=scale)
    return PatchCampaign(
        request,
        effort,
        prepare_pipelines(detector, label, request, photos.image(0)),
        photos.names[:count],
        controls(plan, request.seed),
        ready_made(cloths),
        photos,
        scale,
        size_from_preset,
    )
