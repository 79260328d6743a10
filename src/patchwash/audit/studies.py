"""The studies that an audit within a norm may add to its report."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from typing import Any, TypedDict

from torch import nn

from patchwash.attacks.oracle import BlackBox
from patchwash.audit.certificates import plan_certificates
from patchwash.audit.flags import plan_flags
from patchwash.audit.manifold import plan_manifold
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.printing import print_study
from patchwash.audit.study import Study
from patchwash.audit.transfers import plan_transfer, plan_universal, sources_among
from patchwash.audit.trials import Trials
from patchwash.data.digest import digest
from patchwash.errors import PatchwashError
from patchwash.flag.base import Flag


class Extras(TypedDict, total=False):
    """See docs/audit.md."""

    transfer: Mapping[str, BlackBox] | None
    universal: bool
    certify: str | None
    flags: Mapping[str, Flag | str | PathLike[str]] | None
    vae: nn.Module | str | PathLike[str] | None


def run_with_studies(
    campaign: NormCampaign, model: nn.Module, everything: list[Trials], extras: Extras
) -> dict[str, dict[str, Any]]:
    for name in ("transfer", "universal"):
        if campaign.norm == "l0" and extras.get(name):
            raise PatchwashError(f"{name} is a setting of the threats linf and l2")
    if others := extras.get("transfer"):
        sources = sources_among(campaign, others)
        made = tuple(campaign.suite.transferred(name, net) for name, net in sources.items())
        campaign = replace(campaign, transferred=made)
        for trials in everything:
            trials.key = digest(trials.key, *sources.values())
    if extras.get("certify"):
        campaign = replace(campaign, direct=True)
        for trials in everything:
            trials.key = digest(trials.key, "direct")
    planned = _plan(campaign, model, everything, extras)
    campaign.run(everything)
    studies = {}
    for done, (name, study) in enumerate(planned.items()):
        campaign.report_progress(done, len(planned), f"Studying {name}")
        studies[name] = asdict(study())
        campaign.report_progress(done + 1, len(planned), f"Studied {name}")
    return studies


def _plan(
    campaign: NormCampaign, model: nn.Module, everything: list[Trials], extras: Extras
) -> dict[str, Callable[[], Study]]:
    """What cannot be done is refused here, before the long work."""
    victim = everything[0].defense.victim
    planned: dict[str, Callable[[], Study]] = {}
    if method := extras.get("certify"):
        planned["certificates"] = plan_certificates(campaign, everything, method)
    if flags := extras.get("flags"):
        planned["flags"] = plan_flags(campaign, model, flags, everything[0])
    if campaign.differentiable:
        planned["print"] = partial(print_study, campaign, victim)
    if others := extras.get("transfer"):
        planned["transfer"] = plan_transfer(campaign, model, others)
    if extras.get("universal"):
        planned["universal"] = plan_universal(campaign, victim)
    if (vae := extras.get("vae")) is not None:
        planned["manifold"] = plan_manifold(campaign, victim, vae)
    return planned
