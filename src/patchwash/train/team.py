"""Training in several processes under torchrun. Outside `joined`, a process is a team of one.

Every process runs the same code and makes the same calls to this module, in the same order. Each
learns from its `share` of a batch, and `average_gradients` makes their steps equal.

Tensors travel only after a `gather`, which is also where a failed process tells the others. So
none is left waiting for one that will never come.
"""

import atexit
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from patchwash.errors import PatchwashError

_MESSAGE_BYTES = 2048
_FAULT = "!"  # no JSON begins with it
_PATIENCE = timedelta(days=1)  # the leader may work alone for hours, and a death is seen at once


@dataclass
class _State:
    joined: bool = False
    failed: bool = False  #: and all know it
    cut_off: bool = False


_state = _State()


@contextmanager
def joined() -> Iterator[None]:
    """Join the processes that torchrun started, if it did. An error in one is raised in all."""
    if not distributed.is_torchelastic_launched():
        yield
        return
    if not distributed.is_initialized():
        with _connection():
            distributed.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(_leave)
    _state.joined, _state.failed = True, False
    try:
        yield
        gather()
    except Exception as error:
        if not _state.failed:
            _tell_of(str(error) or type(error).__name__)
        raise
    finally:
        _state.joined = False


def rank() -> int:
    """This process's number. The leader, which alone writes files, has 0."""
    return distributed.get_rank() if _state.joined else 0


def size() -> int:
    return distributed.get_world_size() if _state.joined else 1


def share(count: int) -> slice:
    """This process's rows of a batch of `count`."""
    if count < size():
        raise PatchwashError(
            f"{size()} processes cannot share a batch of {count}: raise the batch size, or "
            "start fewer"
        )
    return slice(rank(), count, size())


def gather(value: Any = None) -> list[Any]:
    """Wait for all, and return each one's `value`: a little JSON, since nothing is unpickled."""
    if not _state.joined:
        return [value]
    texts = _exchange(json.dumps(value))
    for sender, text in enumerate(texts):
        if text.startswith(_FAULT):
            _state.failed = True
            raise PatchwashError(f"process {sender}: {text.removeprefix(_FAULT)}")
    return [json.loads(text) for text in texts]


def by_leader(work: Callable[[], object]) -> None:
    """The leader does it, as when a file is written, and the others wait."""
    if rank() == 0:
        work()
    gather()


@torch.no_grad()
def average_gradients(weights: Sequence[Tensor], loss: Tensor, count: int = 1) -> Tensor:
    """From a mean loss on this process's `count` examples, to the whole batch's gradients.

    Returns the whole batch's loss.
    """
    if not _state.joined:
        return loss.detach()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
    used = [each.grad is not None for each in weights]
    parts = [loss.float(), loss.new_tensor(used), *gradients]
    flat = torch.cat([each.flatten() for each in parts])
    flat *= count / sum(gather(count))
    with _connection():
        distributed.all_reduce(flat, group=_group_for(flat.device))
    mean_loss, uses, *means = flat.split([each.numel() for each in parts])
    for weight, gradient, mean, use in zip(weights, gradients, means, uses.tolist(), strict=True):
        # A weight that no process used stays without a gradient, so that it does not decay.
        weight.grad = gradient.copy_(mean.view(weight.shape)) if use else None
    return mean_loss[0]


@torch.no_grad()
def copy_from_leader(tensors: Iterable[Tensor]) -> None:
    """Overwrite the others' tensors, which have the same shapes and lie on one device."""
    if not _state.joined:
        return
    tensors = list(tensors)
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype == dtype]
        flat = torch.cat([each.flatten() for each in alike])
        gather()
        with _connection():
            distributed.broadcast(flat.view(torch.uint8), 0, _group_for(flat.device))
        for each, part in zip(alike, flat.split([each.numel() for each in alike]), strict=True):
            each.copy_(part.view(each.shape))


@cache
def _group_for(device: torch.device) -> Any:
    if device.type != "cuda":
        return None
    torch.cuda.set_device(device)
    return distributed.new_group(backend="nccl")


def _exchange(text: str) -> list[str]:
    message = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    mine = torch.frombuffer(bytearray(message), dtype=torch.uint8)
    messages = [torch.empty_like(mine) for _ in range(distributed.get_world_size())]
    with _connection():
        distributed.all_gather(messages, mine)
    return [each.numpy().tobytes().decode(errors="replace").rstrip() for each in messages]


@contextmanager
def _connection() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _state.cut_off = True
        cause = str(error).partition("\n")[0][:200]
        raise PatchwashError(f"another process has ended or cannot be reached: {cause}") from error


def _tell_of(fault: str) -> None:
    if not _state.cut_off:
        with suppress(PatchwashError):
            _exchange(_FAULT + fault)


def _leave() -> None:
    """Together, since torchrun kills the rest once one has failed, even before they say why."""
    _tell_of("it has ended")
    distributed.destroy_process_group()
