"""`patchwash demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from patchwash.cli import options
from patchwash.cli.console import printable


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the pictures.")
    ] = Path("patchwash-demo"),
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Fool ResNet-18 with a patch on real photos, then clean it off. Downloads the model once."""
    from rich.console import Console
    from rich.table import Table

    from patchwash.audit.demo import PHOTOS, STAGES, draw_demo, run_demo
    from patchwash.audit.demo_files import is_marked, save_marked
    from patchwash.images import to_picture
    from patchwash.models.hardware import pick_device

    picture, patched = output / "demo.png", output / "patched"
    for path in (picture, *(patched / f"{name}.png" for name in PHOTOS)):
        options.check_output(path, overwrite or is_marked(path))
    scenes = run_demo(pick_device(device))
    table = Table("", *STAGES, title="What ResNet-18 sees")
    for scene in scenes:
        table.add_row(scene.name, *scene.answers)
        save_marked(to_picture(scene.images[1]), patched / f"{scene.name}.png")
    save_marked(draw_demo(scenes), picture)
    Console().print(table)
    print(printable(f"The picture is {picture}."))
    command = ["patchwash", "clean", str(patched), "-o", str(output / "cleaned")]
    print(printable(f"Next, try: {shlex.join(command)}"))
