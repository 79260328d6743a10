"""Stop a run whose clean accuracy is near chance, and say why it may be."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch
from scipy.special import bdtr, bdtrc
from torch import Tensor

from patchwash.data.labelled import LabelledImages
from patchwash.errors import PatchwashError

Predict = Callable[[Tensor], Tensor]

_BATCH = 8
_USUAL_IMAGES = 64
_MOST_IMAGES = 256  # with few classes, 64 images cannot always tell a weak model from a coin
_TRIAL_IMAGES = 32
# Shares of the way from chance to perfect.
_NEAR_CHANCE = 0.05
_WORKING = 0.4


def _normalise(images: Tensor) -> Tensor:
    rgb = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    mean, std = images.new_tensor(rgb if images.shape[1] == 3 else ((0.1307,), (0.3081,)))
    return (images - mean[:, None, None]) / std[:, None, None]


_INSIDE = "but it gets images in [0, 1], so do that inside the model"
_REMEDIES: dict[str, Callable[[Tensor], Tensor]] = {
    f"the model seems to expect normalised images, {_INSIDE}": _normalise,
    f"the model seems to expect images normalised to [-1, 1], {_INSIDE}": lambda x: x * 2 - 1,
    f"the model seems to expect images scaled to 0..255, {_INSIDE}": lambda x: x * 255,
    "the model seems to expect BGR, so flip the channels inside it": lambda x: x.flip(1),
    "the images seem inverted, dark for light": lambda x: 1 - x,
    "the images seem transposed, as EMNIST's are": lambda x: x.mT,
}


def check_above_chance(predict: Predict, data: LabelledImages, class_count: int) -> None:
    """Blame the data only on evidence: a working model would hardly ever score this low."""
    chance = 1 / class_count
    batches: list[Tensor] = []
    predictions: list[int] = []
    for start in range(0, min(len(data), _MOST_IMAGES), _BATCH):
        images = torch.stack([data[i][0] for i in range(start, min(start + _BATCH, len(data)))])
        batches += [images] if start < _TRIAL_IMAGES else []
        predictions += predict(images).tolist()
        hits, count = _hits(predictions, data.labels), len(predictions)
        if _beats_chance(hits, count, chance, 1e-3):
            return
        if count >= _USUAL_IMAGES and bdtr(hits, count, _level(chance, _WORKING)) < 1e-6:
            break
    labels = data.labels[:count]
    cause = _shifted(predictions, labels, chance)
    too_low = bdtr(hits, count, _level(chance, _WORKING)) < 0.01
    if _beats_chance(hits, count, chance, 0.01) or not (too_low or cause):
        return
    cause = (
        cause
        or _wrong_input(predict, batches, labels, chance)
        or _reordered(predictions, labels)
        or _constant(predictions)
        or "check that the labels are this model's classes, and that its weights are loaded"
    )
    raise PatchwashError(
        f"clean accuracy is near chance ({hits} of {count} right, {class_count} classes): {cause}"
        ". If the photos already show a patch, audit them with --already-attacked"
    )


def warn_if_unnormalised(predict: Predict, data: LabelledImages) -> None:
    """A library's bare network, given [0, 1], can be far above chance and still far too weak."""
    images = torch.stack([data[i][0] for i in range(min(len(data), _USUAL_IMAGES))])
    labels = torch.tensor(data.labels[: len(images)])
    plain, normalised = (
        torch.cat([predict(batch) for batch in each.split(_BATCH)]) == labels
        for each in (images, _normalise(images))
    )
    gained, lost = int((normalised & ~plain).sum()), int((plain & ~normalised).sum())
    if gained > lost and bdtr(lost, gained + lost, 0.5) < 0.05:
        warnings.warn(
            f"the model gets {int(plain.sum())} of {len(labels)} images right, and "
            f"{int(normalised.sum())} once they are normalised: normalise inside the model",
            stacklevel=2,
        )


def _hits(predictions: list[int], labels: list[int]) -> int:
    return sum(map(int.__eq__, predictions, labels))


def _level(chance: float, share: float) -> float:
    return chance + share * (1 - chance)


def _beats_chance(hits: int, count: int, chance: float, doubt: float) -> bool:
    return hits > count * _level(chance, _NEAR_CHANCE) and bdtrc(hits - 1, count, chance) < doubt


def _works(hits: int, count: int, chance: float) -> bool:
    return hits >= count * _level(chance, _WORKING) and _beats_chance(hits, count, chance, 1e-3)


def _shifted(predictions: list[int], labels: list[int], chance: float) -> str | None:
    for shift, advice in ((-1, "subtract 1"), (1, "add 1")):
        agreeing = [y for x, y in zip(predictions, labels, strict=True) if x == y + shift]
        # Neighbouring classes are often alike, so one or two of them prove nothing.
        if len(set(agreeing)) > 2 and _works(len(agreeing), len(labels), chance):
            return f"the labels seem off by one, as {len(agreeing)} are right if you {advice}"
    return None


def _wrong_input(
    predict: Predict, batches: list[Tensor], labels: list[int], chance: float
) -> str | None:
    scores = {}
    for cause, change in _REMEDIES.items():
        with suppress(PatchwashError):  # the model may refuse such input
            tried = [index for batch in batches for index in predict(change(batch)).tolist()]
            scores[cause] = _hits(tried, labels)
    best, count = max(scores, key=scores.__getitem__, default=""), sum(map(len, batches))
    if best and _works(scores[best], count, chance):
        return f"{best} ({scores[best]} of {count} are then right)"
    return None


def _reordered(predictions: list[int], labels: list[int]) -> str | None:
    """Pair each label with a prediction of its own; a pair's first image is no evidence."""
    pairs: dict[int, int] = {}
    repeats = 0
    for (label, prediction), count in Counter(zip(labels, predictions, strict=True)).most_common():
        if label not in pairs and prediction not in pairs.values():
            pairs[label] = prediction
            repeats += count - 1
    possible = len(labels) - len(set(labels))
    if len(pairs) < 2 or possible < 4 or repeats < 0.7 * possible:
        return None
    moved = [f"{label} as {to}" for label, to in pairs.items() if label != to]
    return (
        f"the model seems to order its classes differently, as it steadily predicts label "
        f"{', '.join(moved[:3])}: label by name, and give the model a class_names attribute"
    )


def _constant(predictions: list[int]) -> str | None:
    ((commonest, count),) = Counter(predictions).most_common(1)
    if count < 0.8 * len(predictions):
        return None
    return (
        f"the model answers class {commonest} for {count} of them, so its weights may not be "
        "loaded, or the pictures may already hold a patch"
    )
