"""`patchwash audit`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.audit.presets import PRESETS
from patchwash.audit.report import FILES
from patchwash.clean.choices import DEFAULT_METHOD, METHODS
from patchwash.cli import options
from patchwash.cli.console import print_error, printable, progress_bar
from patchwash.cli.ray_option import Ray


def audit(
    model: Annotated[str, typer.Option(help=f"A classifier or a detector: {options.MODEL_HELP}")],
    data: Annotated[
        Path,
        typer.Option(
            help=f"{options.DATA_HELP} For a detector, photos with COCO JSON, YOLO text or "
            "no labels."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for report.json and report.html.")
    ],
    defense: Annotated[
        list[str] | None,
        typer.Option(
            help=f"none, {', '.join(METHODS)}, guard, patch-cleanser, your module:attribute, a "
            "hardened model.safetensors, or layers such as learned+model.safetensors. Repeat it "
            f"for several. By default {DEFAULT_METHOD} against patches, and otherwise none."
        ),
    ] = None,
    threat: Annotated[
        str, typer.Option(help="patch; linf, l2 or l0 for a classifier; garment for a detector.")
    ] = "patch",
    eps: options.UsualEps = None,
    transfer: Annotated[
        list[str] | None,
        typer.Option(help="Another model for the transfer matrix. Repeat it for several."),
    ] = None,
    universal: Annotated[
        bool, typer.Option("--universal", help="Also train a universal perturbation.")
    ] = False,
    certify: Annotated[
        str | None, typer.Option(help="Also certify, by ibp, exact, lipschitz or pixel-dp.")
    ] = None,
    flag: Annotated[
        list[Path] | None, typer.Option(help="A file from `train flag`. Repeat it for several.")
    ] = None,
    vae: Annotated[
        Path | None, typer.Option(help="A file from `train vae`, for angles to the manifold.")
    ] = None,
    preset: Annotated[str, typer.Option(help=f"How hard to try: {', '.join(PRESETS)}.")] = "quick",
    patches: Annotated[
        Path | None, typer.Option(help="A ready-made patch or garment, or a folder.")
    ] = None,
    patch_count: Annotated[
        int, typer.Option(min=1, help="Ready-made and random patches on each image.")
    ] = 1,
    patch_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="A trained patch's side in pixels; by default 50 in an image of 224."
        ),
    ] = None,
    target: options.Target = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=1, help="Also count a label among this many best; by default 3."),
    ] = None,
    label: Annotated[
        str | None,
        typer.Option("--class", help="Detectors: the class to hide; by default person."),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            min=32,
            help="Detectors: the short side that the network sees. By default its own, but "
            "256 for a library's detector in the quick preset.",
        ),
    ] = None,
    scale: Annotated[
        float | None,
        typer.Option(help="Detectors: a patch's side over its box's diagonal; by default 0.25."),
    ] = None,
    limit: options.Limit = None,
    already_attacked: Annotated[
        bool, typer.Option("--already-attacked", help="Score photos of a print as they are.")
    ] = False,
    fail_under: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=100,
            help="Exit with 1 unless every defence keeps this worst-case accuracy or recall (0.6, "
            "or 60) and passes its sanity checks.",
        ),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    ray: Ray = None,
) -> None:
    """Measure how attacks hurt a model, and whether defences help. Resumes if repeated."""
    for name in FILES:
        options.check_output(output / name, overwrite)
    from patchwash.audit.on_ray import audit_on_ray
    from patchwash.audit.run import run_audit
    from patchwash.models.detectors.load_detector import load_model
    from patchwash.models.hardware import pick_device
    from patchwash.models.load import load_classifier

    names = [name.strip() for each in defense or () for name in each.split(",")]

    def load(device: Any) -> Callable[..., Any]:
        """Each Ray worker calls this too, and so loads its own models."""
        audited = load_model(model)
        others = {name: load_classifier(name).to(device) for name in transfer or ()}
        return partial(
            run_audit,
            audited.to(device),
            data,
            {name: name for name in names} or None,
            preset,
            threat=threat,
            eps=eps,
            transfer=others or None,
            universal=universal,
            certify=certify,
            flags={str(path): path for path in flag} if flag else None,
            vae=vae,
            patches=patches,
            patch_count=patch_count,
            patch_size=patch_size,
            target=options.class_index(target, audited.class_names),
            top_k=top_k,
            limit=limit,
            already_attacked=already_attacked,
            label=label,
            size=size,
            scale=scale,
            seed=seed,
            output=output,
        )

    chosen = pick_device(device)
    run = partial(audit_on_ray, ray, load, chosen) if ray else load(chosen)
    with progress_bar("Preparing") as update:
        report = run(on_progress=update)
    for line in (*report["verdict"], f"Report: {output / 'report.html'}"):
        print(printable(line))
    if fail_under is not None:
        reasons = report.shortfalls(fail_under / 100 if fail_under > 1 else fail_under)
        for reason in reasons:
            print_error(reason)
        raise typer.Exit(bool(reasons))
