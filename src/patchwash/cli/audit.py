"""`patchwash audit`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.audit.presets import PRESETS
from patchwash.clean.choices import DEFAULT_METHOD, METHODS
from patchwash.cli import options
from patchwash.cli.console import print_error, printable, progress_bar


def audit(
    model: options.Model,
    data: options.Data,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for report.json and report.html.")
    ],
    defense: Annotated[
        list[str] | None,
        typer.Option(
            help=f"none, {', '.join(METHODS)}, patchcleanser or your module:attribute. "
            f"Repeat it for several. By default {DEFAULT_METHOD}."
        ),
    ] = None,
    preset: Annotated[str, typer.Option(help=f"How hard to try: {', '.join(PRESETS)}.")] = "quick",
    patches: Annotated[Path | None, typer.Option(help="A ready-made patch, or a folder.")] = None,
    patch_count: Annotated[
        int, typer.Option(min=1, help="Ready-made and random patches on each image.")
    ] = 1,
    patch_size: Annotated[
        int | None, typer.Option(min=1, help="Of trained patches; by default 50 px at 224 px.")
    ] = None,
    target: options.Target = None,
    top_k: Annotated[int, typer.Option(min=1)] = 3,
    limit: options.Limit = None,
    already_attacked: Annotated[
        bool, typer.Option("--already-attacked", help="Score photos of a print as they are.")
    ] = False,
    fail_under: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=100,
            help="Exit with 1 unless every defence keeps this worst-case accuracy (0.6, or 60) "
            "and passes its sanity checks.",
        ),
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure how patches hurt a model, and whether defences help. Resumes if repeated."""
    for name in ("report.json", "report.html"):
        options.check_output(output / name, overwrite)
    from patchwash.audit.run import run_audit
    from patchwash.models.load import load_classifier

    classifier = load_classifier(model)
    names = [name.strip() for each in defense or [DEFAULT_METHOD] for name in each.split(",")]
    with progress_bar("Preparing") as update:
        report = run_audit(
            classifier,
            data,
            {name: name for name in names},
            preset,
            patches=patches,
            patch_count=patch_count,
            patch_size=patch_size,
            target=options.class_index(target, classifier.class_names),
            top_k=top_k,
            limit=limit,
            already_attacked=already_attacked,
            seed=seed,
            output=output,
            on_progress=update,
        )
    for line in (*report["verdict"], f"Report: {output / 'report.html'}"):
        print(printable(line))
    if fail_under is not None:
        reasons = report.shortfalls(fail_under / 100 if fail_under > 1 else fail_under)
        for reason in reasons:
            print_error(reason)
        raise typer.Exit(bool(reasons))
