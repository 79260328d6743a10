"""The report's studies of transfer: between models, and of one change between images."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import nn

from patchwash import attacks
from patchwash.attacks.oracle import BlackBox, Oracle
from patchwash.attacks.transferability import Transfers, has_gradient
from patchwash.attacks.victim import Victim
from patchwash.audit.intervals import share
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.study import Line, Plot, Study
from patchwash.errors import PatchwashError

_AUDITED = "audited model"
_HELD_OUT = 0.5


def sources_among(campaign: NormCampaign, others: Mapping[str, BlackBox]) -> dict[str, nn.Module]:
    """Those of the other models that have a gradient. All of them must run."""
    if not isinstance(others, Mapping) or _AUDITED in others:
        raise PatchwashError(f"transfer must map names other than {_AUDITED!r} to models")
    images = campaign.studied.images
    for name, other in others.items():
        Oracle(other).try_out(images[:1], f"{name} fails on the audited images")
    nets = {name: other for name, other in others.items() if isinstance(other, nn.Module)}
    return {name: net for name, net in nets.items() if has_gradient(net, images)}


def plan_transfer(
    campaign: NormCampaign, model: nn.Module, others: Mapping[str, BlackBox]
) -> Callable[[], Study]:
    images = campaign.studied.images
    if not campaign.transferred and not has_gradient(model, images):
        raise PatchwashError("transfer needs a model with gradients, to be the source")
    return partial(_transfer_study, campaign, {_AUDITED: model, **others})


def _transfer_study(campaign: NormCampaign, models: dict[str, BlackBox]) -> Study:
    batch, steps, seed = campaign.studied, campaign.preset.steps, campaign.seed
    given = batch.images, batch.labels
    matrix = attacks.transfer_matrix(
        models, *given, eps=campaign.eps, norm=campaign.norm, steps=steps // 2, seed=seed
    )
    source = matrix.sources[0]
    net = models[source]
    assert isinstance(net, nn.Module)
    others = {name: model for name, model in models.items() if name != source}
    by_kappa = []
    with suppress(attacks.GradientError):  # a source whose gradient fails has no curve
        curve = attacks.kappa_curve(net, others, *given, steps=steps, seed=seed)
        by_kappa = [
            Line(name, *zip(*points, strict=True))
            for name, column in zip(curve.targets, curve.rate.T.tolist(), strict=True)
            if (points := [each for each in zip(curve.kappas, column, strict=True) if each[1] >= 0])
        ]
    rates = [
        (rate, name, target)
        for name, row in zip(matrix.sources, matrix.rate.nan_to_num(-1).tolist(), strict=True)
        for target, rate in zip(matrix.targets, row, strict=True)
        if name != target and rate >= 0
    ]
    finding = "No image is right on two of the models, so transfer could not be measured."
    if rates and max(rates)[0]:
        finding = "Up to {:.0%} of examples transfer: from {} to {}.".format(*max(rates))
    elif rates:
        finding = "No example within the budget transferred between these models."
    return Study(
        "Transfer between models",
        finding,
        "The table gives the share of PGD examples made on each row's model that fool each "
        "column's, among images that both get right. A model without gradients is only a target. "
        f"The curve is for Carlini-Wagner L2 examples made on {source}, without a budget.",
        ["Made on", *matrix.targets],
        [[name, *row] for name, row in zip(matrix.sources, _figures(matrix), strict=True)],
        [Plot("kappa: the lead in logits on the source", "fooled", by_kappa)] if by_kappa else [],
    )


def _figures(counts: Transfers) -> list[list[object]]:
    return [
        [share(image < fooled for image in range(counted)) for fooled, counted in row]
        for row in torch.stack([counts.fooled, counts.counted], 2).tolist()
    ]


def plan_universal(campaign: NormCampaign, victim: Victim) -> Callable[[], Study]:
    if not campaign.differentiable or campaign.count < 2:
        raise PatchwashError("a universal perturbation needs gradients and at least two images")
    return partial(_universal_study, campaign, victim)


def _universal_study(campaign: NormCampaign, victim: Victim) -> Study:
    preset, title = campaign.preset, "Universal perturbation"
    batch, few = campaign.first(4 * preset.studied), campaign.studied
    try:
        result = attacks.universal_perturbation(
            victim,
            batch.images,
            batch.labels,
            eps=campaign.eps,
            norm=campaign.norm,
            steps=preset.universal_steps,
            batch_size=8,
            held_out=_HELD_OUT,
            seed=campaign.seed,
        )
        spectrum = attacks.boundary_spectrum(victim, few.images, few.labels, seed=campaign.seed)
    except PatchwashError as error:
        return Study(title, f"The universal perturbation says nothing: {error}.", "")
    places = list(range(1, len(spectrum.normals) + 1))
    lines = [
        Line("boundary normals", places, spectrum.normals.tolist()),
        Line("random directions", places, spectrum.random.tolist(), dashed=True),
    ]
    return Study(
        title,
        f"One change for all images alters the answer on {result.fooling_rate:.0%} of "
        f"{int(result.held_out.sum())} that it was not trained on.",
        "The normals are DeepFool's changes, at unit length. The faster their singular values "
        "fall, the fewer directions one change needs to fool many images.",
        plots=[Plot("rank", "singular value", lines, shares=False)],
    )
