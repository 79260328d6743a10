"""`patchwash attack` with a pattern that is worn flat on the objects' boxes."""

from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.attack_models import load_sized
from patchwash.cli.attack_options import Detectors, Label, Output, PrintSize
from patchwash.cli.attack_output import Destination
from patchwash.cli.console import format_share, print_note
from patchwash.cli.pattern_options import library_settings

ExportSize = Annotated[
    str | None, typer.Option(help="Also write patch-texture.png: its long side, or WIDTHxHEIGHT.")
]


def attack_flat(
    method: str,
    model: Detectors,
    data: Annotated[Path, typer.Option(help="Photos with COCO JSON, YOLO text or no labels.")],
    output: Output,
    label: Label = "person",
    size: Annotated[
        int, typer.Option(min=32, help="The side of each object's crop, as the detector sees it.")
    ] = 256,
    export_size: ExportSize = None,
    print_size: PrintSize = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    **given: Any,
) -> None:
    files = {name: path for name, path in given.items() if isinstance(path, Path)}
    destination = Destination(output, [data, *files.values()], overwrite)
    exported = None if export_size is None else options.parse_size("--export-size", export_size)

    from patchwash.attacks.detector_files import attack_photos
    from patchwash.attacks.detector_patches import Plan
    from patchwash.attacks.detector_victim import DetectorVictim
    from patchwash.data.boxed import load_boxed
    from patchwash.models.hardware import pick_device

    where = pick_device(device)
    plan = Plan.of(method, **library_settings(given, where))
    photos = load_boxed(data).first(limit)
    detectors = [load_sized(name, size, method).to(where) for name in model]
    victim = DetectorVictim(detectors, label, plan.search.defense)
    recipe: dict[str, Any] = {"attack": method, "models": model, "data": data.name, "seed": seed}
    recipe |= {"class": victim.class_name, "size": size, "defense": given.get("defense")}
    recipe |= plan.describe() | {name: path.name for name, path in files.items()}
    depends_on = [exported, [path.name for path in photos.paths]]
    with destination.run(victim, where, recipe, depends_on, print_size) as run:
        results = attack_photos(run, plan, photos, exported)
    _print_summary(results)


def _print_summary(results: dict[str, Any]) -> None:
    from patchwash.audit.intervals import share

    recipe, rows = results["recipe"], results["objects"]
    if results["too_small"]:
        print_note(f"{results['too_small']} objects were too small to use")
    print(f"{recipe['attack']} on {len(rows)} held-out objects of the class {recipe['class']!r}")
    for kind in ("clean", "random", "attacked"):
        print(format_share(f"recall, {kind}", share(row[kind]["found_50"] for row in rows)))
    for iou in (50, 10):
        hidden = share(not row["attacked"][f"found_{iou}"] for row in rows)
        print(format_share(f"hidden at IoU {iou / 100}", hidden))
    if results["attacked"]["recall"]:
        print("what survives one attack is not shown to be robust: run `patchwash audit`")
