"""Stored tensors: safetensors files that say what they hold and in which format version."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from patchwash.data.atomic import write_atomically
from patchwash.data.digest import digest
from patchwash.data.stamp import damaged, parse_stamp
from patchwash.errors import PatchwashError

FORMAT_VERSION = 1


def save_tensors(path: Path, kind: str, tensors: dict[str, Tensor], info: dict[str, Any]) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stamp = {"kind": kind, "format_version": FORMAT_VERSION, "info": json.loads(json.dumps(info))}
    stamp["checksum"] = _checksum(packed, stamp["info"])
    write_atomically(path, save(packed, {"patchwash": json.dumps(stamp)}))


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("patchwash")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise PatchwashError(f"cannot read {kind} from {path}: {error}") from error
    stamp = parse_stamp(text, path, FORMAT_VERSION) if text else {}
    if stamp.get("kind") != kind:
        raise PatchwashError(f"{path} holds {stamp.get('kind', 'other tensors')}, not {kind}")
    if not isinstance(info := stamp.get("info"), dict):
        raise damaged(path)
    # Any bytes are valid numbers, so nothing else would show that some have changed.
    if "checksum" in stamp and stamp["checksum"] != _checksum(tensors, info):
        raise damaged(path)
    return tensors, info


def _checksum(tensors: dict[str, Tensor], info: dict[str, Any]) -> str:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), *tensors[name].shape) for name in names]
    return digest(json.dumps([info, layout]), *(tensors[name] for name in names))
