"""The audit of patches."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.recipe import PatchRecipe
from patchwash.attacks.trained_patch import train_universal, universal_pose
from patchwash.attacks.victim import Victim
from patchwash.audit import suite
from patchwash.audit.campaign import Campaign
from patchwash.audit.suite import Attack, Attempt
from patchwash.audit.trials import Trials
from patchwash.certify import PatchCleanser
from patchwash.data.digest import digest
from patchwash.data.patch_file import StoredPatch
from patchwash.guard.evasion import GuardVictim

MOST_TRAINING_IMAGES = 500
_LEAST_SPARE_IMAGES = 16
_UNIVERSAL_BATCH = 8


@dataclass(frozen=True)
class PatchCampaign(Campaign):
    side: int
    copies: int
    target: int | None
    ready_made: list[StoredPatch]
    already_attacked: bool

    @property
    def training(self) -> range:
        """Universal patches train on spare images or, without enough, on a third of the scored."""
        if not self.differentiable or self.already_attacked:
            return range(0)
        if len(self.images) - self.count >= _LEAST_SPARE_IMAGES:
            return range(self.count, len(self.images))
        return range(self.count - min(self.count // 3, MOST_TRAINING_IMAGES), len(self.images))

    def settings(self) -> dict[str, Any]:
        return {
            "threat": "patch",
            "changes": "patches",
            "patch_size": self.side,
            "patch_count": self.copies,
            "patches": [patch.name for patch in self.ready_made],
            "target": self.target,
            "training_images": [self.images.names[i] for i in self.training],
        }

    def control(self) -> Attack:
        return suite.random_control(self.side, self.copies, self.seed)

    def run(self, everything: list[Trials]) -> None:
        if self.already_attacked:
            self._score_as_given(everything)
        else:
            self._attack(everything)

    def _attack(self, everything: list[Trials]) -> None:
        pasted = [self.control()]
        if self.preset.thorough:
            for number, patch in enumerate(self.ready_made, 1):
                name = f"ready-made {number}: {patch.name}"
                pasted.append(suite.pasting(name, "transfer", [patch], self.copies))
        elif self.ready_made:
            pasted.append(suite.pasting("ready-made", "transfer", self.ready_made, self.copies))
        for attack in pasted:  # a patch that does not fit is refused before the long work
            attack.run(self.first(1), [0], 0)
        self.note_randomness(everything)
        bare = everything[0]
        pasted += self._universal(bare, aware=False)
        aware = {trials.key: self._universal(trials, aware=True) for trials in everything[1:]}

        for trials, chunk, first in self.chunks(everything):
            trials.run(suite.CLEAN, chunk, first, range(self.count))
            for attack in (*pasted, *aware.get(trials.key, ())):
                wanted = range(self.training.start if attack.universal else self.count)
                trials.run(attack, chunk, first, wanted, ceiling=trials is bare)
            self._attack_each_image(trials, chunk, first)

    def _score_as_given(self, everything: list[Trials]) -> None:
        def as_given(batch: Batch, positions: list[int], seed: int) -> Attempt:
            aim = None if self.target is None else torch.full_like(batch.labels, self.target)
            return Attempt(batch.images, targets=aim)

        attack = Attack("as photographed", "transfer", as_given)
        for trials, chunk, first in self.chunks(everything):
            trials.run(attack, chunk, first, range(self.count))

    def _attack_each_image(self, trials: Trials, chunk: Batch, first: int) -> None:
        defense, side, preset = trials.defense, self.side, self.preset
        correct = set(range(first, first + len(chunk))) - trials.broken("clean")
        search = suite.search(defense, side, preset)
        if not self.differentiable:
            trials.run(search, chunk, first, correct)
        else:
            for attack in suite.per_image(defense, side, preset):
                standing = correct if preset.thorough else correct - trials.broken("white-box")
                trials.run(attack, chunk, first, standing)
            survivors = correct - trials.broken("white-box")
            for attack in (search, suite.longer(defense, trials.leading, side, preset)):
                self.probe(trials, attack, chunk, first, survivors)
            pixels = chunk.images[0, 0].numel()
            for attack in suite.budgets(defense, trials.leading, side, preset, pixels):
                self.probe(trials, attack, chunk, first, correct)
            if first == 0:
                self.probe_gradient(trials)
        if isinstance(module := defense.module, PatchCleanser):
            trials.certified_reach = module.patch_size
            trials.certified += trials.remember(
                "certified",
                chunk,
                lambda: module.certify(chunk.images, chunk.labels).certified.tolist(),
            )

    def _universal(self, trials: Trials, aware: bool) -> list[Attack]:
        """A targeted patch for the bare model, or an untargeted one that knows the defence."""
        victim = trials.defense.victim
        if not self.training or isinstance(trials.defense.module, PatchCleanser):
            return []
        hides = hasattr(trials.defense.cleaner, "score")
        plain = PatchRecipe(self.side, stealth=suite.STEALTH * hides)
        disguised = replace(plain, disguise=hides)
        plans = {"universal, knows the defence" if aware else "universal": (victim, plain)}
        if isinstance(victim, GuardVictim):
            plans = {"universal, slips past the guard": (victim.using("slip"), disguised)}
            if self.preset.thorough:
                plans["universal, lures the guard's window"] = victim.using("lure"), disguised
        elif hides:
            plans["universal, disguised as a photo"] = victim, disguised
        trained = (self._trained(trials, name, *plan, aware) for name, plan in plans.items())
        return [attack for each in trained for attack in each]

    def _trained(
        self, trials: Trials, name: str, victim: Victim, recipe: PatchRecipe, aware: bool
    ) -> list[Attack]:
        defense, training, steps = trials.defense, self.training, self.preset.universal_steps
        target = None if aware else self.target

        def train() -> dict[str, Tensor]:
            with victim.session(self.seed, self.device) as generator:
                _, found = train_universal(
                    victim,
                    recipe,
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
