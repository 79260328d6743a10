"""The one error that users are meant to read."""

import errno
import re
from collections.abc import Collection
from importlib.util import find_spec

_EXTRAS = {
    "heif": ("pillow_heif",),
    "onnx": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "ray": ("ray", "pyarrow", "pandas"),
    "transformers": ("transformers",),
}
# PyTorch's RuntimeErrors are known by their words, since the command line starts without it.
_NO_GPU_MEMORY = re.compile(r"(CUDA|MPS)\b.* out of memory|CU(BLAS|DNN)_\w*ALLOC\w*_FAILED")
_NO_MEMORY = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory")


class PatchwashError(ValueError):
    """Bad input, with its cause. The command line prints it as one line, without a traceback."""


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise PatchwashError(f"unknown {what} {name!r}: choose from {', '.join(choices)}")


def check_at_least(least: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= least:
            raise PatchwashError(f"{name} must be at least {least}, not {value}")


def check_extra(extra: str, what: str) -> None:
    """Call before importing an optional library. `what` names the thing that needs it."""
    if not all(map(find_spec, _EXTRAS[extra])):
        raise PatchwashError(f"{what} needs an extra: pip install 'patchwash[{extra}]'")


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def lack_of_memory(error: BaseException) -> str | None:
    """A line for the user, if the error means that memory ran out."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if _NO_GPU_MEMORY.search(text):
        return "out of GPU memory: ask for less at once, or pass --device cpu"
    return "out of memory" if isinstance(error, MemoryError) or _NO_MEMORY.search(text) else None
