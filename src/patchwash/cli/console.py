"""Progress and errors, on standard error. Users' text is never read as markup."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def printable(text: str) -> str:
    """One line without control characters, which a file name could aim at the terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def print_note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_error(message: str) -> None:
    print_note(f"error: {message}")


def format_share(label: str, share: Mapping[str, Any] | None) -> str:
    assert share, "there was nothing to count"
    low, high = share["interval"]
    return f"{label:19}{share['value']:7.1%}  (95% interval {low:.1%} to {high:.1%})"


@contextmanager
def progress_bar(label: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yield `update(done, total=None, label=None)`."""
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(label, total=total)

        def update(done: float, total: float | None = None, label: str | None = None) -> None:
            bar.update(task, completed=done, total=total, description=label and printable(label))

        try:
            yield update
        except BaseException:
            if not bar.tasks[0].completed:  # an empty bar would only crowd the error's line
                bar.live.transient, bar.console.quiet = True, not bar.console.is_terminal
            raise
