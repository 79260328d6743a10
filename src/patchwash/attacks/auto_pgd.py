"""APGD: Croce and Hein, "Reliable Evaluation of Adversarial Robustness" (2020)."""

from dataclasses import replace
from typing import Unpack

from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.fixed_budget import search_ball, wrong_classes
from patchwash.attacks.goals import Fool, Goal, LogitRatio, Lure
from patchwash.attacks.job import Options, job_for
from patchwash.attacks.result import Result
from patchwash.attacks.rules import Auto
from patchwash.attacks.victim import Model
from patchwash.errors import check_at_least, check_choice
from patchwash.threats.ball import Ball, parse_norm


def apgd(
    model: Model,
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    steps: int = 100,
    loss: str = "ce",
    restarts: int = 1,
    classes: int = 9,
    norm: str | float = "linf",
    target: Classes | None = None,
    early_stop: bool = True,
    **options: Unpack[Options],
) -> Result:
    """PGD that sets its own step size, on the cross-entropy ("ce") or the targeted "dlr" loss.

    Without a `target`, "dlr" aims at each of the likeliest `classes` wrong classes in turn.
    """
    check_choice("loss", loss.lower(), ("ce", "dlr"))
    check_at_least(1, restarts=restarts, classes=classes)
    with job_for(model, images, labels, target, **options) as job:
        ball = Ball(eps, parse_norm(norm), job.eight_bit)
        goal: Goal = Fool() if loss.lower() == "ce" else LogitRatio(past_all=target is not None)
        runs, spent = [job.batch], 0
        if loss.lower() == "dlr" and target is None:
            runs = [replace(job.batch, targets=aim) for aim in wrong_classes(job).T[:classes]]
            goal, spent = Lure(goal, any_will_do=True), 1
        size = 2 * ball.radius(images)
        return search_ball(
            job, ball, runs * restarts, goal, Auto, steps, size, True, early_stop, spent
        )
