"""The one error that users are meant to read."""

from collections.abc import Collection


class PatchwashError(ValueError):
    """Bad input, with its cause. The command line prints it as one line, without a traceback."""


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise PatchwashError(f"unknown {what} {name!r}: choose from {', '.join(choices)}")


def check_at_least(least: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= least:
            raise PatchwashError(f"{name} must be at least {least}, not {value}")
