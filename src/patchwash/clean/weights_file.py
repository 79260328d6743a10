"""The weight files of the cleaner's networks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError

SHIPPED = Path(__file__).parent / "weights"

Net = TypeVar("Net", bound=nn.Module)


def save_weights(net: nn.Module, path: Path, kind: str, info: dict[str, Any]) -> None:
    # Half precision halves the file; the few small tensors, such as variances, stay whole.
    weights = {k: v.half() if v.numel() > 10_000 else v for k, v in net.state_dict().items()}
    save_tensors(path, kind, weights, info)


def load_weights(build: Callable[[], Net], path: Path, kind: str) -> tuple[Net, dict[str, Any]]:
    weights, info = load_tensors(path, kind)
    # A locator with a NaN anywhere finds nothing, which would pass for a clean picture.
    spreads = [each.sqrt() for name, each in weights.items() if name.endswith("running_var")]
    if not all(each.isfinite().all() for each in (*weights.values(), *spreads)):
        raise PatchwashError(f"the weights in {path} hold NaN or infinite values")
    with torch.random.fork_rng([]):  # the random start must not advance the user's random state
        net = build()
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        raise PatchwashError(f"the {kind} in {path} do not fit this network") from error
    return net.to(memory_format=torch.channels_last), info
