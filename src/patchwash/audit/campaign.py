"""Which attack meets which image: every defence against every attack, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.trained_patch import train_universal, universal_pose
from patchwash.attacks.victim import Victim
from patchwash.audit import suite
from patchwash.audit.checks import gradient_helps
from patchwash.audit.presets import Preset
from patchwash.audit.suite import Attack, Attempt
from patchwash.audit.trials import Trials
from patchwash.certify import PatchCleanser
from patchwash.data.digest import digest
from patchwash.data.labelled import LabelledImages
from patchwash.data.patch_file import StoredPatch

MOST_TRAINING_IMAGES = 500
_LEAST_SPARE_IMAGES = 16
_CHUNK = 25
_UNIVERSAL_BATCH = 8
_RANDOMISED = (
    "Its answers are random. Each attack is scored on a fresh draw, so the worst case includes "
    "bad luck. The gradient attacks averaged over its draws."
)


@dataclass(frozen=True)
class Campaign:
    images: LabelledImages
    count: int  #: the first this many are scored
    device: torch.device
    preset: Preset
    side: int
    copies: int
    target: int | None
    seed: int
    differentiable: bool
    report_progress: Callable[[float, float, str], None]

    @property
    def training(self) -> range:
        """Universal patches train on spare images or, without enough, on a third of the scored."""
        if not self.differentiable:
            return range(0)
        if len(self.images) - self.count >= _LEAST_SPARE_IMAGES:
            return range(self.count, len(self.images))
        return range(self.count - min(self.count // 3, MOST_TRAINING_IMAGES), len(self.images))

    def behaviour(self, victim: Victim, seed: int = 0) -> Tensor:
        """Answers on a patched image, which tell of changed code where weights do not."""
        batch = read_batch(self.images, [0], self.device)
        patched = suite.random_control(self.side, 1, 0).run(batch, [0], 0).images
        with victim.session(seed, self.device):
            return victim.logits(patched)

    def score_as_given(self, everything: list[Trials]) -> None:
        def as_given(batch: Batch, positions: list[int], seed: int) -> Attempt:
            aim = None if self.target is None else torch.full_like(batch.labels, self.target)
            return Attempt(batch.images, targets=aim)

        attack = Attack("as photographed", "transfer", as_given)
        for trials, chunk, first in self._chunks(everything):
            trials.run(attack, chunk, first, range(self.count))

    def attack(self, everything: list[Trials], ready_made: list[StoredPatch]) -> None:
        pasted = [suite.random_control(self.side, self.copies, self.seed)]
        if self.preset.thorough:
            for number, patch in enumerate(ready_made, 1):
                name = f"ready-made {number}: {patch.name}"
                pasted.append(suite.pasting(name, "transfer", [patch], self.copies))
        elif ready_made:
            pasted.append(suite.pasting("ready-made", "transfer", ready_made, self.copies))
        for attack in pasted:  # a patch that does not fit is refused before the long work
            attack.run(read_batch(self.images, [0], self.device), [0], 0)
        for trials in everything:
            once, again = (self.behaviour(trials.defense.victim, seed) for seed in (0, 1))
            if not torch.allclose(once, again, atol=1e-4):
                trials.notes.append(_RANDOMISED)
        bare = everything[0]
        pasted += self._universal(bare, aware=False)
        aware = {trials.key: self._universal(trials, aware=True) for trials in everything[1:]}

        for trials, chunk, first in self._chunks(everything):
            for attack in (suite.CLEAN, *pasted, *aware.get(trials.key, ())):
                wanted = range(self.training.start if attack.universal else self.count)
                ceiling = trials is bare and attack is not suite.CLEAN
                trials.run(attack, chunk, first, wanted, ceiling)
            self._attack_each_image(trials, chunk, first)

    def _chunks(self, everything: list[Trials]) -> Iterator[tuple[Trials, Batch, int]]:
        for first in range(0, self.count, _CHUNK):
            chunk = read_batch(self.images, range(self.count)[first : first + _CHUNK], self.device)
            for order, trials in enumerate(everything):
                done = first + len(chunk) * order // len(everything)
                self.report_progress(done, self.count, f"Attacking {trials.defense.name}")
                yield trials, chunk, first
        self.report_progress(self.count, self.count, "Attacked")

    def _attack_each_image(self, trials: Trials, chunk: Batch, first: int) -> None:
        defense, side, preset = trials.defense, self.side, self.preset
        here = set(range(first, first + len(chunk)))
        correct = here - trials.broken("clean")

        def probe(attack: Attack, among: set[int]) -> None:
            trials.run(attack, chunk, first, sorted(among)[: preset.probes - trials.tried(attack)])

        search = suite.search(defense, side, preset)
        if not self.differentiable:
            trials.run(search, chunk, first, correct)
        else:
            for attack in suite.per_image(defense, side, preset):
                standing = correct if preset.thorough else correct - trials.broken("white-box")
                trials.run(attack, chunk, first, standing)
            survivors = correct - trials.broken("white-box")
            probe(search, survivors)
            probe(suite.longer(defense, trials.leading, side, preset), survivors)
            for attack in suite.budgets(
                defense, trials.leading, side, preset, chunk.images[0, 0].numel()
            ):
                probe(attack, correct)
            if first == 0:
                some = chunk[chunk.rows()[: preset.probes]]
                trials.gradient_helps = trials.remember(
                    "gradient", some, lambda: gradient_helps(defense.victim, some, self.seed)
                )
        if isinstance(module := defense.module, PatchCleanser):
            trials.certified += trials.remember(
                "certified",
                chunk,
                lambda: module.certify(chunk.images, chunk.labels).certified.tolist(),
            )

    def _universal(self, trials: Trials, aware: bool) -> list[Attack]:
        """A targeted patch for the bare model, or an untargeted one that knows the defence."""
        defense, training, steps = trials.defense, self.training, self.preset.universal_steps
        if not training or isinstance(defense.module, PatchCleanser):
            return []
        name = "universal, knows the defence" if aware else "universal"
        target = None if aware else self.target
        stealth = suite.STEALTH if hasattr(defense.cleaner, "score") else 0

        def train() -> dict[str, Tensor]:
            with defense.victim.session(self.seed, self.device) as generator:
                _, found = train_universal(
                    defense.victim,
                    PatchRecipe(self.side, stealth=stealth),
                    lambda rows: read_batch(
                        self.images, rows + training.start, self.device, target
                    ),
                    len(training),
                    steps,
                    _UNIVERSAL_BATCH,
                    generator,
                    lambda step: self.report_progress(step, steps, f"A patch for {defense.name}"),
                )
            return {"patch": found.parameters[0, 0], "blind": found.blind}

        trained = trials.journal.tensors(
            digest(trials.key, name, read_batch(self.images, training[:8], self.device).images),
            train,
        )
        if trained["blind"]:  # grey noise would pass for a universal patch that failed
            trials.notes.append("No universal patch could be trained, for want of a gradient.")
            return []
        patch = StoredPatch(
            name, trained["patch"], torch.ones(self.side, self.side), {"target": target}
        )
        family: suite.Family = "aware" if aware else "transfer"
        return [suite.pasting(name, family, [patch], 1, universal_pose(1), universal=True)]
