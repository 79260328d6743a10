"""The option `--ray`, of `clean` and `audit`."""

from typing import Annotated

import typer


def _checked(address: str | None) -> str | None:
    if address is not None:
        from patchwash.cluster.connect import check_address

        check_address(address)
    return address


Ray = Annotated[
    str | None,
    typer.Option(
        callback=_checked,
        metavar="ADDRESS",
        help="Run on Ray: local, or the HOST:PORT of a cluster that shares these files.",
    ),
]
