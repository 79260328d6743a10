"""A detector's audit in parts: a few scenes to look at, or one pipeline's outfits to train."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from patchwash.audit.detectors.campaign import Campaign
from patchwash.audit.parts import Stage, Work
from patchwash.data.digest import digest

_CLEAN, _TRAINING, _SCORING = "Clean scenes", "Training", "Scoring"


def work_of(campaign: Campaign[Any]) -> Work:
    def stages() -> Iterator[Stage]:
        yield _CLEAN, [(_CLEAN, group) for group in campaign.groups()]
        campaign.survey()  # it may refuse the data
        yield _TRAINING, [(_TRAINING, number) for number in range(len(campaign.pipelines))]
        yield _SCORING, [(_SCORING, group) for group in campaign.groups()]

    @cache
    def filed_under(keys: tuple[str, ...]) -> Campaign[Any]:
        pairs = zip(campaign.pipelines, keys, strict=True)
        return replace(campaign, pipelines=[replace(each, key=key) for each, key in pairs])

    def compute(part: tuple[str, Any], keys: tuple[str, ...]) -> None:
        (stage, which), own = part, filed_under(keys)
        with own.session():
            if stage == _TRAINING:
                own.trained(own.pipelines[which])
            else:
                own.see(own.controls[:1] if stage == _CLEAN else own.outfits(), which)

    defenses = (each.victim.defense for each in campaign.pipelines)
    identity = digest(campaign.effort, campaign.names, *campaign.bare.victim.models, *defenses)
    keys = tuple(each.key for each in campaign.pipelines)
    return Work(identity, keys, campaign.bare.journal, stages, compute)
