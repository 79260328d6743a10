"""Which attack meets which image: every defence against every attack, a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.victim import Victim
from patchwash.audit.checks import gradient_helps
from patchwash.audit.parts import OnPrepared, Part, Stage, Work
from patchwash.audit.presets import Preset
from patchwash.audit.request import Progress
from patchwash.audit.suite import Attack
from patchwash.audit.trials import Trials
from patchwash.data.digest import digest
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
    report_progress: Progress
    on_prepared: OnPrepared | None = field(default=None, kw_only=True)
    part: Part | None = field(default=None, kw_only=True)  #: in a worker, all that `run` does

    trains: ClassVar[bool] = True
    lanes: ClassVar[int] = 7  #: as many as a defence has sanity checks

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

    def offer_parts(self, everything: list[Trials]) -> None:
        if not self.on_prepared:
            return
        defenses, firsts = range(len(everything)), range(0, self.count, self.chunk_size)

        def stages() -> Iterator[Stage]:
            if self.trains:  # every run starts with the bare model's patch
                yield "A patch for the bare model", [Part(0)]
                yield "A patch for each defence", [Part(n) for n in defenses[1:]]
            yield "Attacking", [Part(n, chunk=first) for first in firsts for n in defenses]
            yield "Checking", [Part(n, lane=lane) for n in defenses for lane in range(self.lanes)]

        def compute(part: Part, keys: tuple[str, ...]) -> None:
            fresh = [
                Trials(everything[n].defense, keys[n], everything[n].journal, self.seed)
                for n in sorted({0, part.defense})
            ]
            replace(self, on_prepared=None, part=part).run(fresh)

        modules = [m for t in everything for m in (*t.defense.victim.given, t.defense.module)]
        identity = digest(self.settings(), self.preset, self.images.labels, *modules)
        keys = tuple(trials.key for trials in everything)
        self.on_prepared(Work(identity, keys, everything[0].journal, stages, compute))

    def chunk(self, first: int) -> Batch:
        positions = range(self.count)[first : first + self.chunk_size]
        return read_batch(self.images, positions, self.device)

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
            # The first search picks the quick copy and uses up draws. If that were an attack's,
            # its result would depend on where this process had begun.
            if self.differentiable:
                with trials.defense.victim.session(0, self.device):
                    trials.defense.victim.search_logits(self.first(1).images, "gradient")

    def own(self, everything: list[Trials]) -> list[Trials]:
        """A part has one defence, and the bare model only for its patch."""
        return everything[-1:] if self.part else everything

    def chunks(self, everything: list[Trials]) -> Iterator[tuple[Trials, Batch, int]]:
        firsts = [*range(0, self.count, self.chunk_size)]
        if part := self.part:
            firsts = [each for each in firsts if each == part.chunk or part.lane is not None]
        for first in firsts:
            chunk = self.chunk(first)
            for order, trials in enumerate(self.own(everything)):
                done = first + len(chunk) * order // len(everything)
                self.report_progress(done, self.count, f"Attacking {trials.defense.name}")
                yield trials, chunk, first
        self.report_progress(self.count, self.count, "Attacked")

    def probe(
        self, trials: Trials, attack: Attack, chunk: Batch, first: int, among: set[int]
    ) -> None:
        """Attack only as many images as a sanity check needs."""
        if self._checks(attack.name):
            wanted = sorted(among)[: self.preset.probes - trials.tried(attack)]
            trials.run(attack, chunk, first, wanted)

    def _checks(self, name: str) -> bool:
        return not self.part or self.part.has_check(name, self.lanes)

    def probe_gradient(self, trials: Trials) -> None:
        if not self._checks("gradient"):
            return
        some, victim = self.first(self.preset.probes), trials.defense.victim
        trials.gradient_helps = trials.remember(
            "gradient", some, lambda: gradient_helps(victim, some, self.seed)
        )
