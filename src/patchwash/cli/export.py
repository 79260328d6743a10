"""`patchwash export`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.cli import options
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
) -> None:
    """Write the whole cleaner as one ONNX graph, for any batch and image size."""
    options.check_output(output, overwrite)
    check_extra("onnx", "export")
    from patchwash.clean.cleaner import Cleaner
    from patchwash.data.atomic import write_atomically
    from patchwash.export.graph import to_onnx

    cleaner = Cleaner(
        method,
        filler=filler,
        block=block,
        sensitivity=sensitivity,
        weights=weights,
        filler_weights=filler_weights,
    )
    content = to_onnx(cleaner).SerializeToString()
    write_atomically(output, content)
    print(f"wrote {output} ({len(content) / 1000:,.0f} kB)")
