"""How well flags tell adversarial examples from clean images: always also when aimed at."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.result import even_if_blind
from patchwash.audit.intervals import share
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.study import Line, Plot, Study
from patchwash.audit.trials import Trials
from patchwash.data.digest import digest
from patchwash.errors import PatchwashError
from patchwash.flag.adversary import static_attack
from patchwash.flag.base import Flag
from patchwash.flag.evasion import Evasion, evade
from patchwash.flag.files import check_fitted_to, load
from patchwash.threats.ball import Ball

_STATIC, _ADAPTIVE = "static BIM", "adaptive attack"
_LEAST_STEPS, _LONG_STEPS = 40, 300
_ROUTED = 0.25  # an AUC so far below chance that a longer attack would change no conclusion
_COLUMNS = ["Flag", "Attack", "Examples", "AUC", "False alarms", "Caught", "Wrong and unflagged"]
_METHOD = (
    "An example counts if its original is classified correctly and the attack changes that. The "
    "adaptive attack knows the flag, and keeps each image's misclassified example of the lowest "
    "score. An AUC of 0.5 is chance; below it, examples look cleaner than clean images. The last "
    "column is a share of all images, those that were wrong already included."
)


def plan_flags(
    campaign: NormCampaign,
    model: nn.Module,
    flags: Mapping[str, Flag | str | os.PathLike[str]],
    bare: Trials | None = None,
) -> Callable[[], Study]:
    """Refuse what cannot work. The result runs the study, and keeps its chunks with `bare`."""
    if campaign.norm == "l0":
        raise PatchwashError("flags are audited under the threats linf and l2, not l0")
    if not campaign.differentiable:
        raise PatchwashError("the attack on a flag needs the model's gradient, and it has none")
    if not isinstance(flags, Mapping) or not flags:
        raise PatchwashError("flags must map names to flags or to their files")
    loaded = {}
    for name, flag in flags.items():
        if isinstance(flag, str | os.PathLike):
            flag = load(flag, model)
        if not isinstance(flag, Flag):
            raise PatchwashError(f"flag {name!r} must be a flag or its file, not {type(flag)}")
        for each in (model, flag.model):
            check_fitted_to(each, flag.fingerprint, f"flag {name!r}")
        flag(campaign.first(1).images)
        loaded[str(name)] = flag
    return partial(_study, campaign, model, loaded, bare)


def roc(clean: Tensor, adversarial: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of false alarms and of catches as the threshold falls. NaN is always flagged."""
    scores = torch.cat([clean, adversarial]).nan_to_num(torch.inf)
    levels, ranks = (-scores).unique(return_inverse=True)
    alarms, catches = (
        (each + 1).bincount(minlength=len(levels) + 1).cumsum(0).double() / len(each)
        for each in ranks.cpu().split([len(clean), len(adversarial)])
    )
    return alarms, catches


def auc(clean: Tensor, adversarial: Tensor) -> float:
    alarms, catches = roc(clean, adversarial)
    return torch.trapezoid(catches, alarms).item()


def _study(
    campaign: NormCampaign, model: nn.Module, flags: dict[str, Flag], bare: Trials | None
) -> Study:
    rows, findings = [], []
    lines: dict[str, list[Line]] = {_STATIC: [], _ADAPTIVE: []}
    for name, flag in flags.items():
        chunks = _chunks(campaign, model, name, flag, bare)
        clean, right, *attacked = (torch.cat(each, -1) for each in zip(*chunks, strict=True))
        alarms, areas = share((~(clean <= 0)).tolist()), []
        for attack, scores, fooled, blind in zip(lines, *attacked, strict=True):
            examples = scores[right & fooled & ~blind]
            # Where the attack had no gradient, the flag gets no credit.
            passed = share((fooled & (scores <= 0) | blind).tolist())
            area = None
            if len(examples) and not 2 * blind.sum() > right.sum():
                area = f"{auc(clean, examples):.3f}"
                x, y = roc(clean, examples)
                lines[attack].append(Line(name, x.tolist(), y.tolist()))
            caught = share((~(examples <= 0)).tolist()) if area else None
            rows.append([name, attack, len(examples), area, alarms, caught, passed])
            areas.append(area)
        findings.append(_finding(name, areas, passed, int(blind.sum())))
    chance = Line("chance", (0, 1), (0, 1), dashed=True)
    plots = [
        Plot("Share of clean images flagged", f"Caught: {attack}", [*curves, chance])
        for attack, curves in lines.items()
    ]
    return Study("Flags", " ".join(findings), _METHOD, _COLUMNS, rows, plots)


def _finding(name: str, areas: list[str | None], passed: Any, blind: int) -> str:
    static, adaptive = areas
    if static and adaptive:
        text = (
            f"Flag {name} has an AUC of {adaptive} against an attacker who knows it ({static} "
            f"against static BIM), and {passed['value']:.0%} of images end wrong and unflagged."
        )
    else:
        text = f"Flag {name} was not measured in full: an attack found no example to test it on."
    lost = f" The attack had no gradient on {blind} images, which count as getting past it."
    return text + lost * bool(blind)


def _chunks(
    campaign: NormCampaign, model: nn.Module, name: str, flag: Flag, bare: Trials | None
) -> Iterator[list[Tensor]]:
    for first in range(0, campaign.count, campaign.chunk_size):
        campaign.report_progress(first, campaign.count, f"Attacking flag {name}")
        chunk = campaign.chunk(first)
        trial = partial(_trial, campaign, model, flag, chunk)
        with flag.seeded(campaign.seed + first), torch.no_grad():
            kept = bare.remember(digest("flag", flag), chunk, trial) if bare else trial()
        yield [torch.tensor(each) for each in kept]
    campaign.report_progress(campaign.count, campaign.count, f"Attacked flag {name}")


def _trial(campaign: NormCampaign, model: nn.Module, flag: Flag, batch: Batch) -> list[Any]:
    """Clean scores and hits. Then, a row for each attack: scores, errors, and blind searches."""
    logits, clean = flag.read(batch.images)
    static = static_attack(model, batch, Ball(campaign.eps, campaign.norm), campaign.seed)
    right, steps = logits.argmax(1) == batch.labels, max(_LEAST_STEPS, campaign.preset.steps)
    adaptive = _evade(campaign, flag, batch, steps)
    examples = adaptive.score[right & adaptive.fooled & ~adaptive.inconclusive]
    # A short attack flatters a flag that was trained against such attacks.
    if steps < _LONG_STEPS and len(examples) and auc(clean, examples) > _ROUTED:
        adaptive = _evade(campaign, flag, batch, _LONG_STEPS)
    found = (
        clean,
        right,
        torch.stack([flag.score(static.images), adaptive.score]),
        torch.stack([static.success, adaptive.fooled]),
        torch.stack([static.inconclusive, adaptive.inconclusive]),
    )
    return [each.tolist() for each in found]


def _evade(campaign: NormCampaign, flag: Flag, batch: Batch, steps: int) -> Evasion:
    return even_if_blind(evade)(
        flag,
        batch.images,
        batch.labels,
        eps=campaign.eps,
        norm=campaign.norm,
        steps=steps,
        seed=campaign.seed,
    )
