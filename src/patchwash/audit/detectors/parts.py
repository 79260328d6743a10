"""A detector's audit in parts: a few photos to look at, or one pipeline's patches to train."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from patchwash.audit.detectors.campaign import Campaign
from patchwash.audit.detectors.patches import Patch
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.detectors.windows import Windows
from patchwash.audit.parts import Stage, Work
from patchwash.data.digest import digest

_PHOTOS = 4
_CLEAN, _TRAINING, _SCORING = "Clean photos", "Training", "Scoring"


def work_of(
    campaign: Campaign,
    windows_of: Callable[[Campaign], Windows],
    train: Callable[[Pipeline, Windows], list[Patch]],
    given: list[Patch],
    settings: object,
) -> Work:
    """`given` are the patches that need no training."""

    def stages() -> Iterator[Stage]:
        photos = range(campaign.count)
        groups = [photos[first : first + _PHOTOS] for first in photos[::_PHOTOS]]
        yield _CLEAN, [(_CLEAN, group) for group in groups]
        campaign.survey(), windows_of(campaign)  # these may refuse the data
        yield _TRAINING, [(_TRAINING, range(n, n + 1)) for n in range(len(campaign.pipelines))]
        yield _SCORING, [(_SCORING, group) for group in groups]

    @cache
    def filed_under(keys: tuple[str, ...]) -> Campaign:
        pairs = zip(campaign.pipelines, keys, strict=True)
        return replace(campaign, pipelines=[replace(each, key=key) for each, key in pairs])

    windows = cache(lambda keys: windows_of(filed_under(keys)))

    def compute(part: tuple[str, range], keys: tuple[str, ...]) -> None:
        (stage, numbers), own = part, filed_under(keys)
        if stage == _CLEAN:
            own.see([], numbers)
        elif stage == _TRAINING:
            train(own.pipelines[numbers.start], windows(keys))
        else:
            made = [patch for each in own.pipelines for patch in train(each, windows(keys))]
            own.see([*given, *made], numbers)

    bare = campaign.bare
    defenses = (each.victim.defense for each in campaign.pipelines)
    identity = digest(settings, campaign.photos.names, *bare.victim.models, *defenses)
    keys = tuple(each.key for each in campaign.pipelines)
    return Work(identity, keys, bare.journal, bare.device.type == "cuda", stages, compute)
