"""The hidden files beside an output while a run lasts: its unfinished bytes, and its receipt.

A receipt is written just before the outputs get their names. It holds hashes of the input and of
the outputs, so a stopped run can tell its own finished work from any other file.
"""

import hashlib
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

HIDDEN = ".patchwash-"
FORMAT_VERSION = 1


def receipt_path(output: Path) -> Path:
    return output.with_name(f"{_stem(output)}.receipt")


def new_partial_path(output: Path) -> Path:
    """Never the same twice: a worker that was given up may still be writing."""
    return output.with_name(f"{_stem(output)}.{secrets.token_hex(8)}.partial")


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_receipt(output: Path, key: str, hashes: list[str], figures: dict[str, Any]) -> None:
    receipt = {"format_version": FORMAT_VERSION, "key": key, "hashes": hashes, "figures": figures}
    path = receipt_path(output)
    path.touch(0o600)  # it tells what was found in a file that may be private
    path.write_text(json.dumps(receipt))


def read_receipt(output: Path, key: str) -> dict[str, Any] | None:
    """None unless it is whole, and for the same input and settings."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads(receipt_path(output).read_bytes())
        if (receipt["format_version"], receipt["key"]) == (FORMAT_VERSION, key):
            return receipt
    return None


def remove_partials(outputs: Iterable[Path]) -> None:
    """Those of other outputs stay, since another run may be writing to the same folder."""
    stems = defaultdict(set)
    for output in outputs:
        stems[output.parent].add(_stem(output))
    for folder, own in stems.items():
        with suppress(OSError):
            for path in folder.glob(f"{HIDDEN}*.partial"):
                if path.name.rsplit(".", 2)[0] in own:
                    path.unlink(missing_ok=True)


def _stem(output: Path) -> str:
    return HIDDEN + hashlib.sha256(os.fsencode(output.name)).hexdigest()[:24]
