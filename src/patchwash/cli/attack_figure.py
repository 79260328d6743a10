"""`patchwash attack` with a garment or a logo that the built-in figure wears."""

from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.attack_models import load_sized
from patchwash.cli.attack_options import Backgrounds, Detectors, Label, Output
from patchwash.cli.attack_output import IN_3D, Destination
from patchwash.cli.console import format_share
from patchwash.cli.pattern_options import settings_in_3d


def attack_figure(
    method: str,
    model: Detectors,
    output: Output,
    data: Backgrounds = None,
    label: Label = "person",
    size: Annotated[
        int, typer.Option(min=32, help="The side of each picture, as the detector sees it.")
    ] = 256,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    **given: Any,
) -> None:
    files = {name: path for name, path in given.items() if isinstance(path, Path)}
    inputs = [*filter(None, [data]), *files.values(), Path(given.get("shape", "square"))]
    destination = Destination(output, inputs, overwrite, IN_3D)

    from patchwash.attacks import garment_files, garments
    from patchwash.attacks.detector_victim import DetectorVictim
    from patchwash.data.pictures import find_pictures
    from patchwash.models.hardware import pick_device

    where = pick_device(device)
    settings: dict[str, Any] = settings_in_3d(given, where) | {"size": size, "seed": seed}
    detectors = [load_sized(name, size, method, "eot-3d").to(where) for name in model]
    victim = DetectorVictim(detectors, label, settings.get("defense"))
    recipe = {"attack": method, "models": model, "data": data and data.name}
    recipe |= {"class": victim.class_name, "defense": given.get("defense")}
    recipe |= {name: path.name for name, path in files.items()}
    attack = getattr(garments, method.replace("-", "_"))
    depends_on = [sorted(given.items()), size, seed, data and find_pictures(data)]
    with destination.run(victim, where, recipe, depends_on) as run:
        results = garment_files.attack_figure(run, attack, data, settings)
    _print_summary(results)


def _print_summary(results: dict[str, Any]) -> None:
    from patchwash.attacks.garment_recall import LEAST_RECALL
    from patchwash.audit.intervals import share

    views = results["views"]
    groups = {f"{results['recipe']['attack']} in {len(views)} held-out views": views}
    if 0 < len(facing := [view for view in views if view["facing"]]) < len(views):
        groups[f"in the {len(facing)} of them that face the print"] = facing
    for title, rows in groups.items():
        print(title)
        for kind in ("plain", "random", "attacked"):
            print(format_share(f"recall, {kind}", share(row[kind]["found_50"] for row in rows)))
        hidden = share(not row["attacked"]["found_10"] for row in rows)
        print(format_share("hidden at IoU 0.1", hidden))
    if min(results[kind]["recall"] for kind in ("plain", "random")) < LEAST_RECALL:
        print("the figure is often missed in plain or random clothes, so success means little")
    if results["attacked"]["recall"]:
        print(
            "what survives one attack is not shown to be robust: "
            "run `patchwash audit --threat garment`"
        )
