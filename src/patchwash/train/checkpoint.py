"""Checkpoints that let a stopped training run go on where it was."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn, optim

from patchwash.data.digest import digest
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError
from patchwash.train import team
from patchwash.train.held_signals import HeldSignals

_KIND = "a training checkpoint"
_SECONDS_BETWEEN_SAVES = 60
_AFRESH = "delete the file to start afresh"


class _NotSaved(PatchwashError):
    """The earlier checkpoint is still whole."""


def path_for(output: Path) -> Path:
    return output.with_name(f"{output.name}.checkpoint")


def stored_state(output: Path, recipe: dict[str, Any]) -> tuple[dict[str, Tensor], int] | None:
    """The tensors and finished steps of a stopped run. One with another recipe is refused."""
    path = path_for(output)
    if not path.exists():
        return None
    try:
        tensors, info = load_tensors(path, _KIND)
    except PatchwashError as error:
        raise PatchwashError(f"{error}; or {_AFRESH}") from error
    recipe = json.loads(json.dumps(recipe))  # as it would be stored
    if changed := [key for key in recipe if info["recipe"].get(key) != recipe[key]]:
        raise PatchwashError(
            f"{path} belongs to a run with other settings ({', '.join(changed)}): "
            f"repeat that run's command, or {_AFRESH}"
        )
    return tensors, info["step"]


class Checkpoint:
    """The networks and optimisers of one recipe, stored beside its output file.

    It holds neither the device nor the number of processes, so a run may resume with others.
    """

    def __init__(
        self,
        output: Path,
        recipe: dict[str, Any],
        networks: nn.Module,
        optimizers: list[optim.Optimizer],
    ) -> None:
        self.output, self.path = output, path_for(output)
        self.networks, self.optimizers = networks, optimizers
        shapes = [(name, list(each.shape)) for name, each in networks.state_dict().items()]
        groups = [[len(group["params"]) for group in each.param_groups] for each in optimizers]
        self.recipe = recipe | {"networks": digest(shapes, groups)}

    def remaining(self, steps: int) -> Iterator[int]:
        """The steps still to do. It saves after the first and the last, every minute, and at the
        end of a step in which Ctrl-C or SIGTERM came. Weights that are not finite are refused.

        A team starts from its leader's weights, and takes its buffers after each step.
        """
        first, saved_at = self._restore(), -math.inf
        runs = team.gather([first, digest(self.recipe)])
        if any(run != runs[0] for run in runs):
            raise PatchwashError(
                "the processes are not in the same run: every machine needs the same command and "
                f"data, and must see {self.path.parent}"
            )
        team.copy_from_leader([*self.networks.parameters(), *self.networks.buffers()])
        with HeldSignals() as signals:
            for step in range(first, steps):
                yield step
                team.copy_from_leader(self.networks.buffers())
                due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                stop, due = max(team.gather([signals.number, due]))
                last = step + 1 == steps
                if stop or due or last:
                    team.by_leader(partial(self._save_last if last else self._save, step + 1))
                    saved_at = time.monotonic()
                if stop:
                    signals.deliver(stop)

    def finish(self, write: Callable[[], object]) -> None:
        """The leader writes the output, and only then drops the checkpoint."""

        def replace() -> None:
            try:
                write()
            except OSError as error:
                raise _NotSaved(_cannot_write(self.output, error)) from error
            self.path.unlink(missing_ok=True)

        team.by_leader(replace)

    def _save_last(self, step: int) -> None:
        with suppress(_NotSaved):  # the output is smaller, and may still fit
            self._save(step)

    def _save(self, step: int) -> None:
        finite = all(each.isfinite().all() for each in self.networks.parameters())
        # A buffer may be a mask of infinities.
        if not finite or any(each.isnan().any() for each in self.networks.buffers()):
            raise PatchwashError(f"training diverged: weights are NaN or infinite at step {step}")
        tensors = {f"net/{name}": value for name, value in self.networks.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        # Copies, since safetensors refuses tied weights.
        tensors = {name: value.to("cpu", copy=True) for name, value in tensors.items()}
        try:
            save_tensors(self.path, _KIND, tensors, {"step": step, "recipe": self.recipe})
        except OSError as error:
            raise _NotSaved(_cannot_write(self.path, error)) from error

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


def _cannot_write(path: Path, error: OSError) -> str:
    return f"cannot write {path}: {error.strerror or error}; mend that and repeat the run to resume"
