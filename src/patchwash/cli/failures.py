"""The line and the status for whatever stops a command. Only a bug keeps its traceback."""

import errno
from typing import NamedTuple

import typer

from patchwash.errors import PatchwashError, is_disk_full, lack_of_memory


class Failure(NamedTuple):
    line: str
    status: int = 1


def failure_of(error: BaseException) -> Failure | None:
    if isinstance(error, SystemExit | typer.Exit):
        # Typer and Rich turn these two into a silent exit.
        cause = error.__context__
        hidden = isinstance(cause, KeyboardInterrupt | BrokenPipeError | typer.Exit)
        return failure_of(cause) if cause and hidden else None
    if isinstance(error, KeyboardInterrupt):
        return Failure("interrupted", 130)
    if isinstance(error, BrokenPipeError):
        return Failure("the program that was reading the output has closed it", 141)
    if isinstance(error, OSError):
        return Failure(_describe(error))
    if isinstance(error, PatchwashError):
        return Failure(str(error))
    if lack := lack_of_memory(error):
        return Failure(lack)
    # A library may raise an error of its own while Ctrl-C or a full disk unwinds it.
    if (cause := error.__context__) and (
        isinstance(cause, KeyboardInterrupt) or is_disk_full(cause)
    ):
        return failure_of(cause)
    return None


def _describe(error: OSError) -> str:
    if is_disk_full(error) or error.errno == errno.EFBIG:
        return f"cannot write {error.filename or 'the output'}: {error.strerror}"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
