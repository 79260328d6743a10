"""`patchwash certify`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.console import format_share, progress_bar
from patchwash.data.atomic import write_atomically

app = typer.Typer(no_args_is_help=True, help="Prove how accurate a model stays under any attack.")

_FORMAT_VERSION = 1
_BATCH = 8


@app.command("patch-cleanser")
@app.command("patchcleanser", hidden=True)
@app.command("patch_cleanser", hidden=True)
def patch_cleanser(
    model: options.Model,
    data: options.Data,
    patch_size: Annotated[
        int, typer.Option(min=1, help="The patch's side, in pixels of the model's input.")
    ] = 32,
    patches: Annotated[int, typer.Option(min=1, max=2, help="How many patches at once.")] = 1,
    masks_per_side: Annotated[
        int | None, typer.Option(min=1, help="By default 6 for one patch and 4 for two.")
    ] = None,
    limit: options.Limit = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write each image's result as JSON.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Certify against square patches, by double masking."""
    if output:
        options.check_output(output, overwrite)
    import torch
    from torch.utils.data import DataLoader

    from patchwash.audit.intervals import share
    from patchwash.certify import PatchCleanser
    from patchwash.certify.certificate import votes
    from patchwash.models.fit import load_data_for
    from patchwash.models.load import load_classifier

    classifier = load_classifier(model)
    defense = PatchCleanser(classifier, patch_size, masks_per_side=masks_per_side, patches=patches)
    dataset = load_data_for(classifier, data, limit)
    names = iter(dataset.names)
    rows: list[dict[str, Any]] = []
    with progress_bar("Certifying", len(dataset)) as update, torch.no_grad():
        for images, labels in DataLoader(dataset, _BATCH):
            result = defense.certify(images, labels)
            columns = labels, votes(classifier(images)), result.prediction, result.certified
            for values in zip(*(column.tolist() for column in columns), strict=True):
                keys = "label", "undefended", "prediction", "certified"
                rows.append({"name": next(names), **dict(zip(keys, values, strict=True))})
            update(len(rows))

    accuracy = {
        "clean": share([row["undefended"] == row["label"] for row in rows]),
        "defended": share([row["prediction"] == row["label"] for row in rows]),
        "certified": share([row["certified"] for row in rows]),
    }
    threat = "one upright square patch" if patches == 1 else "two upright square patches"
    print(f"PatchCleanser on {len(rows)} images, against {threat} of up to {patch_size} px")
    for name, figure in accuracy.items():
        print(format_share(f"{name} accuracy", figure))
    if output:
        report = {
            "format_version": _FORMAT_VERSION,
            "method": "patch-cleanser",
            "model": model,
            "data": str(data),
            "patch_size": patch_size,
            "patches": patches,
            "masks_per_side": defense.masks_per_side,
            "mask_color": defense.mask_color,
            "accuracy": accuracy,
            "images": rows,
        }
        write_atomically(output, json.dumps(report, indent=2).encode())
