"""Train a pattern on photos of objects, try it on held-out ones, and save what comes out."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.crops import SMALLEST, Crops, large_enough
from patchwash.attacks.detector_patches import Plan, own_boxes, try_on
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.recipe import against_defense
from patchwash.attacks.result import PASS_AS_DEFENSE, check_trained
from patchwash.attacks.run import EXAMPLES, Run
from patchwash.attacks.wearing import Trained
from patchwash.data.boxed import BoxedImages
from patchwash.data.patch_file import save_patch
from patchwash.data.pictures import read_rgb
from patchwash.errors import PatchwashError
from patchwash.threats.on_boxes import OnBoxes
from patchwash.threats.pattern import Size, with_long_side
from patchwash.threats.printed import Printed

_MOST_HELD_OUT = 200  # photos: measuring must not outlast training


def attack_photos(
    run: Run, plan: Plan, photos: BoxedImages, export_size: int | Size | None
) -> dict[str, Any]:
    """Write the pattern, a few attacked crops and results.json; return what that holds."""
    victim, search, size = run.victim, plan.search, run.recipe["size"]
    assert isinstance(victim, DetectorVictim)
    against_defense(plan.goal, victim, search.stealth, search.through)  # refuses before any work
    with victim.session(run.recipe["seed"], run.device) as generator:
        with victim.on_trial():
            victim.detections(torch.full((1, 3, size, size), 0.5, device=run.device), 0.5)
        boxes = _boxes(run, victim, photos)
        tested, rest = _split(boxes, victim.class_name)
        seen = max(1, (search.warm_up + search.steps) * search.batch_size)
        rest = rest[:: max(1, len(rest) // seen)]  # no search could see more
        for done, photo in enumerate(rest):  # a damaged photo must not end a long run
            run.on_progress(done, len(rest), "Reading")
            read_rgb(photos.paths[photo])
        held_out, training = (_crops(photos, boxes, some, size) for some in (tested, rest))
        found = {"clean": _measure(run, victim, held_out, None, "clean")}
        if not any(each["found_50"] for each in found["clean"]):
            raise PatchwashError(
                f"the detector finds none of the {len(held_out)} held-out objects even without a "
                "patch, so there is nothing to hide: check --class, --size and the labels"
            )
        first = "Warming up" if search.warm_up else "Training"
        with run.training(search.steps, *boxes, before=first) as on_step:
            reporting = replace(plan, search=replace(search, on_step=on_step))
            trained = reporting.train(victim, training, generator)
        printed = _save_pattern(run, trained, export_size)
        for kind, pattern in (("random", printed.control("random")), ("attacked", printed)):
            found[kind] = _measure(run, victim, held_out, plan.wear(pattern), kind)
    results: dict[str, Any] = {kind: _shares(rows) for kind, rows in found.items()}
    results["trained_on"] = len(training)
    results["too_small"] = sum(int((~large_enough(each)).sum()) for each in boxes)
    results["objects"] = [
        {"source": photos.paths[tested[photo]].name, "box": held_out.boxes[photo][number].tolist()}
        | {kind: rows[row] for kind, rows in found.items()}
        for row, (photo, number) in enumerate(held_out.objects)
    ]
    return run.save_results(results)


def _save_pattern(run: Run, trained: Trained, export_size: int | Size | None) -> Printed:
    """Write patch.png and, if asked for, patch-texture.png and a PDF of the last of them."""
    check_trained(trained.blind, PASS_AS_DEFENSE)
    pattern, parameters = trained.pattern, trained.parameters
    printed = Printed.of(pattern, parameters)
    colours, outline = printed.colours, printed.alpha
    run.recipe.update(printed.describe())
    save_patch(run.output / "patch.png", colours, outline, run.recipe)
    if export_size:
        if isinstance(export_size, int):
            export_size = with_long_side(colours.shape, export_size)
        colours = pattern.picture(parameters, export_size)
        outline = pattern.outline(parameters, export_size)
        recipe = run.recipe | {"tiles": False}  # at most sizes it ends in mid-tile
        save_patch(run.output / "patch-texture.png", colours, outline, recipe)
    run.save_print("patch", colours[None], outline)
    return printed


def _boxes(run: Run, victim: DetectorVictim, photos: BoxedImages) -> list[Tensor]:
    if photos.labelled:
        labelled = photos.objects(victim.detectors[0].class_names)
        return [each.of(victim.labels[0]) for each in labelled]

    def counted() -> Iterator[Tensor]:
        for number in range(len(photos)):
            run.on_progress(number, len(photos), "Finding objects")
            yield photos.images[number]

    kept = run.journal.value(
        "boxes", lambda: [each.tolist() for each in own_boxes(victim, counted())]
    )
    return [torch.tensor(each).view(-1, 4) for each in kept]


def _split(boxes: list[Tensor], class_name: str) -> tuple[list[int], list[int]]:
    """The photos to measure on and to train on. No photo lends objects to both."""
    usable = [photo for photo, each in enumerate(boxes) if large_enough(each).any()]
    if len(usable) < 2:
        raise PatchwashError(
            f"{len(usable)} of the photos show a {class_name!r} at least {SMALLEST} px long, and "
            "this attack needs two: one to train on, one to score"
        )
    count = min(max(1, len(usable) // 5), _MOST_HELD_OUT)
    return usable[:count], usable[count:]


def _crops(photos: BoxedImages, boxes: list[Tensor], chosen: list[int], size: int) -> Crops:
    images = BoxedImages([photos.paths[photo] for photo in chosen], None).images
    return Crops(images, [boxes[photo] for photo in chosen], size)


def _measure(
    run: Run, victim: DetectorVictim, crops: Crops, threat: OnBoxes | None, kind: str
) -> list[dict[str, bool]]:
    rows: list[dict[str, bool]] = []
    run.on_progress(0, len(crops), f"Measuring, {kind}")
    for part in try_on(victim, crops, threat, run.recipe["seed"]):
        if kind == "attacked":
            for number, image in zip(range(len(rows), EXAMPLES), part.images, strict=False):
                run.save_image(number, image)
        pairs = zip(part.found(0.5).tolist(), part.found(0.1).tolist(), strict=True)
        rows += [{"found_50": well, "found_10": at_all} for well, at_all in pairs]
        run.on_progress(len(rows), len(crops), f"Measuring, {kind}")
    return rows


def _shares(rows: list[dict[str, bool]]) -> dict[str, float]:
    hidden = {f"hidden_{iou}": fmean(not row[f"found_{iou}"] for row in rows) for iou in (50, 10)}
    return {"recall": fmean(row["found_50"] for row in rows), **hidden}
