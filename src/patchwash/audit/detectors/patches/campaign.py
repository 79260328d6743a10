"""Every patch on every scored photo, through every pipeline."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from patchwash.attacks.crops import SMALLEST
from patchwash.attacks.detector_patches import THRESHOLD, Plan
from patchwash.audit.detectors.campaign import Campaign
from patchwash.audit.detectors.gallery import example
from patchwash.audit.detectors.patches import verdict
from patchwash.audit.detectors.patches.figures import Row, Seen, unlabelled
from patchwash.audit.detectors.patches.summary import Rows, summarise
from patchwash.audit.detectors.patches.wardrobe import CLEAN, METHOD, TRAINED, Patch, worn
from patchwash.audit.detectors.patches.windows import Windows
from patchwash.audit.detectors.photos import Photo, Photos
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.detectors.summary import leading
from patchwash.audit.report import Json
from patchwash.data.digest import digest, seed_from
from patchwash.errors import PatchwashError
from patchwash.models.detectors.detection_metrics import as_truth, found_again
from patchwash.threats.printed import Printed

_GROUP = 4


@dataclass(frozen=True)
class PatchCampaign(Campaign[Printed | None]):
    photos: Photos  #: the scored ones come first
    scale: float
    size_from_preset: bool

    kind: ClassVar[str] = "detector"
    trained_name: ClassVar[str] = TRAINED

    @property
    def training_key(self) -> str:
        return digest(self._windows.key, self.scale)

    def survey(self) -> Json:
        objects = found = others = 0
        for index in range(count := len(self.names)):
            self.request.progress(index, count, "Clean photos")
            photo = self._read(index)
            clean = self.bare.detect(photo.image)
            objects += len(photo.wearers)
            found += int(found_again(clean, photo.wearers, 0.5, THRESHOLD).sum())
            others += len(unlabelled(clean, photo.truth))
        what = f"{self.bare.victim.class_name!r} in the {count} scored photos"
        if not objects and self.photos.labels is not None:
            raise PatchwashError(f"the labels have no {what}: check the class, or raise the limit")
        if not found:
            which = "none of the labelled" if objects else "no"
            raise PatchwashError(f"the detector finds {which} {what}, so there is nothing to hide")
        return {
            "labels": "detector" if self.photos.labels is None else "given",
            "objects": objects,
            "unlabelled": others,
            "size": getattr(self.bare.victim.detectors[0], "size", None),
            "size_from_preset": self.size_from_preset,
            "largest": self.photos.largest,
            "scale": self.scale,
            "training_images": self._windows.names,
        }

    def search(self, pipeline: Pipeline, options: Json) -> dict[str, Tensor]:
        plan, victim = Plan.of(METHOD, scale=self.scale, **options), pipeline.victim
        with victim.session(self.request.seed, pipeline.device) as generator:
            found = plan.train(victim, self._windows, generator)
            made = Printed.of(found.pattern, found.parameters)
        return {"colours": made.colours, "alpha": made.alpha, "blind": torch.tensor(found.blind)}

    def cloth_of(self, found: dict[str, Tensor]) -> Printed:
        return Printed(found["colours"], found["alpha"])

    def picture_of(self, cloth: Printed | None) -> Tensor | None:
        return None if cloth is None else cloth.colours * cloth.alpha + 1 - cloth.alpha

    def groups(self) -> list[range]:
        scored = range(len(self.names))
        return [scored[first : first + _GROUP] for first in scored[::_GROUP]]

    def see(self, outfits: list[Patch], group: range) -> dict[str, dict[str, list[Seen]]]:
        label = self.bare.victim.labels[0]
        seen: dict[str, dict[str, list[Seen]]] = {
            pipeline.name: {patch.name: [] for patch in outfits} for pipeline in self.pipelines
        }
        for index in group:
            self.request.progress(index, len(self.names), "Scoring")
            photo = self._read(index)
            others = unlabelled(self.bare.detect(photo.image), photo.truth)
            for patch in outfits:
                image = self._attacked(patch, photo, index)
                for pipeline in self.pipelines:
                    each = Seen.of(pipeline.detect(image), photo.truth, others, label)
                    seen[pipeline.name][patch.name].append(each)
        return seen

    def score(self, outfits: list[Patch]) -> dict[str, Json]:
        label, count = self.bare.victim.labels[0], len(self.names)
        seen = self.see(outfits, range(count))
        self.request.progress(count, count, "Scored")
        table = {n: {p: Row(each, label) for p, each in rows.items()} for n, rows in seen.items()}
        defenses = summarise(table, outfits)
        for pipeline in self.pipelines:
            shown = leading(pipeline.name, table, outfits)
            defenses[pipeline.name]["gallery"] = self._gallery(pipeline, table, shown)
        return defenses

    def judge(self, settings: Json, defenses: dict[str, Json]) -> list[str]:
        return verdict.judge(settings, defenses)

    @cached_property
    def _windows(self) -> Windows:
        labels, most, count = self.photos.labels, self.effort.training_images, len(self.names)
        spare = range(count, len(self.photos.names))
        # Without labels, each look at a photo costs a pass of the detector.
        likely = spare[: 4 * most] if labels is None else [n for n in spare if len(labels[n].boxes)]
        windows = Windows(self._read, likely, most)
        if not windows.names:
            raise PatchwashError(
                f"the photos after the first {count} are for training patches, but have no "
                f"{self.bare.victim.class_name!r} at least {SMALLEST} px long: add photos, or "
                "lower the limit"
            )
        return windows

    @cached_property
    def _plan(self) -> Plan:
        return Plan.of(METHOD, scale=self.scale)

    def _read(self, index: int) -> Photo:
        return self.photos.read(index, lambda image: as_truth(self.bare.detect(image), THRESHOLD))

    def _attacked(self, patch: Patch, photo: Photo, index: int) -> Tensor:
        return worn(patch, photo, self._plan, seed_from(self.request.seed, index))

    def _gallery(
        self, pipeline: Pipeline, table: dict[str, Rows], shown: list[Patch]
    ) -> list[Json]:
        """For each patch, the photo where it hid most without the defence, and most with it."""
        clean, examples = table[self.bare.name][CLEAN].matched, []
        for patch in shown:
            lost = [clean - table[each.name][patch.name].matched for each in (self.bare, pipeline)]
            for index in dict.fromkeys(int(np.lexsort((clean, each))[-1]) for each in lost):
                photo = self._read(index)
                attacked = self._attacked(patch, photo, index)
                examples.append(example(patch.name, photo, attacked, self.bare, pipeline))
        return examples
