"""Checkpoints that let a stopped training run go on where it was."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn, optim

from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError

_KIND = "a training checkpoint"
_SECONDS_BETWEEN_SAVES = 60


def _path_for(output: Path) -> Path:
    return output.with_name(f"{output.name}.checkpoint")


def stored_state(output: Path, recipe: dict[str, Any]) -> tuple[dict[str, Tensor], int] | None:
    """The tensors and finished steps of a stopped run. One with another recipe is refused."""
    path = _path_for(output)
    if not path.exists():
        return None
    tensors, info = load_tensors(path, _KIND)
    if changed := [key for key in recipe if info["recipe"].get(key) != recipe[key]]:
        raise PatchwashError(
            f"{path} belongs to a run with other settings ({', '.join(changed)}): "
            "repeat that run's command, or delete the file to start afresh"
        )
    return tensors, info["step"]


class Checkpoint:
    """The networks and optimisers of one recipe, stored beside its output file."""

    def __init__(
        self,
        output: Path,
        recipe: dict[str, Any],
        networks: nn.Module,
        optimizers: list[optim.Optimizer],
    ) -> None:
        self.output, self.path = output, _path_for(output)
        self.recipe, self.networks, self.optimizers = recipe, networks, optimizers

    def remaining(self, steps: int) -> Iterator[int]:
        """The steps still to do, with a save after the first and then every minute."""
        saved_at = -math.inf
        for step in range(self._restore(), steps):
            yield step
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                self._save(step + 1)
                saved_at = time.monotonic()

    def _save(self, step: int) -> None:
        weights = self.networks.state_dict().items()
        # Copies, since safetensors refuses tied weights.
        tensors = {f"net/{name}": value.to("cpu", copy=True) for name, value in weights}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        save_tensors(self.path, _KIND, tensors, {"step": step, "recipe": self.recipe})

    def _restore(self) -> int:
        """Load the stored state, if there is one, and return the number of finished steps."""
        stored = stored_state(self.output, self.recipe)
        if stored is None:
            return 0
        tensors, step = stored
        weights = {}
        states: list[dict[int, dict[str, Any]]] = [{} for _ in self.optimizers]
        for key, value in tensors.items():
            owner, _, name = key.partition("/")
            if owner == "net":
                weights[name] = value
            else:
                index, _, name = name.partition("/")
                states[int(owner)].setdefault(int(index), {})[name] = value
        self.networks.load_state_dict(weights)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return step
