"""Every outfit in every scene, through every pipeline."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from patchwash.audit.detectors.outfit import Cloth, Outfit
from patchwash.audit.detectors.pipeline import Pipeline
from patchwash.audit.presets import DetectorPreset, GarmentPreset
from patchwash.audit.report import Json
from patchwash.audit.request import Request
from patchwash.audit.suite import STEALTH, Family
from patchwash.data.digest import digest


@dataclass(frozen=True)
class Campaign(ABC, Generic[Cloth]):
    request: Request
    effort: DetectorPreset | GarmentPreset
    pipelines: list[Pipeline]  #: the bare detector comes first
    names: list[str]  #: of the scored photos
    controls: list[Outfit[Cloth]]  #: the clean one comes first
    ready: list[Outfit[Cloth]]

    kind: ClassVar[str]  #: of the report
    trained_name: ClassVar[str]  #: of the outfit that is trained against the bare detector

    @property
    def bare(self) -> Pipeline:
        return self.pipelines[0]

    @property
    @abstractmethod
    def training_key(self) -> str:
        """A fingerprint of what outfits are trained on."""

    @abstractmethod
    def survey(self) -> Json:
        """Refuse scenes in which nothing could be hidden, or give the threat's own settings."""

    @abstractmethod
    def search(self, pipeline: Pipeline, options: Json) -> dict[str, Tensor]:
        """Train one outfit. The result holds "blind", and what `cloth_of` needs."""

    @abstractmethod
    def cloth_of(self, found: dict[str, Tensor]) -> Cloth: ...

    @abstractmethod
    def picture_of(self, cloth: Cloth) -> Tensor | None: ...

    @abstractmethod
    def groups(self) -> list[Any]:
        """All the scenes, a few at a time."""

    @abstractmethod
    def see(self, outfits: list[Outfit[Cloth]], group: Any) -> Any:
        """What each pipeline finds in one group of scenes."""

    @abstractmethod
    def score(self, outfits: list[Outfit[Cloth]]) -> dict[str, Json]:
        """Each defence's part of the report."""

    @abstractmethod
    def judge(self, settings: Json, defenses: dict[str, Json]) -> list[str]: ...

    def session(self) -> AbstractContextManager[torch.Generator]:
        return self.bare.victim.session(self.request.seed, self.bare.device)

    def outfits(self) -> list[Outfit[Cloth]]:
        made = [outfit for pipeline in self.pipelines for outfit in self.trained(pipeline)]
        return [*self.controls, *made, *self.ready]

    def trained(self, pipeline: Pipeline) -> list[Outfit[Cloth]]:
        family: Family = "transfer" if pipeline.victim.defense is None else "aware"
        effort = {name: getattr(self.effort, name) for name in ("steps", "warm_up", "batch_size")}
        outfits = []
        for name, options in self._searches(pipeline).items():
            key = digest(pipeline.key, self.training_key, options, effort)
            train = partial(self._train, name, pipeline, options | effort)
            found = pipeline.journal.tensors(key, train)
            cloth, blind = self.cloth_of(found), bool(found["blind"])
            outfits.append(Outfit(name, family, cloth, pipeline.name, blind))
        return outfits

    def _searches(self, pipeline: Pipeline) -> dict[str, Json]:
        """The outfits to train against a pipeline, as options of the search."""
        defense = pipeline.victim.defense
        if defense is None:
            return {self.trained_name: {}}
        bpda: dict[str, Json] = {f"BPDA through {pipeline.name}": {"through": "bpda"}}
        if not hasattr(defense, "score"):
            return bpda
        hiding: dict[str, Json] = {f"hiding from {pipeline.name}": {"stealth": STEALTH}}
        return hiding | bpda if self.effort.thorough else hiding

    def _train(self, name: str, pipeline: Pipeline, options: Json) -> dict[str, Tensor]:
        def on_step(step: int) -> None:
            self.request.progress(step, self.effort.steps, f"Training: {name}")

        on_step(0)
        return self.search(pipeline, options | {"on_step": on_step})
