"""The `patchwash` command."""

import os
import sys
import warnings
from functools import partial
from typing import Annotated

import typer

from patchwash.allocator import keep_freed_memory
from patchwash.cli import attack, audit, certify, clean, demo, export, inspect, render, train
from patchwash.cli.attack_routes import ROUTES
from patchwash.cli.console import print_error, print_note
from patchwash.cli.failures import failure_of
from patchwash.cli.pattern_options import with_options
from patchwash.spelling import usual_spelling
from patchwash.version import __version__

_new_app = partial(
    typer.Typer,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": usual_spelling,
    },
)
app = _new_app(no_args_is_help=True)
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


def _run(arguments: list[str]) -> None:
    match [usual_spelling(word) for word in arguments[:2]]:
        case ["attack", method] if method in ROUTES:
            function, groups, summary = ROUTES[method]
            routed = _new_app()
            routed.command(
                help=f"{summary} For models that you own or may test.",
                context_settings=app.info.context_settings,
            )(with_options(function, method, *groups))
            routed(arguments[2:], prog_name=f"patchwash attack {method}")
        case _:
            app(arguments, prog_name="patchwash")


def main(arguments: list[str] | None = None) -> None:
    keep_freed_memory()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_note(f"warning: {message}")
            try:
                _run(sys.argv[1:] if arguments is None else arguments)
            except SystemExit:  # how every command ends
                sys.stdout.flush()  # results that cannot be delivered are a failure
                raise
    except BaseException as error:
        if not (failure := failure_of(error)):
            raise
        print_error(failure.line)
        _drop_unwritable_output()
        sys.exit(failure.status)


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
