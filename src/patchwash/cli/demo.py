"""`patchwash demo`."""

from pathlib import Path
from typing import Annotated

import typer

from patchwash.data.atomic import atomic_path


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the pictures.")
    ] = Path("patchwash-demo"),
) -> None:
    """Fool ResNet-18 with a patch on real photos, then clean it off. Downloads the model once."""
    from rich.console import Console
    from rich.table import Table

    from patchwash.audit.demo import STAGES, draw_demo, run_demo
    from patchwash.images import to_picture

    scenes = run_demo()
    table = Table("", *STAGES, title="What ResNet-18 sees")
    for scene in scenes:
        table.add_row(scene.name, *scene.answers)
        with atomic_path(output / "patched" / f"{scene.name}.png") as partial:
            to_picture(scene.images[1]).save(partial, "PNG")
    with atomic_path(output / "demo.png") as partial:
        draw_demo(scenes).savefig(partial, format="png", dpi=100)
    Console().print(table)
    print(f"The picture is {output / 'demo.png'}.")
    print(f"Next, try: patchwash clean {output / 'patched'} -o {output / 'cleaned'}")
