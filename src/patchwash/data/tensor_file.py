"""Stored tensors: safetensors files that say what they hold and in which format version."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from patchwash.data.atomic import write_atomically
from patchwash.errors import PatchwashError

FORMAT_VERSION = 1


def save_tensors(path: Path, kind: str, tensors: dict[str, Tensor], info: dict[str, Any]) -> None:
    header = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, "info": info})
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(packed, {"patchwash": header}))


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("patchwash", "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise PatchwashError(f"cannot read {kind} from {path}: {error}") from error
    if header.get("kind") != kind:
        raise PatchwashError(f"{path} holds {header.get('kind', 'other tensors')}, not {kind}")
    if header["format_version"] > FORMAT_VERSION:
        raise PatchwashError(f"{path} was written by a later patchwash: upgrade to open it")
    return tensors, header["info"]
