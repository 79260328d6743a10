"""`patchwash attack`."""

import re
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.clean.choices import METHODS
from patchwash.cli import options
from patchwash.cli.console import format_share, progress_bar
from patchwash.errors import PatchwashError, check_choice

_SHAPE = ("patch_size", "patches", "shape", "smooth", "print_size")
_POSE = ("rotation", "shift", "camera")
_DESCENT = ("steps", "tv_weight", "print_weight", "palette", "stealth", *_SHAPE, *_POSE)
#: Each attack with the options that it takes.
_ATTACKS = {
    "paste": ("patch", "copies", "print_size", *_POSE),
    "lavan": _DESCENT,
    "universal-patch": ("batch_size", *_DESCENT),
    "patch-search": ("queries", *_SHAPE),
    "eot-image": ("steps", "eps", "lab_weight"),
}


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=help)


def _parse_eps(text: str) -> float:
    """Whole 8-bit levels, so that saving stays inside the budget."""
    try:
        levels = int(Fraction(text) * 255 + Fraction(1, 8))  # 0.031 means 8/255
    except ZeroDivisionError as error:
        raise ValueError(text) from error
    if not 1 <= levels <= 255:
        raise typer.BadParameter("it must lie between 1/255 and 1: write 8/255, not 8")
    return levels / 255


