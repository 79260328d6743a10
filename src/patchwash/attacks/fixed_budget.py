"""Steepest descent inside a norm ball: FGSM and its iterated forms."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes, chunk_size
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import Fool, Goal, Lure
from patchwash.attacks.job import Job, Options, job_for
from patchwash.attacks.result import Result
from patchwash.attacks.rules import AnnealedSteepest, Rule, Steepest
from patchwash.attacks.victim import Model
from patchwash.errors import check_at_least
from patchwash.threats.ball import Ball, parse_norm

_BIM_REACH = 2.5  # all steps together, in radii


def fgsm(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    norm: str | float = "linf",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """One step to the edge of the ball. Goodfellow, Shlens and Szegedy (2015)."""
    with job_for(model, images, labels, target, **options) as job:
        ball = Ball(eps, parse_norm(norm), job.eight_bit)
        if len(images) <= chunk_size(images[0], 1):
            job = replace(job, victim=job.victim.uncopied())
        return search_ball(job, ball, [job.batch], Fool(), Steepest, 1, ball.radius(images))


def bim(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    steps: int = 10,
    step_size: float | None = None,
    norm: str | float = "linf",
    target: Classes | None = None,
    early_stop: bool = True,
    **options: Unpack[Options],
) -> Result:
    """Equal small steps from the image itself. Kurakin, Goodfellow and Bengio (2017)."""
    with job_for(model, images, labels, target, **options) as job:
        ball = Ball(eps, parse_norm(norm), job.eight_bit)
        size = _bim_step(ball, images, steps, step_size)
        return search_ball(job, ball, [job.batch], Fool(), Steepest, steps, size, False, early_stop)


def least_likely(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    steps: int = 10,
    step_size: float | None = None,
    norm: str | float = "linf",
    **options: Unpack[Options],
) -> Result:
    """BIM towards the class that the model finds least likely. Any wrong answer is a success."""
    with job_for(model, images, labels, None, **options) as job:
        ball = Ball(eps, parse_norm(norm), job.eight_bit)
        aimed = replace(job.batch, targets=wrong_classes(job)[:, -1])
        size = _bim_step(ball, images, steps, step_size)
        return search_ball(job, ball, [aimed], Lure(Fool()), Steepest, steps, size, spent=1)


def pgd(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    steps: int = 40,
    step_size: float | None = None,
    restarts: int = 1,
    norm: str | float = "linf",
    target: Classes | None = None,
    early_stop: bool = True,
    **options: Unpack[Options],
) -> Result:
    """BIM from random starts. Madry et al. (2018).

    Without a `step_size`, the steps shrink from twice `eps` to nothing, which needs no tuning.
    """
    check_at_least(1, restarts=restarts)
    with job_for(model, images, labels, target, **options) as job:
        ball = Ball(eps, parse_norm(norm), job.eight_bit)
        rule = AnnealedSteepest if step_size is None else Steepest
        size = 2 * ball.radius(images) if step_size is None else step_size
        runs = [job.batch] * restarts
        return search_ball(job, ball, runs, Fool(), rule, steps, size, True, early_stop)


def wrong_classes(job: Job) -> Tensor:
    """Each image's wrong classes, the likeliest first. It costs one query."""
    logits = job.victim.logits(job.batch.images).mean(0)
    job.batch.check_classes(logits.shape[1])
    order = logits.argsort(1, descending=True)
    return order[order != job.batch.labels[:, None]].view(len(order), -1)


def search_ball(
    job: Job,
    ball: Ball,
    runs: Iterable[Batch],
    goal: Goal,
    rule: type[Rule],
    steps: int,
    step_size: float,
    random_start: bool = False,
    early_stop: bool = True,
    spent: int = 0,
) -> Result:
    """One descent for each of `runs`, on the images that are still unsolved; the best is kept."""
    check_at_least(0, steps=steps, step_size=step_size)
    descent = Descent(job.victim, ball, goal, steps, step_size, job.through, rule=rule)
    rows, originals = job.batch.rows(), job.originals
    best, best_loss = originals.clone(), originals.new_full(rows.shape, torch.inf)
    success, blind = torch.zeros_like(rows, dtype=torch.bool), torch.ones_like(rows).bool()
    queries = torch.full_like(rows, spent)
    for batch in runs:
        start = ball.init(originals[rows], job.generator) if random_start else originals[rows]
        draws = ball.draw(len(rows), job.generator, rows.device)
        found = descent.per_image(batch[rows], start, draws, early_stop)
        better = found.success | ~(found.loss >= best_loss[rows])
        best[rows[better]], best_loss[rows[better]] = found.parameters[better], found.loss[better]
        success[rows] = found.success
        blind[rows] &= found.blind
        queries[rows] += found.queries
        rows = rows[~found.success]
        if not len(rows):
            break
    blind = blind & (ball.eps > 0)
    return job.result(best, ball.norm, success=success, queries=queries, blind=blind)


def _bim_step(ball: Ball, images: Tensor, steps: int, step_size: float | None) -> float:
    return ball.radius(images) * _BIM_REACH / max(steps, 1) if step_size is None else step_size
