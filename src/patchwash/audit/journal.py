"""Finished pieces of an audit, kept on disk so that a killed run resumes to the same result."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash import __version__
from patchwash.audit.report import Report
from patchwash.data.atomic import write_atomically
from patchwash.data.digest import digest
from patchwash.data.tensor_file import load_tensors, save_tensors

_KIND = "an audit's patch"
_UNREADABLE = FileNotFoundError, ValueError, LookupError, TypeError


class Journal:
    """Each piece is filed under all that it depends on, so a changed run never reuses it.

    One that is damaged, or from another version or kind of device, is computed again.
    """

    def __init__(self, output: Path | None, device: torch.device) -> None:
        self.folder, self.device = output and output / ".patchwash-progress", device

    def value(self, key: str, compute: Callable[[], Any]) -> Any:
        if self.folder is None:
            return compute()
        path = self.folder / f"{self.device.type}-{key}.json"
        with suppress(*_UNREADABLE):
            seal, value = json.loads(path.read_bytes())
            if seal == _seal(key, json.dumps(value)):
                return value
        value = compute()
        write_atomically(path, json.dumps([_seal(key, json.dumps(value)), value]).encode())
        return value

    def tensors(self, key: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """They come on the CPU."""
        path = self.folder and self.folder / f"{self.device.type}-{key}.safetensors"
        if path:
            with suppress(*_UNREADABLE):
                tensors, info = load_tensors(path, _KIND)
                if info["seal"] == _seal_tensors(key, tensors):
                    return tensors
        tensors = {name: each.detach().cpu().contiguous() for name, each in compute().items()}
        if path:
            save_tensors(path, _KIND, tensors, {"seal": _seal_tensors(key, tensors)})
        return tensors

    def conclude(self, report: Report) -> Report:
        """Save the report in the output folder, if there is one, and only then drop the pieces."""
        if self.folder:
            report.save(self.folder.parent)
            shutil.rmtree(self.folder, ignore_errors=True)
        return report


def _seal(key: str, *contents: object) -> str:
    return digest(__version__, key, *contents)


def _seal_tensors(key: str, tensors: dict[str, Tensor]) -> str:
    return _seal(key, *(digest(n, t.shape, t.dtype, t) for n, t in sorted(tensors.items())))
