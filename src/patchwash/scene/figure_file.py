"""The file that holds the built-in figure, which `tools/bake_figure.py` writes."""

from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from patchwash.data.tensor_file import load_tensors

POSES = ("standing", "walking", "stepping", "striding", "arms-out", "waving")
BUILDS = ("average", "slim", "heavy")
PATH = Path(__file__).parent / "assets" / "figure.safetensors"
KIND = "a dressed figure"
METRES_PER_STEP = 1e-4  #: vertices are stored as 16-bit integers, builds x poses x N x 3


@cache
def stored_figure() -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Shared by all callers, who copy what they hand out."""
    return load_tensors(PATH, KIND)
