"""The hidden receipt beside an output while a run lasts.

It is written just before the outputs get their names. It holds hashes of the input and of the
outputs, so a stopped run can tell its own finished work from any other file.
"""

import hashlib
import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from patchwash.data.atomic import hidden_stem

FORMAT_VERSION = 1


def receipt_path(output: Path) -> Path:
    return output.with_name(f"{hidden_stem(output)}.receipt")


def write_receipt(output: Path, key: str, hashes: list[str], figures: dict[str, Any]) -> None:
    receipt = {"format_version": FORMAT_VERSION, "hashes": hashes, "figures": figures}
    # It tells what was found in a file that may be private. Opened twice, it would be truncated,
    # and ext4 would then write it to the disk at once, and be slow to delete it.
    with open(receipt_path(output), "w", opener=partial(os.open, mode=0o600)) as file:
        file.write(json.dumps(receipt | {"seal": _seal(receipt, key)}))


def read_receipt(output: Path, key: str) -> dict[str, Any] | None:
    """None unless it is unchanged, and for the same input, settings and version."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        receipt = dict(json.loads(receipt_path(output).read_bytes()))
        if receipt.pop("seal") == _seal(receipt, key):
            return receipt
    return None


def _seal(receipt: dict[str, Any], key: str) -> str:
    return hashlib.sha256(json.dumps([receipt, key]).encode()).hexdigest()
