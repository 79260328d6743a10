"""`patchwash attack eot-3d`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.attack_models import load_for_attack
from patchwash.cli.attack_options import Backgrounds, Classifiers, Output
from patchwash.cli.attack_output import IN_3D, Destination
from patchwash.cli.attack_table import whole_levels
from patchwash.cli.console import format_share, printable
from patchwash.cli.pattern_options import settings_in_3d
from patchwash.cli.render import Materials, TextureFile, chosen_meshes


def attack_mesh(
    method: str,
    model: Classifiers,
    output: Output,
    data: Backgrounds = None,
    mesh: Annotated[
        list[Path] | None,
        typer.Option(help="An OBJ file; by default the figure. Repeat it for several."),
    ] = None,
    texture: TextureFile = None,
    materials: Materials = True,
    label: Annotated[
        str | None,
        typer.Option("--class", help="The object's true class; by default the model's usual one."),
    ] = None,
    target: options.Target = None,
    eps: Annotated[float | None, options.eps_option("By default 48/255.")] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    **given: Any,
) -> None:
    eps = None if eps is None else whole_levels(eps)
    inputs = [*filter(None, [data, texture, given.get("printer")]), *(mesh or [])]
    destination = Destination(output, inputs, overwrite, IN_3D)

    from patchwash.attacks.job import check_finite
    from patchwash.attacks.mesh_files import attack_meshes
    from patchwash.attacks.victim import Victim
    from patchwash.data.pictures import find_pictures
    from patchwash.models.hardware import pick_device
    from patchwash.threats.repainted import Orbit

    check_finite(given)
    where = pick_device(device)
    settings: dict[str, Any] = settings_in_3d(given, where) | ({} if eps is None else {"eps": eps})
    ranges = {each.name: settings.pop(each.name) for each in fields(Orbit) if each.name in settings}
    settings |= {"orbit": Orbit(**ranges), "backgrounds": data, "seed": seed}
    meshes = chosen_meshes(mesh, materials, None, None, texture, None)
    models = [load_for_attack(name, method).to(where) for name in model]
    names = models[0].class_names
    settings["label"], settings["target"] = (options.class_index(c, names) for c in (label, target))
    recipe = {"attack": method, "models": model, "data": data and data.name} | given | ranges
    recipe |= {"meshes": [path.name for path in mesh or []], "texture": texture}
    recipe = {name: v.name if isinstance(v, Path) else v for name, v in recipe.items()}
    victim = Victim(models, settings.pop("defense", None))
    depends_on: list[Any] = [label, target, eps, seed, data and find_pictures(data)]
    depends_on += [each.texture.values for each in meshes]
    with destination.run(victim, where, recipe, depends_on) as run:
        results = attack_meshes(run, meshes, settings)
    _print_summary(results, names)


def _print_summary(results: dict[str, Any], names: list[str] | None) -> None:
    from patchwash.audit.intervals import share

    def named(index: int | None) -> str:
        if index is None:
            return "any other"
        return printable(f"{index} ({names[index]})" if names else str(index))

    views, recipe = results["views"], results["recipe"]
    aim = f"from class {named(recipe['label'])} to {named(recipe['target'])}"
    print(f"eot-3d in {len(views)} fresh views, {aim}")
    for kind in ("plain", "random", "attacked"):
        print(format_share(f"success, {kind}", share(view[kind] for view in views)))
    print(f"Lab distance of the textures: {results['lab_distance']:.1f}")
    if results["attacked"]["success"] < 1:
        print("what survives one attack is not shown to be robust")
