"""Which attack meets which image: every defence against every attack, a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.victim import Victim
from patchwash.audit.checks import gradient_helps
from patchwash.audit.presets import Preset
from patchwash.audit.suite import Attack
from patchwash.audit.trials import Trials
from patchwash.data.labelled import LabelledImages

_RANDOMISED = (
    "Its answers are random. Each attack is scored on a fresh draw, so the worst case includes "
    "bad luck. The gradient attacks averaged over its draws."
)


@dataclass(frozen=True)
class Campaign(ABC):
    images: LabelledImages
    count: int  #: the first this many are scored
    device: torch.device
    preset: Preset
    seed: int
    differentiable: bool
    report_progress: Callable[[float, float, str], None]

    @property
    def chunk_size(self) -> int:
        return 25

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What the report says of this threat."""

    @abstractmethod
    def control(self) -> Attack:
        """A random change that uses the whole budget."""

    @abstractmethod
    def run(self, everything: list[Trials]) -> None:
        """Attack the bare model, which comes first, and every defence."""

    def first(self, count: int) -> Batch:
        return read_batch(self.images, range(min(count, self.count)), self.device)

    def behaviour(self, victim: Victim, seed: int = 0) -> Tensor:
        """Answers on a changed image, which tell of changed code where weights do not."""
        changed = self.control().run(self.first(1), [0], 0).images
        with victim.session(seed, self.device):
            return victim.logits(changed)

    def note_randomness(self, everything: list[Trials]) -> None:
        for trials in everything:
            once, again = (self.behaviour(trials.defense.victim, seed) for seed in (0, 1))
            if not torch.allclose(once, again, atol=1e-4):
                trials.notes.append(_RANDOMISED)

    def chunks(self, everything: list[Trials]) -> Iterator[tuple[Trials, Batch, int]]:
        for first in range(0, self.count, self.chunk_size):
            positions = range(self.count)[first : first + self.chunk_size]
            chunk = read_batch(self.images, positions, self.device)
            for order, trials in enumerate(everything):
                done = first + len(chunk) * order // len(everything)
                self.report_progress(done, self.count, f"Attacking {trials.defense.name}")
                yield trials, chunk, first
        self.report_progress(self.count, self.count, "Attacked")

    def probe(
        self, trials: Trials, attack: Attack, chunk: Batch, first: int, among: set[int]
    ) -> None:
        """Attack only as many images as a sanity check needs."""
        trials.run(attack, chunk, first, sorted(among)[: self.preset.probes - trials.tried(attack)])

    def probe_gradient(self, trials: Trials) -> None:
        some, victim = self.first(self.preset.probes), trials.defense.victim
        trials.gradient_helps = trials.remember(
            "gradient", some, lambda: gradient_helps(victim, some, self.seed)
        )
