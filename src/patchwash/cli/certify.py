"""`patchwash certify`."""

from typing import Annotated, Any, get_args

import typer

from patchwash.cli import options
from patchwash.cli.certify_run import Output, Run
from patchwash.cli.console import format_share, printable

app = typer.Typer(no_args_is_help=True, help="Prove how accurate a model stays under any attack.")

_SLOW_BATCH, _BATCH = 8, 128


@app.command()
def patch_cleanser(
    model: options.Model,
    data: options.Data,
    patch_size: options.PatchSize = 32,
    patch_count: Annotated[int, typer.Option(min=1, max=2, help="How many patches at once.")] = 1,
    masks_per_side: Annotated[
        int | None,
        typer.Option(
            min=1, help="Masks along each side; by default 6 for one patch and 4 for two."
        ),
    ] = None,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Certify against square patches, by double masking."""
    run = Run(model, data, limit, output, overwrite, device)
    from patchwash.certify import PatchCleanser
    from patchwash.certify.certificate import votes

    classifier = run.classifier
    defense = PatchCleanser(
        classifier, patch_size, masks_per_side=masks_per_side, patch_count=patch_count
    )

    def columns(images: Any, labels: Any) -> dict[str, Any]:
        result = defense.certify(images, labels)
        return {"undefended": votes(run.logits(images)), **vars(result)}

    run.certify(
        columns,
        _SLOW_BATCH,
        method="patch-cleanser",
        patch_size=patch_size,
        patch_count=patch_count,
        masks_per_side=defense.masks_per_side,
        mask_color=defense.mask_color,
    )
    threat = "one upright square patch" if patch_count == 1 else "two upright square patches"
    run.report("PatchCleanser", f"{threat} of up to {patch_size} px")


@app.command()
def ibp(
    model: options.Model,
    data: options.Data,
    eps: options.UsualEps = None,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Certify against a small change to every pixel, by interval bounds."""
    run = Run(model, data, limit, output, overwrite, device)
    from patchwash.certify.graph import Graph
    from patchwash.certify.intervals import certify_graph

    eps, graph = run.budget(eps, "linf"), Graph(run.classifier, run.shape)

    def columns(images: Any, labels: Any) -> dict[str, Any]:
        return vars(certify_graph(graph, images, labels, eps))

    run.certify(columns, _BATCH, method="ibp", norm="linf", eps=eps)
    run.report("IBP", f"L-infinity {eps:g}")


@app.command()
def exact(
    model: options.Model,
    data: options.Data,
    eps: options.UsualEps = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds for each hard image.")] = 60,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Prove or refute each image's robustness, for a small ReLU network."""
    run = Run(model, data, limit, output, overwrite, device)
    from patchwash.certify.graph import Graph
    from patchwash.certify.verification import Verdict, Verifier

    eps = run.budget(eps, "linf")
    verify = Verifier(Graph(run.classifier, run.shape), eps, timeout)

    def columns(images: Any, labels: Any) -> dict[str, Any]:
        found = verify(images, labels)
        return {
            "prediction": found.prediction,
            "certified": found.certified,
            "verdict": found.verdicts,
        }

    run.certify(columns, _SLOW_BATCH, method="exact", norm="linf", eps=eps, timeout=timeout)
    counts = {name: sum(row["verdict"] == name for row in run.rows) for name in get_args(Verdict)}
    run.report("Exact verification", f"L-infinity {eps:g}", verdicts=counts)
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


@app.command()
def lipschitz(
    model: options.Model,
    data: options.Data,
    eps: Annotated[
        float | None,
        options.eps_option("In L2, by default 3; under 64 px, 0.5 in colour and 1.5 in grey."),
    ] = None,
    limit: options.Limit = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Bound each layer's Lipschitz constant, and certify an L2 radius for each image."""
    run = Run(model, data, limit, output, overwrite, device)
    from patchwash import certify

    eps, bounds = run.budget(eps, "l2"), certify.lipschitz(run.classifier, run.shape)

    def columns(images: Any, labels: Any) -> dict[str, Any]:
        found = bounds.on(images, labels)
        certified = found.radius > eps
        return {"prediction": found.prediction, "certified": certified, "radius": found.radius}

    run.certify(columns, _BATCH, method="lipschitz", norm="l2", eps=eps)
    layers = [layer._asdict() for layer in bounds.layers]
    findings = {"overall": bounds.overall, "layers": layers, "curve": run.curve(eps)}
    run.report("Lipschitz bounds", f"L2 {eps:g}", **findings)
    print("", *map(printable, str(bounds).splitlines()), sep="\n")


@app.command()
def pixel_dp(
    model: options.Model,
    data: options.Data,
    eps: Annotated[
        float | None,
        options.eps_option("The length of the whole change; by default the noise's deviation."),
    ] = None,
    norm: Annotated[
        str | None, typer.Option(help="l2 or l1; by default l2, or l1 for Laplace noise.")
    ] = None,
    draws: Annotated[
        int, typer.Option(min=1, help="Noisy passes for each image. More certify further.")
    ] = 1000,
    confidence: Annotated[float, typer.Option(help="Of each image's certificate.")] = 0.999,
    limit: options.Limit = None,
    seed: options.Seed = 0,
    output: Output = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Certify a radius for each image, for a model from `train pixel-dp`."""
    run = Run(model, data, limit, output, overwrite, device)
    from patchwash import certify
    from patchwash.audit.intervals import share
    from patchwash.certify.noise_radius import as_pixel_dp, parse_order
    from patchwash.models.nets.pixel_dp import NOISES

    noisy = as_pixel_dp(run.classifier)
    order = parse_order(norm or NOISES[noisy.noise])
    budget = noisy.std if eps is None else eps
    settings: dict[str, Any] = {"norm": f"l{order}", "draws": draws, "confidence": confidence}

    def columns(images: Any, labels: Any) -> dict[str, Any]:
        # Fresh noise for each batch, or their errors would go together.
        fresh = seed + len(run.rows)
        return vars(certify.pixel_dp(noisy, images, labels, budget, seed=fresh, **settings))

    details = {"eps": budget, **settings, "seed": seed, "noise": noisy.settings()}
    run.certify(columns, _SLOW_BATCH, method="pixel-dp", **details)
    run.report("PixelDP", f"L{order} {budget:g}", curve=run.curve(budget))
    print(format_share("abstained", share(row["prediction"] < 0 for row in run.rows)))
