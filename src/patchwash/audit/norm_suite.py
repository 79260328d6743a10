"""The attacks that an audit runs within a norm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from patchwash import attacks
from patchwash.attacks.batch import Batch
from patchwash.attacks.fixed_budget import wrong_classes
from patchwash.attacks.job import job_for
from patchwash.attacks.victim import Victim
from patchwash.audit.presets import Preset
from patchwash.audit.suite import LONGER, Attack, Attempt, Family, calling
from patchwash.data.digest import digest
from patchwash.threats.ball import Ball, Norm, per_image, size_of

_CURVE = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)  # of the budget


@dataclass(frozen=True)
class NormSuite:
    norm: Norm
    eps: float
    preset: Preset

    def control(self) -> Attack:
        def run(batch: Batch, positions: list[int], seed: int) -> Attempt:
            generator, images = torch.Generator().manual_seed(seed), batch.images
            if self.norm == "l0":
                order = torch.rand(images[:, :1].shape, generator=generator).flatten(1).argsort(1)
                chosen = (order < self.eps).view_as(images[:, :1]).to(images.device)
                colours = torch.randint(2, images.shape, generator=generator).to(images)
                return Attempt(colours.where(chosen, images))
            ball = Ball(self.eps, self.norm)
            noise = ball.steepest(torch.randn(images.shape, generator=generator)).to(images)
            noisy = ball.project(images + ball.radius(images) * noise, images)
            return Attempt(ball.finish(noisy, images))

        return Attack("random noise", "control", run, 0)

    def white_box(self, victim: Victim) -> list[Attack]:
        steps = self.preset.steps
        found = [self._leading(victim, "white-box", steps)]
        if self.norm == "l0":
            found.append(self._attack("JSMA", "white-box", attacks.jsma, victim))
            found.append(Attack("targeted FMN", "white-box", partial(self._aim_pixels, victim), 0))
        else:
            aims = {"loss": "dlr", "classes": self.preset.targets, "steps": steps}
            found.append(self._attack("targeted APGD", "white-box", attacks.apgd, victim, **aims))
        if victim.defense is not None:  # the others pass it by BPDA
            own = self._leading(victim, "white-box", steps, through="gradient")
            found.append(replace(own, name=f"{own.name}, own gradient"))
        return found

    def black_box(self, victim: Victim) -> Attack:
        queries = self.preset.norm_queries
        if self.norm == "l0":
            search = {"pixels": int(self.eps), "queries": queries}
            return self._attack("pixel evolution", "black-box", attacks.one_pixel, victim, **search)
        return self._attack("Square", "black-box", attacks.square, victim, queries=queries)

    def transferred(self, name: str, source: nn.Module) -> Attack:
        """It needs no gradient of the audited pipeline, so it gets past masked ones."""
        whole = {"steps": self.preset.steps, "early_stop": False}
        attack = self._attack(f"PGD on {name}", "transfer", attacks.pgd, Victim(source), **whole)
        last: dict[str, Attempt] = {}

        def run(batch: Batch, positions: list[int], seed: int) -> Attempt:
            """One defence after another asks for the same examples."""
            if (key := digest(batch.images, batch.labels, seed)) not in last:
                last.clear()
                last[key] = attack.run(batch, positions, seed)
            return last[key]

        return replace(attack, run=run)

    def longer(self, victim: Victim) -> Attack:
        attack = self._leading(victim, "longer", LONGER * self.preset.steps)
        return replace(attack, name=f"{attack.name}, {LONGER}x the steps")

    def budgets(self, victim: Victim) -> list[Attack]:
        """The leading attack afresh at each budget, so that the curve can betray a failed one."""
        sizes = {share * self.eps for share in _CURVE}
        if self.norm == "l0":
            sizes = {max(1, round(size)) for size in sizes}
        return [
            replace(
                replace(self, eps=size)._leading(victim, "budget", self.preset.steps),
                name=f"budget {size:g}",
                budget=size,
                reach=0 if size <= self.eps else None,
            )
            for size in sorted(sizes)
        ]

    def for_print(self, victim: Victim) -> list[Attack]:
        """Attacks that go well past the boundary: one that stops there survives no print."""
        if self.norm == "l0":
            return [self._leading(victim, "white-box", self.preset.steps)]
        whole = {"steps": self.preset.steps // 3, "early_stop": False}
        return [
            self._attack("FGSM", "white-box", attacks.fgsm, victim),
            self._attack("PGD", "white-box", attacks.pgd, victim, **whole),
        ]

    def _aim_pixels(self, victim: Victim, batch: Batch, positions: list[int], seed: int) -> Attempt:
        """The class that needs the fewest pixels is often not the one that an attack heads for."""
        with job_for(victim, batch.images, batch.labels, None, seed=seed) as job:
            aims = wrong_classes(job).T[: self.preset.targets]
        images, rows, blind = batch.images.clone(), batch.rows(), torch.ones_like(aims[0]).bool()
        for aim in aims:
            attack = self._leading(victim, "white-box", self.preset.steps, target=aim[rows])
            attempt = attack.run(batch[rows], positions, seed)
            assert attempt.inconclusive is not None
            images[rows], blind[rows] = attempt.images, blind[rows] & attempt.inconclusive
            rows = rows[size_of(attempt.images - batch.images[rows], "l0") == 0]
            if not len(rows):
                break
        return Attempt(images, inconclusive=blind)

    def _leading(self, victim: Victim, family: Family, steps: int, **options: Any) -> Attack:
        if self.norm == "l0":
            options |= {"norm": "l0", "steps": steps}
            return self._attack("FMN", family, attacks.fmn, victim, **options)
        return self._attack("APGD", family, attacks.apgd, victim, steps=steps, **options)

    def _attack(
        self, name: str, family: Family, attack: Callable[..., Any], victim: Victim, **options: Any
    ) -> Attack:
        if self.norm != "l0":
            run = calling(attack, victim, eps=self.eps, norm=self.norm, **options)
            return Attack(name, family, run, 0)

        def within_budget(batch: Batch, positions: list[int], seed: int) -> Attempt:
            attempt = calling(attack, victim, **options)(batch, positions, seed)
            fits = per_image(size_of(attempt.images - batch.images, "l0") <= self.eps)
            return replace(attempt, images=attempt.images.where(fits, batch.images))

        return Attack(name, family, within_budget, 0)
