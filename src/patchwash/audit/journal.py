"""Finished pieces of an audit, kept on disk so that a killed run resumes to the same result."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from patchwash import __version__
from patchwash.audit.report import Report
from patchwash.data.atomic import write_atomically
from patchwash.data.digest import digest
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError

_KIND = "an audit's patch"


class Journal:
    """Each piece is filed under all that it depends on, so a changed run never reuses it.

    One that is damaged, or that another version wrote, is computed again.
    """

    def __init__(self, output: Path | None) -> None:
        self.folder = output and output / ".patchwash-progress"

    def value(self, key: str, compute: Callable[[], Any]) -> Any:
        if self.folder is None:
            return compute()
        path = self.folder / f"{digest(__version__, key)}.json"
        with suppress(FileNotFoundError, ValueError, TypeError):
            checksum, value = json.loads(path.read_bytes())
            if checksum == digest(json.dumps(value)):
                return value
        value = compute()
        write_atomically(path, json.dumps([digest(json.dumps(value)), value]).encode())
        return value

    def tensors(self, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """They come on the CPU."""
        path = self.folder and self.folder / f"{digest(__version__, key)}.safetensors"
        if path:
            with suppress(PatchwashError):
                return load_tensors(path, _KIND)[0]
        tensors = {name: each.detach().cpu().contiguous() for name, each in compute().items()}
        if path:
            save_tensors(path, _KIND, tensors, {})
        return tensors

    def conclude(self, report: Report) -> Report:
        """Save the report in the output folder, if there is one, and only then drop the pieces."""
        if self.folder:
            report.save(self.folder.parent)
            shutil.rmtree(self.folder, ignore_errors=True)
        return report
