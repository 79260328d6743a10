"""Finished pieces of an audit, kept on disk so that a killed run resumes to the same result."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from patchwash.audit.report import Report
from patchwash.data.atomic import write_atomically
from patchwash.data.tensor_file import load_tensors, save_tensors

_KIND = "an audit's patch"


class Journal:
    """Each piece is filed under all that it depends on, so a changed run never reuses it."""

    def __init__(self, output: Path | None) -> None:
        self.folder = output and output / ".patchwash-progress"

    def value(self, key: str, compute: Callable[[], Any]) -> Any:
        if self.folder is None:
            return compute()
        path = self.folder / f"{key}.json"
        try:
            return json.loads(path.read_bytes())
        except (FileNotFoundError, json.JSONDecodeError):
            value = compute()
        write_atomically(path, json.dumps(value).encode())
        return value

    def tensors(self, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if self.folder is None:
            return compute()
        path = self.folder / f"{key}.safetensors"
        if not path.exists():
            save_tensors(path, _KIND, compute(), {})
        return load_tensors(path, _KIND)[0]

    def conclude(self, report: Report) -> Report:
        """Save the report in the output folder, if there is one, and only then drop the pieces."""
        if self.folder:
            report.save(self.folder.parent)
            shutil.rmtree(self.folder, ignore_errors=True)
        return report
