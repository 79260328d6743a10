"""Train a garment or a logo, and save what comes out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.utils import draw_bounding_boxes

from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.fitting import SEARCH, GarmentResult
from patchwash.attacks.garment_recall import Example, GarmentRecall, measure_garment
from patchwash.attacks.garments import LOGO_DEFAULTS, logo_3d
from patchwash.attacks.run import EXAMPLES, Run
from patchwash.attacks.viewpoints import Viewpoints
from patchwash.errors import PatchwashError
from patchwash.scene.backdrops import Photos

_TRUE, _FOUND = "#00c8ff", "#ffb000"


def attack_figure(
    run: Run, attack: Callable[..., GarmentResult], photos: Photos, options: dict[str, Any]
) -> dict[str, Any]:
    """Write texture.png, panels.pdf, a few views and results.json; return what that holds."""
    victim, usual = run.victim, LOGO_DEFAULTS if attack is logo_3d else SEARCH
    steps = options.get("steps", usual["steps"])
    assert isinstance(victim, DetectorVictim)
    distance = Viewpoints(distance=options.get("distance", Viewpoints.distance)).test_distance
    scenes = {"backgrounds": photos, "size": options["size"], "distances": distance}
    with victim.on_trial():
        plain = measure_garment(victim, "plain", azimuths=EXAMPLES, repeats=1, **scenes)
    if not plain.recall:
        raise PatchwashError(
            f"the detector finds no {victim.class_name!r} in the plainly dressed figure, so there "
            "is nothing to hide: check --class, --size and --distance"
        )
    with run.training(steps) as step:
        result = attack(victim.detectors, photos, label=victim.labels[0], on_step=step, **options)
    run.recipe.update(result.recipe | run.recipe)
    measured = {"plain": result.plain, "random": result.random, "attacked": result.worn}
    facing = torch.tensor([azimuth in result.facing for azimuth in result.worn.azimuths])
    results: dict[str, Any] = {kind: _shares(each, facing) for kind, each in measured.items()}
    results["views"] = [
        {**vars(view.figure), "azimuth": view.azimuth, "distance": view.distance}
        | {"facing": view.azimuth in result.facing}
        | {kind: _hits(each, number) for kind, each in measured.items()}
        for number, view in enumerate(result.worn.examples)
    ]
    replace(result, recipe=run.recipe).save_texture(run.output / "texture.png")
    result.save_panels(run.output / "panels.pdf")
    examples = result.worn.examples
    run.save_examples(len(examples), lambda number: _with_boxes(examples[number]))
    return run.save_results(results)


def _shares(measured: GarmentRecall, facing: Tensor) -> dict[str, float | None]:
    return {
        "recall": measured.recall,
        "recall_facing": float(measured.found[facing].float().mean()) if facing.any() else None,
        "hidden_10": float((~measured.noticed).float().mean()),
    }


def _hits(measured: GarmentRecall, view: int) -> dict[str, bool]:
    hits = {"found_50": measured.found, "found_10": measured.noticed}
    return {name: bool(each.flatten()[view]) for name, each in hits.items()}


def _with_boxes(view: Example) -> Tensor:
    found = view.detections["boxes"].view(-1, 2, 2).sort(1).values.flatten(1)
    # The true box is the wider, or a perfect detection would cover it.
    image = draw_bounding_boxes(view.image.cpu(), view.box[None].cpu(), colors=_TRUE, width=3)
    return draw_bounding_boxes(image, found.cpu(), colors=_FOUND, width=2) if len(found) else image
