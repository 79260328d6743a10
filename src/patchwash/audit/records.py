"""What the audit notes about each image under each attack."""

import base64
import io
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from PIL import Image
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.victim import Victim
from patchwash.clean.cleaner import Cleaner
from patchwash.images import to_picture

_PASS = 4
_THUMBNAIL = 224


@dataclass
class Record:
    image: int  #: position in the audited data
    rank: int  #: of the true label; 0 means correct
    prediction: int  #: -1 if the model gave NaN
    target_rank: int | None = None
    inconclusive: bool = False
    masked: float | None = None  #: share of the image that the defence masked
    found: float | None = None  #: share of the patch that it masked
    precision: float | None = None  #: share of its mask that lay on the patch
    seconds: float | None = None  #: per image, noted once for each pass
    pictures: dict[str, str] = field(default_factory=dict)

    @property
    def correct(self) -> bool:
        return self.rank == 0


def measure(
    victim: Victim, batch: Batch, positions: list[int], images: Tensor, truth: Tensor | None
) -> list[Record]:
    """Run the real pipeline on attacked `images`, whose true mask is `truth`."""
    records, labels = [], batch.labels.tolist()
    targets = labels if batch.targets is None else batch.targets.tolist()
    truths = None if truth is None else truth.cpu() > 0
    for span in batch.spans(_PASS):
        logits, masks, seconds = _one_pass(victim, images[span])
        for order, row in enumerate(range(len(batch))[span]):
            scores = logits[order]
            prediction = -1 if scores.isnan().any() else int(scores.argmax())
            record = Record(positions[row], _rank(scores, labels[row]), prediction)
            record.seconds = None if order else seconds
            if targets[row] != labels[row]:
                record.target_rank = _rank(scores, targets[row])
            if masks is not None:
                _localise(record, masks[order], None if truths is None else truths[row])
            records.append(record)
    return records


def _one_pass(victim: Victim, images: Tensor) -> tuple[Tensor, Tensor | None, float]:
    """Logits and the defence's masks, on the CPU, and the seconds per image."""
    defense, masks = victim.defense, []
    with ExitStack() as stack:
        if type(defense) is Cleaner:  # listening saves a second pass of its locator
            hook = defense.locator.register_forward_hook(lambda _, __, mask: masks.append(mask))
            stack.callback(hook.remove)
        started = time.perf_counter()
        logits = victim.logits(images)[0].cpu()
        seconds = (time.perf_counter() - started) / len(images)
    if not masks and (locate := getattr(defense, "locate", None)):
        masks = [locate(images)]
    return logits, torch.cat(masks).cpu() > 0 if masks else None, seconds


def illustrate(victim: Victim, clean: Tensor, attacked: Tensor) -> dict[str, str]:
    """One row of the gallery, as data URIs."""
    images = {"clean": clean, "attacked": attacked}
    if locate := getattr(victim.defense, "locate", None):
        images["mask"] = locate(attacked[None])[0].float()
    if victim.defense is not None:
        images["cleaned"] = victim.defend(attacked[None])[0]
    return {name: data_uri(to_picture(image)) for name, image in images.items()}


def _rank(scores: Tensor, label: int) -> int:
    """Ties go to the lower class, as with argmax; NaN never counts as a right answer."""
    if scores.isnan().any():
        return len(scores)
    return int((scores > scores[label]).sum() + (scores[:label] == scores[label]).sum())


def _localise(record: Record, mask: Tensor, truth: Tensor | None) -> None:
    masked = int(mask.sum())
    record.masked = masked / mask.numel()
    if truth is not None and truth.shape == mask.shape and truth.any():
        both = int(torch.count_nonzero(mask & truth))
        record.found = both / int(truth.sum())
        record.precision = both / masked if masked else None


def data_uri(picture: Image.Image, longest: int = _THUMBNAIL) -> str:
    """Shrinks the picture in place."""
    file = io.BytesIO()
    picture.thumbnail((longest, longest))
    picture.save(file, "JPEG", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
