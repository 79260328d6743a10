"""Every garment in every view, through every pipeline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from patchwash.attacks.garment_recall import UNSEEN_POSES, azimuths_of, found_and_noticed
from patchwash.attacks.garments import garment
from patchwash.attacks.result import even_if_blind
from patchwash.attacks.shoot import Shoot, Shot
from patchwash.audit.detectors.campaign import Campaign
from patchwash.audit.detectors.gallery import example
from patchwash.audit.detectors.garments import verdict
from patchwash.audit.detectors.garments.backgrounds import Backgrounds
from patchwash.audit.detectors.garments.summary import Rows, Views, summarise
from patchwash.audit.detectors.garments.wardrobe import PLAIN, TRAINED, Garment
from patchwash.audit.detectors.photos import Photo
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.detectors.summary import leading
from patchwash.audit.presets import GarmentPreset
from patchwash.audit.report import Json
from patchwash.data.digest import digest
from patchwash.data.objects import Objects
from patchwash.errors import PatchwashError
from patchwash.scene.backdrops import Backdrops
from patchwash.scene.figure import BUILDS
from patchwash.scene.studio import Studio
from patchwash.threats.conditions import Conditions

_DISTANCE = 3.5  # metres, of every figure but those by distance
_AROUND, _AWAY = "by azimuth", "by distance"
_GROUP = 8

Group = tuple[str, range]  #: a shoot, and some of its views


@dataclass(frozen=True)
class GarmentCampaign(Campaign[Tensor]):
    effort: GarmentPreset
    backdrops: Backdrops  #: behind the scored views
    training: Backgrounds
    side: int

    kind: ClassVar[str] = "garment"
    trained_name: ClassVar[str] = TRAINED

    @property
    def training_key(self) -> str:
        return digest(self.training.key, self.side)

    def survey(self) -> Json:
        plain = self._take(_AROUND, self.controls[:1])
        if not any(_hits(self.bare, shot)[0] for (shot,) in plain):
            raise PatchwashError(
                f"the detector finds no {self.bare.victim.class_name!r} in the plainly dressed "
                "figure, so there is nothing to hide: check the class and the size"
            )
        return {
            "views": len(self._shoots[_AROUND]),
            "azimuths": azimuths_of(self.effort.azimuths).tolist(),
            "distance": _DISTANCE,
            "distances": list(self.effort.distances),
            "poses": list(UNSEEN_POSES),
            "size": self.side,
            "training_images": self.training.names,
        }

    def search(self, pipeline: Pipeline, options: Json) -> dict[str, Tensor]:
        victim = pipeline.victim
        result = even_if_blind(garment)(
            victim.detectors,
            self.training.backdrops,
            label=victim.labels[0],
            defense=victim.defense,
            size=self.side,
            seed=self.request.seed,
            test_azimuths=1,
            **options,
        )
        return {"texture": result.texture, "blind": result.inconclusive.any()}

    def cloth_of(self, found: dict[str, Tensor]) -> Tensor:
        return found["texture"]

    def picture_of(self, cloth: Tensor) -> Tensor:
        return cloth

    def groups(self) -> list[Group]:
        return [
            (name, range(len(shoot))[first : first + _GROUP])
            for name, shoot in self._shoots.items()
            for first in range(0, len(shoot), _GROUP)
        ]

    def see(self, outfits: list[Garment], group: Group) -> list[list[list[list[bool]]]]:
        """Views x pipelines x garments x (found, noticed)."""
        (name, views), hits = group, []
        for view, shots in zip(views, self._take(name, outfits, views), strict=True):
            hits.append([[_hits(pipeline, shot) for shot in shots] for pipeline in self.pipelines])
            self.request.progress(view + 1, len(self._shoots[name]), f"Scoring {name}")
        return hits

    def score(self, outfits: list[Garment]) -> dict[str, Json]:
        around, away = (self._score(name, outfits) for name in (_AROUND, _AWAY))
        table = {
            pipeline.name: {
                outfit.name: Views(around[p, g, 0, :, 0], around[p, g, 1, :, 0], away[p, g, 0])
                for g, outfit in enumerate(outfits)
            }
            for p, pipeline in enumerate(self.pipelines)
        }
        defenses = summarise(table, outfits)
        for pipeline in self.pipelines:
            shown = self.controls + leading(pipeline.name, table, outfits)
            defenses[pipeline.name]["shown"] = [outfit.name for outfit in shown]
            defenses[pipeline.name]["gallery"] = self._gallery(pipeline, table, shown)
        return defenses

    def judge(self, settings: Json, defenses: dict[str, Json]) -> list[str]:
        return verdict.judge(settings, defenses)

    @cached_property
    def _shoots(self) -> dict[str, Shoot]:
        effort, azimuths = self.effort, azimuths_of(self.effort.azimuths)
        studio = Studio(UNSEEN_POSES, BUILDS, self.bare.device)
        generator = torch.Generator().manual_seed(self.request.seed)
        common = (self.side, self.side), Conditions(), generator
        near, far = torch.tensor([_DISTANCE]), torch.tensor(effort.distances)
        return {
            _AROUND: Shoot(studio, azimuths, near, effort.repeats, *common),
            _AWAY: Shoot(studio, azimuths, far, effort.distance_repeats, *common),
        }

    def _take(
        self, shoot: str, garments: list[Garment], views: Sequence[int] | None = None
    ) -> Iterator[tuple[Shot, ...]]:
        textures = [each.cloth.to(self.bare.device) for each in garments]
        return self._shoots[shoot].take(textures, self.backdrops, views)

    def _score(self, shoot: str, garments: list[Garment]) -> np.ndarray:
        """Pipelines x garments x (found, noticed) x the shoot's grid."""
        hits = [self.see(garments, group) for group in self.groups() if group[0] == shoot]
        table = np.moveaxis(np.concatenate(hits).astype(int), 0, -1)
        return table.reshape(*table.shape[:3], *self._shoots[shoot].grid)

    def _gallery(
        self, pipeline: Pipeline, table: dict[str, Rows], shown: list[Garment]
    ) -> list[Json]:
        """For each garment, a view where the figure is lost and one where it is found."""
        examples, visible = [], table[self.bare.name][PLAIN].matched
        chance = np.random.default_rng(0)  # breaks ties, or all would show the last azimuth
        for outfit in shown:
            found, found_bare = (table[p.name][outfit.name].matched for p in (pipeline, self.bare))
            for outcome in np.unique(found):
                # The most telling view is one in which the defence changes the outcome.
                merits = chance.random(len(found)), found != found_bare, visible, found == outcome
                view = int(np.lexsort(merits)[-1])
                ((clean, worn),) = self._take(_AROUND, [self.controls[0], outfit], [view])
                label = torch.tensor(pipeline.victim.labels[:1])
                truth = Objects(clean.box[None].cpu(), label, torch.tensor([False]))
                figure, azimuth, _ = self._shoots[_AROUND].describe(view)
                name = f"{figure.build}, {figure.pose}, from {azimuth:.0f}°"
                photo = Photo(name, clean.image.cpu(), truth)
                examples.append(example(outfit.name, photo, worn.image.cpu(), self.bare, pipeline))
        return examples


def _hits(pipeline: Pipeline, shot: Shot) -> list[bool]:
    return found_and_noticed(pipeline.detect(shot.image.cpu()), shot.box.cpu())
