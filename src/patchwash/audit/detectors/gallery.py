"""Pictures with the true boxes and those that a pipeline found."""

from PIL import ImageDraw
from torch import Tensor

from patchwash.attacks.detector_patches import THRESHOLD
from patchwash.audit.detectors.photos import Photo
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.records import data_uri
from patchwash.audit.report import Json
from patchwash.images import to_picture
from patchwash.models.detectors.detection_metrics import score_detections, select
from patchwash.models.detectors.detector import Detections

_LONGEST = 360
_TRUE, _CROWD, _FOUND = "#00c8ff", "#a0a0a0", "#ffb000"


def example(
    attack: str, photo: Photo, attacked: Tensor, bare: Pipeline, pipeline: Pipeline
) -> Json:
    """One row of the gallery. Its first two pictures show what the bare detector finds."""
    victim, found = pipeline.victim, pipeline.detect(attacked)
    pictures = {
        "clean": _with_boxes(photo.image, photo, bare.detect(photo.image)),
        "attacked": _with_boxes(attacked, photo, bare.detect(attacked)),
    }
    if victim.defense is not None:
        images = attacked[None].to(pipeline.device)
        with pipeline.facing(attacked):
            cleaned = victim.defend(images)[0]
            if locate := getattr(victim.defense, "locate", None):
                pictures["mask"] = data_uri(to_picture(locate(images)[0].float()), _LONGEST)
        pictures["cleaned"] = _with_boxes(cleaned, photo, found)
    scores = score_detections([found], [photo.truth], THRESHOLD, victim.labels[0])
    return {
        "attack": attack,
        "image": photo.name,
        "objects": scores.objects,
        "found": scores.matched,
        "pictures": pictures,
    }


def _with_boxes(image: Tensor, photo: Photo, found: Detections) -> str:
    height, width = photo.image.shape[1:]
    scale = _LONGEST / max(height, width)
    picture = to_picture(image.expand(3, -1, -1))
    picture = picture.resize((max(1, round(width * scale)), max(1, round(height * scale))))
    pen, truth = ImageDraw.Draw(picture), photo.truth
    for boxes, colour, stroke in (
        (truth.boxes[truth.crowd], _CROWD, 2),
        (photo.wearers, _TRUE, 4),
        (select(found, threshold=THRESHOLD)["boxes"], _FOUND, 2),
    ):
        for corners in (boxes * scale).view(-1, 2, 2).sort(1).values:
            pen.rectangle(corners.flatten().tolist(), outline=colour, width=stroke)
    return data_uri(picture, _LONGEST)
