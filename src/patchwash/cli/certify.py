"""`patchwash certify`."""

from typing import Annotated, Any, get_args

import typer

from patchwash.cli import options
from patchwash.cli.certify_run import Output, Run
from patchwash.cli.console import printable

app = typer.Typer(no_args_is_help=True, help="Prove how accurate a model stays under any attack.")

_PixelEps = Annotated[float, options.eps_option("The most that any pixel may change.")]
_SLOW_BATCH, _BATCH = 8, 128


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
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Certify against square patches, by double masking."""
    run = Run(model, data, limit, output, overwrite)
    from patchwash.certify import PatchCleanser
    from patchwash.certify.certificate import votes

    classifier = run.classifier
    defense = PatchCleanser(classifier, patch_size, masks_per_side=masks_per_side, patches=patches)

    def method(images: Any, labels: Any) -> dict[str, Any]:
        result = defense.certify(images, labels)
        return {"undefended": votes(classifier(images)), **vars(result)}

    run.certify(method, _SLOW_BATCH)
    threat = "one upright square patch" if patches == 1 else "two upright square patches"
    run.report(
        "patch-cleanser",
        "PatchCleanser",
        f"{threat} of up to {patch_size} px",
        patch_size=patch_size,
        patches=patches,
        masks_per_side=defense.masks_per_side,
        mask_color=defense.mask_color,
    )


@app.command()
def ibp(
    model: options.Model,
    data: options.Data,
    eps: _PixelEps = 0.1,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Certify against a small change to every pixel, by interval bounds."""
    run = Run(model, data, limit, output, overwrite)
    from patchwash import certify

    run.certify(lambda x, labels: vars(certify.ibp(run.classifier, x, labels, eps)), _BATCH)
    run.report("ibp", "IBP", f"L-infinity {eps:g}", norm="linf", eps=eps)


@app.command()
def exact(
    model: options.Model,
    data: options.Data,
    eps: _PixelEps = 0.1,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds for each hard image.")] = 60,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Prove or refute each image's robustness, for a small ReLU network."""
    run = Run(model, data, limit, output, overwrite)
    from patchwash import certify
    from patchwash.certify.verification import Verdict

    def method(images: Any, labels: Any) -> dict[str, Any]:
        found = certify.exact(run.classifier, images, labels, eps, timeout=timeout)
        return {
            "prediction": found.prediction,
            "certified": found.certified,
            "verdict": found.verdicts,
        }

    run.certify(method, _SLOW_BATCH)
    counts = {name: sum(row["verdict"] == name for row in run.rows) for name in get_args(Verdict)}
    details = {"norm": "linf", "eps": eps, "timeout": timeout, "verdicts": counts}
    run.report("exact", "Exact verification", f"L-infinity {eps:g}", **details)
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


@app.command()
def lipschitz(
    model: options.Model,
    data: options.Data,
    eps: Annotated[float, options.eps_option("The L2 length of the whole change.")] = 0.1,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Bound each layer's Lipschitz constant, and certify an L2 radius for each image."""
    run = Run(model, data, limit, output, overwrite)
    from patchwash import certify

    bounds: Any = None

    def method(images: Any, labels: Any) -> dict[str, Any]:
        nonlocal bounds
        bounds = bounds or certify.lipschitz(run.classifier, images.shape[1:])
        found = bounds.on(images, labels)
        certified = found.radius > eps
        return {"prediction": found.prediction, "certified": certified, "radius": found.radius}

    run.certify(method, _BATCH)
    layers = [layer._asdict() for layer in bounds.layers]
    details = {"norm": "l2", "eps": eps, "overall": bounds.overall, "layers": layers}
    run.report("lipschitz", "Lipschitz bounds", f"L2 {eps:g}", **details)
    print("", *map(printable, str(bounds).splitlines()), sep="\n")
