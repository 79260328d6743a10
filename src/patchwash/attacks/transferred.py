"""Attack a model that you have, and try the result on one that you can only ask."""

from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.fixed_budget import pgd
from patchwash.attacks.inquiry import NoAnswerError, asking
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox
from patchwash.attacks.result import Result, even_if_blind
from patchwash.attacks.substitute_training import VARY_THE_SEEDS, imitate
from patchwash.attacks.victim import Model
from patchwash.errors import PatchwashError, check_at_least
from patchwash.threats.ball import parse_norm


def transfer(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    source: Model,
    eps: float,
    steps: int = 20,
    norm: str | float = "linf",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """PGD on `source`, then one query to `model`. Szegedy et al. (2014).

    A list of sources is attacked as one, after Liu et al. (2017). A `defense` belongs to `model`.
    """
    with asking(model, images, labels, target, **options) as (job, oracle):
        options["defense"] = None
        crafted = craft(source, images, labels, eps, steps, norm, target, **options)
        success, answered = oracle.fooled(crafted.images, job.batch)
    result = _verdict(crafted, success, 1, crafted.inconclusive | ~answered)
    return result.checked() if answered.all() else NoAnswerError.check(result)


def substitute(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    queries: int = 100,
    steps: int = 20,
    seed_images: Tensor | None = None,
    architecture: nn.Module | None = None,
    norm: str | float = "linf",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Train a substitute on the model's labels, and transfer PGD from it. Papernot et al. (2017).

    The images pool their `queries` for one substitute, but for one each that checks the result.
    Its data grow from `seed_images`, or else from the images themselves.
    """
    check_at_least(2, queries=queries)
    check_at_least(0, eps=eps, steps=steps)
    norm = parse_norm(norm)  # refused before any query is spent
    with asking(model, images, labels, target, **options) as (job, oracle):
        batch, pooled = job.batch, (int(queries) - 1) * len(images)
        seeds = batch.images if seed_images is None else Batch.checked(seed_images, 0, None).images
        if seeds.shape[1] != images.shape[1]:
            raise PatchwashError(f"seed_images must have {images.shape[1]} channels, as images do")
        named = batch.labels if batch.targets is None else batch.labels.maximum(batch.targets)
        net, varied = imitate(oracle, seeds.to(images), pooled, architecture, int(named.max()) + 1)
        options["defense"] = None
        crafted = craft(net, images, labels, eps, steps, norm, target, **options)
        success, answered = oracle.fooled(crafted.images, batch)
    blind = crafted.inconclusive | ~answered | (eps > 0 and not varied)
    return NoAnswerError.check(_verdict(crafted, success, int(queries), blind), VARY_THE_SEEDS)


def craft(
    source: Model,
    images: Tensor,
    labels: Classes,
    eps: float,
    steps: int,
    norm: str | float,
    target: Classes | None,
    **options: Unpack[Options],
) -> Result:
    """Examples that only just fool their source seldom transfer, so PGD runs to its end."""
    return even_if_blind(pgd)(
        source,
        images,
        labels,
        eps=eps,
        steps=steps,
        norm=norm,
        target=target,
        early_stop=False,
        **options,
    )


def _verdict(crafted: Result, success: Tensor, queries: int, blind: Tensor) -> Result:
    spent = torch.full_like(crafted.queries, queries)
    return replace(crafted, success=success, queries=spent, inconclusive=blind & ~success)
