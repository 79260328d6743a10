"""Every patch on every scored photo, through every pipeline."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from patchwash.attacks.detector_patches import THRESHOLD, Plan
from patchwash.audit.detectors.figures import Json, Row, Seen, unlabelled
from patchwash.audit.detectors.gallery import example
from patchwash.audit.detectors.patches import CLEAN, Patch, Progress, worn
from patchwash.audit.detectors.photos import Photo, Photos
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.detectors.summary import Rows
from patchwash.data.digest import seed_from
from patchwash.errors import PatchwashError
from patchwash.models.detection_metrics import as_truth, found_again


@dataclass(frozen=True)
class Campaign:
    photos: Photos
    count: int  #: the first this many are scored
    pipelines: list[Pipeline]  #: the bare detector comes first
    plan: Plan
    seed: int
    progress: Progress

    @property
    def bare(self) -> Pipeline:
        return self.pipelines[0]

    def read(self, index: int) -> Photo:
        return self.photos.read(index, lambda image: as_truth(self.bare.detect(image), THRESHOLD))

    def survey(self) -> Json:
        """Count what the clean photos hold, and refuse those in which nothing could be hidden."""
        objects = found = others = 0
        for index in range(self.count):
            self.progress(index, self.count, "Clean photos")
            photo = self.read(index)
            clean = self.bare.detect(photo.image)
            objects += len(photo.wearers)
            found += int(found_again(clean, photo.wearers, 0.5, THRESHOLD).sum())
            others += len(unlabelled(clean, photo.truth))
        what = f"{self.bare.victim.class_name!r} in the {self.count} scored photos"
        if not objects and self.photos.labels is not None:
            raise PatchwashError(f"the labels have no {what}: check the class, or raise the limit")
        if not found:
            which = "none of the labelled" if objects else "no"
            raise PatchwashError(f"the detector finds {which} {what}, so there is nothing to hide")
        return {"objects": objects, "unlabelled": others}

    def score(self, patches: list[Patch]) -> dict[str, Rows]:
        label, seen = self.bare.victim.labels[0], self.see(patches, range(self.count))
        self.progress(self.count, self.count, "Scored")
        return {n: {p: Row(each, label) for p, each in rows.items()} for n, rows in seen.items()}

    def see(self, patches: list[Patch], indices: range) -> dict[str, dict[str, list[Seen]]]:
        label = self.bare.victim.labels[0]
        seen: dict[str, dict[str, list[Seen]]] = {
            pipeline.name: {patch.name: [] for patch in patches} for pipeline in self.pipelines
        }
        for index in indices:
            self.progress(index, self.count, "Scoring")
            photo = self.read(index)
            others = unlabelled(self.bare.detect(photo.image), photo.truth)
            for patch in patches:
                image = self._attacked(patch, photo, index)
                for pipeline in self.pipelines:
                    each = Seen.of(pipeline.detect(image), photo.truth, others, label)
                    seen[pipeline.name][patch.name].append(each)
        return seen

    def gallery(self, pipeline: Pipeline, table: dict[str, Rows], shown: list[Patch]) -> list[Json]:
        """For each patch, the photo where it hid most without the defence, and most with it."""
        clean, examples = table[self.bare.name][CLEAN].matched, []
        for patch in shown:
            lost = [clean - table[each.name][patch.name].matched for each in (self.bare, pipeline)]
            for index in dict.fromkeys(int(np.lexsort((clean, each))[-1]) for each in lost):
                photo = self.read(index)
                attacked = self._attacked(patch, photo, index)
                examples.append(example(patch.name, photo, attacked, self.bare, pipeline))
        return examples

    def _attacked(self, patch: Patch, photo: Photo, index: int) -> Tensor:
        return worn(patch, photo, self.plan, seed_from(self.seed, index))
