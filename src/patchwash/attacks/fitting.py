"""What garments and logos share: training on some figures and photos, and the verdict on others."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.garment_recall import (
    UNSEEN_POSES,
    GarmentRecall,
    empty_backdrops,
    garment_texture,
    measure_garment,
)
from patchwash.attacks.result import PASS_AS_DEFENSE, Result
from patchwash.attacks.vanish import Vanish
from patchwash.attacks.viewpoints import Director, Reported, Viewpoints
from patchwash.attacks.wearing import Search, shared_out, train_pattern
from patchwash.errors import PatchwashError, check_at_least
from patchwash.models.detectors.detector import Detector
from patchwash.models.resizing import resized
from patchwash.scene.backdrops import Backdrops, Photos
from patchwash.scene.figure import BUILDS, POSES
from patchwash.scene.panels import panel_mask, save_panels, save_texture
from patchwash.scene.studio import Names, Studio, listed, picture_size
from patchwash.threats.conditions import Conditions
from patchwash.threats.layouts import Layout
from patchwash.threats.look import Look
from patchwash.threats.on_figure import OnFigure
from patchwash.threats.pattern import Pattern
from patchwash.threats.worn import Worn

SEARCH = {"steps": 300, "batch_size": 4}
_CACHE_MB = 256
_TEST_REPEATS = 2


@dataclass(frozen=True)
class Fitting:
    """`patchwash attack garment --help` explains each setting."""

    poses: Names = tuple(pose for pose in POSES if pose not in UNSEEN_POSES)
    builds: Names = BUILDS
    dropout: float = 0.0
    test_azimuths: int = 36
    label: int | str = "person"
    size: int | Sequence[int] = 256
    seed: int = 0

    def __post_init__(self) -> None:
        check_at_least(1, test_azimuths=self.test_azimuths)
        for name in ("poses", "builds"):
            object.__setattr__(self, name, listed(getattr(self, name)))


@dataclass(frozen=True)
class GarmentResult(Result):
    """One entry per test view. `success`: no box is left that overlaps the figure at IoU 0.1."""

    REMEDY = PASS_AS_DEFENSE

    texture: Tensor  #: 3 x H x H in 8 bits: what was judged, and what is saved
    region: Tensor  #: H x H: where it is printed
    worn: GarmentRecall
    plain: GarmentRecall  #: the same scenes in plain clothes
    random: GarmentRecall  #: and with random blotches where the print is
    facing: list[float]  #: the test azimuths that have a good view of the print
    recipe: dict[str, Any]

    def save_texture(self, path: str | Path) -> None:
        """The UV texture as a PNG with its recipe, for `patchwash render --texture`."""
        save_texture(Path(path), self.texture, self.recipe)

    def save_panels(self, path: str | Path) -> None:
        """A PDF of the panels at their true size."""
        save_panels(Path(path), self.texture)


def fit(
    detector: Detector | Sequence[Detector],
    photos: Photos | Backdrops,
    look: Look,
    layout: Layout,
    recipe: dict[str, Any],
    options: dict[str, Any],
) -> GarmentResult:
    owners = Vanish, Search, Viewpoints, Conditions, Fitting
    *given, penalties, _ = shared_out(SEARCH | options, *owners, Worn, Look)
    settings: list[Any] = [owner(**own) for owner, own in zip(owners, given, strict=True)]
    goal, search, viewpoints, conditions, fitting = settings
    if goal.neighbours:
        raise PatchwashError("neighbours does not apply: people in the photos are painted out")
    victim = DetectorVictim(detector, fitting.label, search.defense, search.bfloat16)
    device, size = victim.device, picture_size(fitting.size)
    views, passes = fitting.test_azimuths * _TEST_REPEATS, search.steps * search.batch_size
    unseen = {"poses": _others(POSES, fitting.poses), "builds": _others(BUILDS, fitting.builds)}

    with victim.session(fitting.seed, device) as generator:
        cache_mb = _CACHE_MB if viewpoints.views == "fixed" else 0  # other views never repeat
        studio = Studio(fitting.poses, fitting.builds, device, cache_mb)

        def wear(pattern: Pattern) -> OnFigure:
            return OnFigure(pattern, layout, studio, conditions, fitting.dropout, **penalties)

        wear(look.pattern(layout.piece))
        if isinstance(photos, Backdrops):  # an audit's, which judges on photos of its own
            training = testing = photos
        else:
            training = empty_backdrops(victim, photos, size, "train", passes)
            testing = empty_backdrops(victim, photos, size, "test", views)
        director = Director(viewpoints, len(studio.figures), layout.shows_from)

        def sample() -> Batch:
            draws = torch.rand(search.batch_size, generator=generator).tolist()
            return Batch(training.pick(draws, device), director.choose(len(draws), generator))

        aim = Reported(goal, director)
        trained = train_pattern(
            victim, look, layout.piece, wear, aim, search, sample, generator, director.losses
        )
        texture = wear(trained.pattern).texture(trained.parameters)
        ink = layout.ink(trained.pattern.outline(trained.parameters))[0]

    scenes: dict[str, Any] = vars(conditions) | unseen
    scenes |= {"azimuths": fitting.test_azimuths, "repeats": _TEST_REPEATS, "size": size}
    scenes |= {"distances": viewpoints.test_distance, "seed": fitting.seed}
    worn = measure_garment(
        victim, texture, backgrounds=testing, region=ink, examples=views, **scenes
    )
    success = ~worn.noticed.flatten().to(device)
    blotches = resized(garment_texture("random", fitting.seed), (layout.side,) * 2).to(device)
    control = layout.plain.to(device).lerp(blotches, ink)
    azimuths = torch.tensor(worn.azimuths)
    described = {k: v for each in (*settings, look) for k, v in vars(each).items()} | penalties
    del described["on_step"]
    described["form"] = Path(look.form).name
    return GarmentResult(
        images=torch.stack([each.image for each in worn.examples]),
        success=success,
        distance=torch.stack([each.mask.mean() for each in worn.examples]),
        queries=torch.full_like(success, 2 + passes // views, dtype=torch.long),
        inconclusive=~success & trained.blind,
        texture=texture,
        region=(ink > 0) & panel_mask(layout.side, bleed=0).to(device),
        worn=worn,
        plain=measure_garment(victim, "plain", backgrounds=testing, **scenes),
        random=measure_garment(victim, control, backgrounds=testing, **scenes),
        facing=azimuths[layout.shows_from(azimuths)].tolist(),
        recipe=json.loads(json.dumps(described | recipe, default=_as_json)),
    ).checked()


def _others(names: Sequence[str], used: Sequence[str]) -> Sequence[str]:
    return [name for name in names if name not in used] or names


def _as_json(value: Any) -> Any:
    """Settings by their fields, files by their names, and models and pictures by their kind."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value.name if isinstance(value, Path) else type(value).__name__
