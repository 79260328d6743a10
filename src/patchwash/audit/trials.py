"""Run attacks on one chunk of images after another, and collect the records."""

from collections.abc import Callable, Container
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch

from patchwash.attacks.batch import Batch
from patchwash.attacks.victim import Victim
from patchwash.audit.defenses import Defense
from patchwash.audit.records import Record, illustrate, measure
from patchwash.audit.suite import Attack, Attempt, Family
from patchwash.clean.cleaner import Cleaner
from patchwash.data.digest import digest, seed_from
from patchwash.data.journal import Journal

_ILLUSTRATED = 2


@dataclass
class Trial:
    """One attack against one defence."""

    attack: Attack
    records: list[Record] = field(default_factory=list)
    ceiling: list[Record] = field(default_factory=list)  #: with the true mask filled in


@dataclass
class Trials:
    """Everything that was tried against one defence."""

    defense: Defense
    key: str  #: a fingerprint of the model, this defence and the settings
    journal: Journal
    seed: int
    by_name: dict[str, Trial] = field(default_factory=dict)
    certified: list[bool] = field(default_factory=list)
    certified_reach: int = 0  #: the certificate covers attacks whose `reach` is no more
    notes: list[str] = field(default_factory=list)  #: for the verdict
    gradient_helps: list[bool] = field(default_factory=list)

    def of(self, *families: Family) -> list[Trial]:
        return [trial for trial in self.by_name.values() if trial.attack.family in families]

    def broken(self, *families: Family) -> set[int]:
        return {r.image for trial in self.of(*families) for r in trial.records if not r.correct}

    @cached_property
    def leading(self) -> str:
        """The white-box attack that had broken most images when this was first asked."""
        best = max(
            self.of("white-box"), key=lambda trial: sum(not r.correct for r in trial.records)
        )
        return best.attack.name

    def tried(self, attack: Attack) -> int:
        return len(self.by_name[attack.name].records) if attack.name in self.by_name else 0

    def run(
        self,
        attack: Attack,
        chunk: Batch,
        first: int,
        wanted: Container[int],
        ceiling: bool = False,
    ) -> None:
        """Attack those images of the chunk whose positions, counted from `first`, are wanted."""
        trial = self.by_name.setdefault(attack.name, Trial(attack))
        positions = [first + row for row in range(len(chunk)) if first + row in wanted]
        if not positions:
            return
        batch, victim = chunk[torch.tensor(positions) - first], self.defense.victim
        # The seed ignores the defence, so that all defences meet the same pasted patches.
        seed = seed_from(self.seed, attack.name, first)
        shown = not trial.records and attack.family in (
            "transfer",
            "aware",
            "white-box",
            "black-box",
        )

        def compute() -> list[list[dict[str, object]]]:
            attempt = attack.run(batch, positions, seed)
            with victim.session(seed, batch.images.device):
                records = _score(victim, batch, positions, attempt)
                for row, record in enumerate(records[: _ILLUSTRATED * shown]):
                    record.pictures = illustrate(victim, batch.images[row], attempt.images[row])
                best = _true_mask_ceiling(victim, batch, positions, attempt) if ceiling else []
            return [[asdict(record) for record in each] for each in (records, best)]

        key = digest(self.key, attack.name, positions, batch.images, batch.labels)
        records, best = self.journal.value(key, compute)
        for record in () if shown else records:  # a worker takes each chunk for the first
            record["pictures"] = {}
        trial.records += [Record(**record) for record in records]
        trial.ceiling += [Record(**record) for record in best]

    def remember(self, what: object, chunk: Batch, compute: Callable[[], Any]) -> Any:
        return self.journal.value(digest(self.key, what, chunk.images, chunk.labels), compute)


def _score(victim: Victim, batch: Batch, positions: list[int], attempt: Attempt) -> list[Record]:
    aimed = replace(batch, targets=attempt.targets)
    records = measure(victim, aimed, positions, attempt.images, attempt.mask)
    if attempt.inconclusive is not None:
        for record, inconclusive in zip(records, attempt.inconclusive.tolist(), strict=True):
            record.inconclusive = inconclusive
    return records


@cache
def _best_filler(device: torch.device) -> Cleaner:
    return Cleaner("tvr", filler="generator").to(device)


def _true_mask_ceiling(
    victim: Victim, batch: Batch, positions: list[int], attempt: Attempt
) -> list[Record]:
    assert attempt.mask is not None
    filled = _best_filler(batch.images.device).fill(attempt.images, attempt.mask > 0)
    return measure(victim, batch, positions, filled, None)
