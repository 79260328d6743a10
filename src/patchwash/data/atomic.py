"""Writes that leave either the whole file or none of it."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HIDDEN = ".patchwash-"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path that becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = new_partial_path(path)
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or partial.name in str(error)):
            raise OSError(error.errno, error.strerror, str(path)) from error  # the user's name
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def new_partial_path(path: Path) -> Path:
    """Never the same twice: a worker that was given up may still be writing."""
    return path.with_name(f"{hidden_stem(path)}.{secrets.token_hex(8)}.partial")


def remove_partials(paths: Iterable[Path]) -> None:
    """What a killed writer of these left. Another run may be writing others to the same folder."""
    stems = defaultdict(set)
    for path in paths:
        stems[path.parent].add(hidden_stem(path))
    for folder, own in stems.items():
        with suppress(OSError):
            for partial in folder.glob(f"{HIDDEN}*.partial"):
                if partial.name.rsplit(".", 2)[0] in own:
                    partial.unlink(missing_ok=True)


def hidden_stem(path: Path) -> str:
    """How the names of the hidden files that belong to `path` begin."""
    return HIDDEN + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:24]
