"""`patchwash attack` with a pattern that is worn flat on the objects' boxes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.attack_output import earlier_results
from patchwash.cli.console import format_share, print_note, progress_bar
from patchwash.cli.pattern_options import library_settings
from patchwash.errors import PatchwashError

if TYPE_CHECKING:
    from patchwash.models.detector import Detector

Detectors = Annotated[
    list[str],
    typer.Option(
        help="A detector: a Hugging Face name, torchvision/NAME, file.py:attribute, or a "
        "file.safetensors from `patchwash train detector`. Repeat for an ensemble."
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="A new folder for the results.")]
Label = Annotated[str, typer.Option("--class", help="The class to hide, by name or index.")]
ExportSize = Annotated[
    str | None, typer.Option(help="Also write patch-texture.png: its long side, or WIDTHxHEIGHT.")
]
PrintSize = Annotated[
    float | None, typer.Option(min=1, max=5000, help="Also write a PDF, this many mm long.")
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
    overwrite: options.Overwrite = False,
    **given: Any,
) -> None:
    files = {name: path for name, path in given.items() if isinstance(path, Path)}
    earlier = earlier_results(output, [data, *files.values()], overwrite)
    exported = None if export_size is None else options.parse_size("--export-size", export_size)

    from patchwash.attacks.detector_files import attack_photos
    from patchwash.attacks.detector_patches import Plan
    from patchwash.attacks.detector_victim import DetectorVictim
    from patchwash.attacks.files import Run
    from patchwash.data.boxed import load_boxed

    plan = Plan.of(method, **library_settings(given))
    photos = load_boxed(data).first(limit)
    detectors = [load_sized(name, size, method) for name in model]
    victim = DetectorVictim(detectors, label, plan.search.defense)
    recipe: dict[str, Any] = {"attack": method, "models": model, "data": data.name, "seed": seed}
    recipe |= {"class": victim.class_name, "size": size, "defense": given.get("defense")}
    recipe |= plan.describe() | {name: path.name for name, path in files.items()}
    with progress_bar("Reading") as update:
        run = Run(victim, output, recipe, earlier, print_size, update)
        results = attack_photos(run, plan, photos, exported)
    _print_summary(results)


def load_sized(name: str, size: int, method: str, instead: str = "universal-patch") -> "Detector":
    """The detector, seeing `size` pixels unless it chooses for itself."""
    from patchwash.models.load import WEIGHT_FILES
    from patchwash.models.load_detector import is_detector, load_detector

    try:
        detector = load_detector(name)
    except PatchwashError as error:
        if name.lower().endswith((".py", *WEIGHT_FILES)) or is_detector(name):
            raise
        raise PatchwashError(
            f"{method} needs an object detector, and {name} does not open as one: "
            f"attack a classifier with {instead}"
        ) from error
    return load_detector(detector, size) if hasattr(detector, "size") else detector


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
