"""Train a pattern that objects wear, flat or in 3D."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Descent, Found
from patchwash.attacks.goals import Goal
from patchwash.attacks.job import check_finite
from patchwash.attacks.overdrive import Backbones, Overdrive
from patchwash.attacks.recipe import against_defense
from patchwash.attacks.victim import Through, Victim
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.threats.look import Look
from patchwash.threats.pattern import Pattern, Size
from patchwash.threats.worn import Worn

_GENERATOR_SHARE = 0.6  # of TC-EGA's steps; the rest choose its latent


@dataclass(frozen=True)
class Search:
    """`patchwash attack thys --help` explains each setting."""

    steps: int = 300
    warm_up: int = 300
    batch_size: int = 8
    step_size: float | None = None
    defense: nn.Module | None = None
    stealth: float = 0.0
    through: Through | None = None
    bfloat16: bool = True
    on_step: Callable[[int], None] | None = None

    def __post_init__(self) -> None:
        check_at_least(1, batch_size=self.batch_size)
        check_at_least(0, steps=self.steps, warm_up=self.warm_up)
        check_at_least(0, step_size=self.step_size, stealth=self.stealth)
        if self.step_size == 0:
            raise PatchwashError("step_size must be above 0: leave it out for the form's own")


@dataclass(frozen=True)
class Trained:
    pattern: Pattern
    parameters: Tensor
    blind: bool  #: most steps had no usable gradient


def shared_out(options: dict[str, Any], *owners: Any) -> list[dict[str, Any]]:
    """Each dataclass's own of these keywords. One that none of them has is refused."""
    names = [[f.name for f in fields(owner) if f.name != "pattern"] for owner in owners]
    for name in options:
        check_choice("option", name, [each for some in names for each in some])
    check_finite(options)
    return [{name: options[name] for name in some if name in options} for some in names]


def train_pattern(
    victim: Victim,
    look: Look,
    size: Size,
    wear: Callable[[Pattern], Worn],
    goal: Goal,
    search: Search,
    sample: Callable[[], Batch],
    generator: torch.Generator,
    *learned: Tensor,
) -> Trained:
    """Inside a session: the pattern with pieces of `size` that, worn so, best meets the goal."""
    images = sample().images[:1]
    backbones = Backbones.reached(victim, images) if search.warm_up and search.steps else None

    def stage(pattern: Pattern, first: int, last: int) -> Trained:
        threat, rate, report = wear(pattern), search.step_size or pattern.step_size, search.on_step

        def descend(
            on: Victim, aim: Goal, start: Tensor, steps: int, on_step: Callable[[int], None] | None
        ) -> Found:
            aim, through = against_defense(aim, on, search.stealth, search.through)
            descent = Descent(on, threat, aim, steps, rate, through, on_step)
            return descent.in_expectation(start, sample, generator, *learned)

        start = threat.init(images, generator)
        if backbones:
            steps = round(search.warm_up * (last - first) / search.steps)
            start = descend(backbones, Overdrive(), start, steps, None).parameters
        on_step = (lambda step: report(first + step)) if report else None
        found = descend(victim, goal, start, last - first, on_step)
        return Trained(pattern, found.parameters[0], bool(found.blind))

    if look.form != "tc-ega":
        return stage(look.pattern(size), 0, search.steps)
    switch = round(_GENERATOR_SHARE * search.steps)
    first = stage(look.pattern(size), 0, switch)
    second = stage(look.pattern(size, first.parameters), switch, search.steps)
    return replace(second, blind=first.blind or second.blind)
