"""The JSON inside a stored file that says what it is, and in which format version."""

import json
from pathlib import Path
from typing import Any

from patchwash.errors import PatchwashError


def parse_stamp(text: str, path: Path, latest: int) -> dict[str, Any]:
    try:
        stamp = json.loads(text)
        is_later = stamp["format_version"] > latest
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path) from error
    if is_later:
        raise PatchwashError(f"{path} was written by a later patchwash: upgrade to open it")
    return stamp


def damaged(path: Path) -> PatchwashError:
    return PatchwashError(f"{path} is damaged: get another copy, or make it again")
