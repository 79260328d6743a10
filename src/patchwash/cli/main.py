"""The `patchwash` command."""

import sys
import warnings
from typing import Annotated

import typer

from patchwash import __version__
from patchwash.allocator import keep_freed_memory
from patchwash.cli import attack, audit, certify, clean, demo, export, inspect, render, train
from patchwash.cli.console import print_error, print_note
from patchwash.errors import PatchwashError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(clean.clean)
app.command()(inspect.inspect)
app.command()(attack.attack)
app.command()(audit.audit)
app.command()(render.render)
app.command()(export.export)
app.add_typer(certify.app, name="certify")
app.add_typer(train.app, name="train")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"patchwash {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Remove adversarial patches from images and video, and audit models and defences."""


def main(arguments: list[str] | None = None) -> None:
    keep_freed_memory()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_note(f"warning: {message}")
            app(arguments, prog_name="patchwash")
    except (PatchwashError, OSError) as error:
        print_error(str(error))
        sys.exit(1)
