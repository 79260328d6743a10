"""Writes that leave either the whole file or none of it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a hidden temporary path that becomes `path` if the block ends without an error.

    From its first byte, others may do no more with it than with `like`. Its owner may write it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".patchwash-{secrets.token_hex(8)}.partial")
    try:
        if like:
            partial.touch(like.stat().st_mode & 0o666 | 0o600)
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)