def attack(
    method: Annotated[str, typer.Argument(help=f"{', '.join(_ATTACKS)}.")],
    model: Annotated[list[str], typer.Option(help=f"{options.MODEL_HELP} Repeat for an ensemble.")],
    data: options.Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the results.")],
    target: options.Target = None,
    defense: Annotated[
        str | None, typer.Option(help=f"Attack through {', '.join(METHODS)} or module:attribute.")
    ] = None,
    stealth: Annotated[float | None, _count("The weight of hiding from the defence.", 0)] = None,
    steps: Annotated[int | None, _count("By default 100, or 500 for a universal patch.")] = None,
    batch_size: Annotated[int | None, _count("Images in each step; by default 16.")] = None,
    queries: Annotated[int | None, _count("For each image; by default 1000.")] = None,
    patch: Annotated[Path | None, typer.Option(help="The picture to paste.")] = None,
    copies: Annotated[int | None, _count("How often to paste it.")] = None,
    patch_size: Annotated[int | None, _count("The side in pixels; by default 50.")] = None,
    patches: Annotated[int | None, _count("Split that area into this many patches.")] = None,
    shape: Annotated[
        str | None, typer.Option(help="square, round, or a picture that is white on the patch.")
    ] = None,
    smooth: Annotated[float | None, _count("The size of the finest detail, in pixels.")] = None,
    rotation: Annotated[float | None, _count("Degrees, either way.", 0)] = None,
    shift: Annotated[float | None, _count("From the centre, as a share of the side.", 0)] = None,
    camera: Annotated[
        bool | None,
        typer.Option("--camera", help="Add perspective, lighting, blur, noise and JPEG."),
    ] = None,
    tv_weight: Annotated[float | None, _count("The weight of smoothness.", 0)] = None,
    print_weight: Annotated[float | None, _count("The weight of printable colours.", 0)] = None,
    palette: Annotated[
        str | None, typer.Option(help="Your printer's colours, as in '#1a1a1a,#d43d2a'.")
    ] = None,
    print_size: Annotated[float | None, _count("Also write a PDF, this many mm long.")] = None,
    eps: Annotated[
        float | None, typer.Option(parser=_parse_eps, metavar="X", help="By default 16/255.")
    ] = None,
    lab_weight: Annotated[float | None, _count("The weight of the Lab distance.", 0)] = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Attack a model that you own or may test. Saves the images, patches and results.json."""
    tunable = {name for names in _ATTACKS.values() for name in names}
    given = {name: v for name, v in locals().items() if name in tunable and v is not None}
    method = method.lower().replace("_", "-")
    check_choice("attack", method, _ATTACKS)
    for name in given.keys() - set(_ATTACKS[method]):
        raise PatchwashError(f"--{name.replace('_', '-')} is not an option of the attack {method}")
    if method == "paste" and patch is None:
        raise PatchwashError("paste needs --patch FILE")
    earlier = _earlier_results(output, [data, *filter(None, [patch])], overwrite)

    from patchwash import attacks
    from patchwash.attacks.files import attack_files, save_patches, train_on_most
    from patchwash.attacks.recipe import PatchRecipe
    from patchwash.attacks.victim import Victim
    from patchwash.audit.defenses import defense_by_name
    from patchwash.audit.intervals import share
    from patchwash.data.patch_file import load_patch, save_printable
    from patchwash.models.fit import load_data_for
    from patchwash.models.load import load_classifier

    models = [load_classifier(name) for name in model]
    if method not in ("paste", "patch-search") and not all(m.differentiable for m in models):
        raise PatchwashError(f"{method} needs gradients: attack a black box with patch-search")
    victim = Victim(models, defense_by_name(defense) if defense else None)
    images = load_data_for(models[0], data, limit)
    victim.try_out(images[0][0][None], str(defense))
    keywords = _keywords(method, given)
    recipe: dict[str, Any] = {
        "attack": method,
        "models": model,
        "data": data.name,
        "defense": defense,
    }
    recipe |= {"target": options.class_index(target, models[0].class_names), "seed": seed}
    recipe |= {name: v if isinstance(v, int | float) else str(v) for name, v in given.items()}

    for path in earlier:
        path.unlink()
    with progress_bar("Attacking") as update:
        if method == "universal-patch":
            run = {
                "steps": keywords.pop("steps", 500),
                "batch_size": keywords.pop("batch_size", 16),
            }
            settings = PatchRecipe(**keywords)
            threat, trained, images = train_on_most(
                victim,
                images,
                settings,
                target=recipe["target"],
                seed=seed,
                on_progress=update,
                **run,
            )
            recipe |= run | settings.describe(threat)
            save_patches(output / "patch.png", trained, threat.outline, recipe, print_size)
            keywords = {"outline": threat.outline, "pose": threat.pose, "camera": threat.camera}
            keywords["patch"] = trained
        elif patch:
            stored = load_patch(patch)
            if target is None:
                recipe["target"] = stored.target
            keywords |= {"patch": stored.colours, "outline": stored.outline}
            if print_size:
                save_printable(
                    output / "patch.pdf", stored.colours[None], stored.outline, print_size
                )
        pasting = "patch" in keywords
        function = getattr(attacks, "paste_patch" if pasting else method.replace("-", "_"))
        rows = attack_files(
            partial(function, **keywords),
            victim,
            images,
            output,
            recipe,
            update,
            print_size,
            not pasting,
        )

    print(f"{method} on {len(rows)} {'held-out ' * (method == 'universal-patch')}images")
    stuck = sum(row["inconclusive"] for row in rows)
    if stuck:
        raise PatchwashError(
            f"the attack had no gradient or score to follow on {stuck} images (see results.json), "
            "so it says nothing of robustness: try patch-search, or the blocking step as --defense"
        )
    for label, outcomes in (
        ("clean accuracy", [row["clean_prediction"] == row["label"] for row in rows]),
        ("attacked accuracy", [row["prediction"] == row["label"] for row in rows]),
        ("success", [row["success"] for row in rows]),
    ):
        print(format_share(label, share(outcomes)))


def _earlier_results(output: Path, inputs: list[Path], overwrite: bool) -> list[Path]:
    """The files of an earlier run, which this one replaces. No other file is ever touched."""
    patterns = ("results.json", "patch*.png", "patch.pdf", "images/*", "patches/*")
    found = [path for pattern in patterns for path in output.glob(pattern)]
    ours = re.compile(r"results.json|labels.csv|(patch|\d{5,})(-\d+)?.(png|pdf)")
    taken = {path.resolve() for path in (*found, output, output / "images")}
    if taken & {path.resolve() for path in inputs} or not all(
        ours.fullmatch(p.name) for p in found
    ):
        raise PatchwashError(f"{output} holds inputs or other files of yours: choose a new folder")
    if found and not overwrite:
        raise PatchwashError(f"{output} holds earlier results: pass --overwrite to replace them")
    return found


def _keywords(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options as the Python functions take them."""
    from dataclasses import replace

    import torch
    from PIL import ImageColor

    from patchwash.attacks import Camera, Pose
    from patchwash.attacks.trained_patch import universal_pose
    from patchwash.data.patch_file import load_patch
    from patchwash.scene.pose import imagenet_patch_pose

    keywords = {k: v for k, v in given.items() if k not in (*_POSE, "print_size", "patch")}
    if given.keys() & set(_POSE):
        pose = {
            "paste": imagenet_patch_pose(given.get("copies", 1)),
            "universal-patch": universal_pose(given.get("patches", 1)),
        }.get(method, Pose())
        if given.get("camera"):
            keywords["camera"] = Camera()
            pose = replace(pose, scale=(0.8, 1.1), perspective=0.15, bilinear=True)
        keywords["pose"] = replace(
            pose, **{k: given[k] for k in ("rotation", "shift") if k in given}
        )
    if given.get("shape", "square") not in ("square", "round"):
        stencil = load_patch(Path(given["shape"]))
        opaque = bool(torch.all(stencil.outline == 1))
        keywords["shape"] = (stencil.colours.mean(0) if opaque else stencil.outline) > 0.5
    if "palette" in given:
        try:
            colours = [ImageColor.getrgb(name.strip()) for name in given["palette"].split(",")]
        except ValueError as error:
            raise PatchwashError(f"--palette: {error}") from error
        keywords["palette"] = tuple(tuple(v / 255 for v in colour[:3]) for colour in colours)
    return keywords
