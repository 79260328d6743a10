"""`patchwash export`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.cli import options
from patchwash.cli.console import printable
from patchwash.errors import check_extra


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to write.")],
    method: options.Method = DEFAULT_METHOD,
    filler: options.Filler = None,
    block: options.Block = None,
    sensitivity: options.Sensitivity = None,
    weights: options.Weights = None,
    filler_weights: options.FillerWeights = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Write the whole cleaner as one ONNX graph, for any batch and image size.

    The graph is the same for every --device, which runs the cleaner that it is checked against.
    """
    options.check_output(output, overwrite)
    check_extra("onnx", "export")
    from patchwash.clean.cleaner import Cleaner
    from patchwash.data.atomic import write_atomically
    from patchwash.export.check import check_graph
    from patchwash.export.graph import to_onnx
    from patchwash.models.hardware import pick_device

    cleaner = Cleaner(
        method,
        filler=filler,
        block=block,
        sensitivity=sensitivity,
        weights=weights,
        filler_weights=filler_weights,
    ).to(where := pick_device(device))
    content = to_onnx(cleaner).SerializeToString()
    agreement = check_graph(content, cleaner)
    write_atomically(output, content)
    print(printable(f"wrote {output} ({len(content) / 1000:,.0f} kB)"))
    print(f"it agrees with PyTorch on {where} in {agreement:.1%} of a trial picture")
