"""`patchwash attack`."""

import math
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from patchwash.cli import attack_options as shared
from patchwash.cli import options
from patchwash.cli.attack_models import load_defense, load_for_attack
from patchwash.cli.attack_output import Destination
from patchwash.cli.attack_routes import ROUTES
from patchwash.cli.attack_table import (
    ATTACKS,
    BY_LABELS,
    MINIMUM_NORM,
    keywords_for,
    needs_gradients,
)
from patchwash.cli.console import format_share
from patchwash.errors import PatchwashError, check_choice
from patchwash.spelling import usual_spelling

_METHOD_HELP = (
    f"Against classifiers: {', '.join(ATTACKS)}. Against object detectors or in 3D, with options "
    f"of their own (see `patchwash attack thys --help`): {', '.join(ROUTES)}."
)


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=help)


def attack(
    method: Annotated[str, typer.Argument(help=_METHOD_HELP)],
    model: shared.Classifiers,
    data: options.Data,
    output: shared.Output,
    target: options.Target = None,
    defense: shared.Defense = None,
    through: shared.Through = None,
    eot_samples: Annotated[int | None, _count("Draws of a random model in each step.")] = None,
    eps: options.UsualEps = None,
    norm: Annotated[
        str | None, typer.Option(help="Measure the change in linf, l2 or, for some, l0.")
    ] = None,
    stealth: shared.Stealth = None,
    disguise: Annotated[
        bool | None,
        typer.Option("--disguise", help="With --stealth, start as a photo instead of as grey."),
    ] = None,
    steps: Annotated[
        int | None, _count("Steps of the search; each attack has its default.")
    ] = None,
    step_size: shared.StepSize = None,
    restarts: Annotated[int | None, _count("Random starts; by default 1.")] = None,
    loss: Annotated[str | None, typer.Option(help="APGD's: ce or dlr.")] = None,
    kappa: Annotated[float | None, _count("The wrong class's lead, in logits.", 0)] = None,
    pixels: Annotated[int | None, _count("How many one-pixel may change.")] = None,
    source: Annotated[
        list[str] | None, typer.Option(help="The model to transfer from. Repeat for an ensemble.")
    ] = None,
    batch_size: Annotated[int | None, _count("Images in each step; by default 16.")] = None,
    queries: Annotated[int | None, _count("The most model passes for each image.")] = None,
    patch: Annotated[Path | None, typer.Option(help="The picture to paste.")] = None,
    patch_size: Annotated[int | None, _count(f"{options.PATCH_SIZE_HELP} By default 50.")] = None,
    patch_count: Annotated[
        int | None, _count("On each image: copies of --patch, or parts of --patch-size's area.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(help="square, round, or a picture that is white on the patch.")
    ] = None,
    smooth: Annotated[float | None, _count("The size of the finest detail, in pixels.")] = None,
    rotation: Annotated[
        float | None, typer.Option(min=0, max=180, help="Degrees, either way.")
    ] = None,
    shift: Annotated[float | None, _count("From the centre, as a share of the side.", 0)] = None,
    camera: Annotated[
        bool | None,
        typer.Option(help="Add perspective, lighting, blur, noise and JPEG."),
    ] = None,
    tv_weight: shared.TvWeight = None,
    print_weight: shared.PrintWeight = None,
    palette: shared.Palette = None,
    print_size: shared.PrintSize = None,
    lab_weight: Annotated[float | None, _count("The weight of the Lab distance.", 0)] = None,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Attack a model that you own or may test. Saves the images, patches and results.json."""
    tunable = {name for names in ATTACKS.values() for name in names}
    given = {name: v for name, v in locals().items() if name in tunable and v is not None}
    method = usual_spelling(method)
    check_choice("attack", method, [*ATTACKS, *ROUTES])
    if method in ROUTES:
        raise PatchwashError(f"name the method before its options: patchwash attack {method} ...")
    for name in given.keys() - set(ATTACKS[method]):
        raise PatchwashError(f"--{name.replace('_', '-')} is not an option of the attack {method}")
    for name, what in (("patch", "FILE"), ("source", "MODEL")):
        if name in ATTACKS[method] and name not in given:
            raise PatchwashError(f"{method} needs --{name} {what}")
    if method == "least-likely" and target:
        raise PatchwashError("least-likely chooses its own target: use bim for yours")
    destination = Destination(output, [data, *filter(None, [patch])], overwrite)

    from patchwash import attacks
    from patchwash.attacks.files import attack_files, start_for
    from patchwash.attacks.job import check_finite
    from patchwash.attacks.label_data import load_data_for_any
    from patchwash.attacks.oracle import Oracle
    from patchwash.attacks.shared_files import prepare_patch, prepare_universal
    from patchwash.attacks.victim import Victim
    from patchwash.models.hardware import pick_device

    check_finite(given)
    where = pick_device(device)
    models = [load_for_attack(name, method).to(where) for name in model]
    if needs_gradients(method) and not all(each.differentiable for each in models):
        raise PatchwashError(
            f"{method} needs gradients: attack a black box with square, boundary or patch-search"
        )
    guard = load_defense(defense, where)
    victim = Victim(models, guard, eot_samples=eot_samples)
    shared.check_something_to_pass(given, victim.defense)
    everything, oracle = load_data_for_any(models[0], data, where), Oracle(victim)
    images, sample = everything.first(limit), everything[0][0][None].to(where)
    oracle.try_out(
        sample, f"the model fails behind defence {defense!r}" if guard else "a model fails"
    )
    if oracle.class_count is None and method not in BY_LABELS:
        raise PatchwashError(f"the model gives only labels: attack it with {', '.join(BY_LABELS)}")
    keywords = keywords_for(method, given, sample.shape[1:])
    for name, net in zip(source or (), keywords.get("source", ()), strict=True):
        Victim(net.to(where)).try_out(sample, f"{name} fails on these images")
    recipe: dict[str, Any] = {
        "attack": method,
        "models": model,
        "data": data.name,
        "defense": defense,
    }
    recipe |= {"target": options.class_index(target, models[0].class_names), "seed": seed}
    recipe |= {name: str(v) if isinstance(v, Path) else v for name, v in given.items()}
    recipe |= {"eps": keywords["eps"]} if "eps" in keywords else {}

    # Each chunk of images is known by its content, but a training sees them all.
    trained_on = [images.names, images.labels] if method.startswith("universal") else []
    depends_on = [*trained_on, *keywords.get("source", ()), keywords.get("shape")]
    with destination.run(victim, where, recipe, depends_on, print_size) as run:
        if method == "boundary" and recipe["target"] is not None:
            keywords["starts"] = start_for(run, everything)
        if method.startswith("universal"):
            function, images = prepare_universal(run, images, keywords)
        elif patch:
            function = prepare_patch(run, patch, keywords)
        else:
            function = partial(getattr(attacks, method.replace("-", "_")), **keywords)
        rows = attack_files(function, run, images, method in ("lavan", "patch-search"))
    _print_summary(method, rows, recipe)


def _print_summary(method: str, rows: list[dict[str, Any]], recipe: dict[str, Any]) -> None:
    from patchwash.audit.intervals import share

    universal = method.startswith("universal")
    budget = f", eps {recipe['eps']:.4g}" if "eps" in recipe else ""
    print(f"{method} on {len(rows)} {'held-out ' * universal}images{budget}")
    stuck = sum(row["inconclusive"] for row in rows)
    if stuck:
        advice = "square, patch-search, or the blocking step as --defense"
        raise PatchwashError(
            f"the attack had no gradient or score to follow on {stuck} images (see results.json), "
            "so it says nothing of robustness: try "
            + (advice if needs_gradients(method) else "another of " + ", ".join(BY_LABELS))
        )
    aimed = [row for row in rows if row["label"] != recipe["target"]]
    if len(aimed) < len(rows):
        print(f"{len(rows) - len(aimed)} are of the target class, and do not count for success")
    figures = {
        "clean accuracy": [row["clean_prediction"] == row["label"] for row in rows],
        "attacked accuracy": [row["prediction"] == row["label"] for row in rows],
        "success": [row["success"] for row in aimed],
    }
    if method == "universal-perturbation" and recipe["target"] is None:
        figures["fooling rate"] = [row["prediction"] != row["clean_prediction"] for row in rows]
    if method in MINIMUM_NORM:
        del figures["attacked accuracy"]  # without a budget, every image can be fooled
    for label, outcomes in figures.items():
        if outcomes:
            print(format_share(label, share(outcomes)))
    if any(figures.get("attacked accuracy", ())):
        print("what survives one attack is not shown to be robust: run `patchwash audit`")
    if method in MINIMUM_NORM:
        distances = [row["distance"] or math.inf for row in aimed if row["distance"] != 0]
        if distances:
            print(f"median distance, where a change was needed: {median(distances):.4g}")
        if failed := distances.count(math.inf):
            print(f"nothing was found for {failed} images, which is no sign of robustness")
