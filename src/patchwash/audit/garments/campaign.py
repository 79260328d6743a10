"""Every garment in every view, through every pipeline."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from patchwash.attacks.garment_recall import UNSEEN_POSES, azimuths_of, found_and_noticed
from patchwash.attacks.shoot import Shoot, Shot
from patchwash.audit.detectors.gallery import example
from patchwash.audit.detectors.patches import Progress
from patchwash.audit.detectors.photos import Photo
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.garments.presets import DISTANCE, GarmentPreset
from patchwash.audit.garments.summary import Rows, Views
from patchwash.audit.garments.wardrobe import PLAIN, Garment
from patchwash.data.objects import Objects
from patchwash.errors import PatchwashError
from patchwash.scene.backdrops import Backdrops
from patchwash.scene.figure import BUILDS
from patchwash.scene.studio import Studio
from patchwash.threats.conditions import Conditions


class Campaign:
    """The bare detector is the first of the pipelines."""

    def __init__(
        self,
        pipelines: list[Pipeline],
        backdrops: Backdrops,
        preset: GarmentPreset,
        side: int,
        seed: int,
        progress: Progress,
    ) -> None:
        self.pipelines, self.bare, self.backdrops = pipelines, pipelines[0], backdrops
        self.azimuths, self.progress = azimuths_of(preset.azimuths), progress
        studio = Studio(UNSEEN_POSES, BUILDS, self.bare.device)
        common = (side, side), Conditions(), torch.Generator().manual_seed(seed)
        near, far = torch.tensor([DISTANCE]), torch.tensor(preset.distances)
        self.around = Shoot(studio, self.azimuths, near, preset.repeats, *common)
        self.away = Shoot(studio, self.azimuths, far, preset.distance_repeats, *common)

    def survey(self, plain: Garment) -> None:
        """Refuse a detector from which nothing could be hidden."""
        if not any(_hits(self.bare, shot)[0] for (shot,) in self._take(self.around, [plain])):
            raise PatchwashError(
                f"the detector finds no {self.bare.victim.class_name!r} in the plainly dressed "
                "figure, so there is nothing to hide: check the class and the size"
            )

    def score(self, garments: list[Garment]) -> dict[str, Rows]:
        around = self._score(self.around, garments, "Scoring by azimuth")
        away = self._score(self.away, garments, "Scoring by distance")
        return {
            pipeline.name: {
                garment.name: Views(around[p, g, 0, :, 0], around[p, g, 1, :, 0], away[p, g, 0])
                for g, garment in enumerate(garments)
            }
            for p, pipeline in enumerate(self.pipelines)
        }

    def gallery(
        self, pipeline: Pipeline, table: dict[str, Rows], plain: Garment, shown: list[Garment]
    ) -> list[dict[str, Any]]:
        """For each garment, a view where the figure is lost and one where it is found."""
        examples, visible = [], table[self.bare.name][PLAIN].matched
        chance = np.random.default_rng(0)  # breaks ties, or all would show the last azimuth
        for garment in shown:
            found, found_bare = (table[p.name][garment.name].matched for p in (pipeline, self.bare))
            for outcome in np.unique(found):
                # The most telling view is one in which the defence changes the outcome.
                merits = chance.random(len(found)), found != found_bare, visible, found == outcome
                view = int(np.lexsort(merits)[-1])
                ((clean, worn),) = self._take(self.around, [plain, garment], [view])
                label = torch.tensor(pipeline.victim.labels[:1])
                truth = Objects(clean.box[None].cpu(), label, torch.tensor([False]))
                figure, azimuth, _ = self.around.describe(view)
                name = f"{figure.build}, {figure.pose}, from {azimuth:.0f}°"
                photo = Photo(name, clean.image.cpu(), truth)
                examples.append(example(garment.name, photo, worn.image.cpu(), self.bare, pipeline))
        return examples

    def _score(self, shoot: Shoot, garments: list[Garment], label: str) -> np.ndarray:
        """Pipelines x garments x (found, noticed) x the shoot's grid."""
        hits = []
        for shots in self._take(shoot, garments):
            hits.append([[_hits(pipeline, shot) for shot in shots] for pipeline in self.pipelines])
            self.progress(len(hits), len(shoot), label)
        table = np.moveaxis(np.array(hits, int), 0, -1)
        return table.reshape(*table.shape[:3], *shoot.grid)

    def _take(
        self, shoot: Shoot, garments: list[Garment], views: Sequence[int] | None = None
    ) -> Iterator[tuple[Shot, ...]]:
        textures = [garment.texture.to(self.bare.device) for garment in garments]
        return shoot.take(textures, self.backdrops, views)


def _hits(pipeline: Pipeline, shot: Shot) -> list[bool]:
    return found_and_noticed(pipeline.detect(shot.image.cpu()), shot.box.cpu())
