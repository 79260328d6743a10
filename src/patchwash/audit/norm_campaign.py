"""The audit of changes within a norm: a fixed ensemble, as in Croce and Hein's AutoAttack."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from patchwash.attacks.batch import Batch, chunk_size
from patchwash.audit import suite
from patchwash.audit.campaign import Campaign
from patchwash.audit.norm_suite import NormSuite
from patchwash.audit.suite import Attack
from patchwash.audit.trials import Trials
from patchwash.certify.running import direct_convolutions
from patchwash.threats.ball import Norm

_NORM_NAMES = {"linf": "L-infinity", "l2": "L2"}


@dataclass(frozen=True)
class NormCampaign(Campaign):
    norm: Norm
    eps: float
    transferred: tuple[Attack, ...] = ()  #: made on other models
    #: Convolve as certificates assume, or a GPU's coarser sums might seem to break one.
    direct: bool = False
    _examples: dict[str, Tensor] = field(default_factory=dict, init=False)

    trains: ClassVar[bool] = False
    lanes: ClassVar[int] = 3

    @property
    def suite(self) -> NormSuite:
        return NormSuite(self.norm, self.eps, self.preset)

    @property
    def chunk_size(self) -> int:
        return chunk_size(self.images[0][0], super().chunk_size)

    @cached_property
    def studied(self) -> Batch:
        """The images of the costlier studies."""
        return self.first(self.preset.studied)

    def examples(self, attack: Attack) -> Tensor:
        """The studied images under an attack on the bare model, made once for all studies."""
        if attack.name not in self._examples:
            attempt = attack.run(self.studied, list(range(len(self.studied))), self.seed)
            self._examples[attack.name] = attempt.images
        return self._examples[attack.name]

    def settings(self) -> dict[str, Any]:
        levels = self.eps * 255
        whole = self.norm == "linf" and abs(levels - round(levels)) < 1e-6
        size = f"{levels:.0f}/255" if whole else f"{self.eps:g}"
        unit = "pixels" if self.norm == "l0" else f"in {_NORM_NAMES[self.norm]}"
        return {"threat": self.norm, "eps": self.eps, "changes": f"changes of up to {size} {unit}"}

    def control(self) -> Attack:
        return self.suite.control()

    def run(self, everything: list[Trials]) -> None:
        self.offer_parts(everything)  # not sooner, since the studies change the keys
        with direct_convolutions() if self.direct else nullcontext():
            self._attack(everything)

    def _attack(self, everything: list[Trials]) -> None:
        self.note_randomness(everything)
        for attack in self.transferred:  # likewise, its source picks a quick copy
            attack.run(self.first(1), [0], 0)
        for trials, chunk, first in self.chunks(everything):
            victim, here = trials.defense.victim, set(range(first, first + len(chunk)))
            for attack in (suite.CLEAN, self.control(), *self.transferred):
                trials.run(attack, chunk, first, here)
            for attack in self.suite.white_box(victim) if self.differentiable else ():
                trials.run(attack, chunk, first, here - trials.broken("clean", "white-box"))
            survivors = here - trials.broken("clean", "white-box")
            trials.run(self.suite.black_box(victim), chunk, first, survivors)
            if self.differentiable:
                self.probe(trials, self.suite.longer(victim), chunk, first, survivors)
                for attack in self.suite.budgets(victim):
                    trials.run(attack, chunk, first, range(self.preset.studied))
                unlimited = suite.unlimited(victim, self.preset)
                self.probe(trials, unlimited, chunk, first, here - trials.broken("clean"))
        for trials in self.own(everything) if self.differentiable else ():
            self.probe_gradient(trials)
