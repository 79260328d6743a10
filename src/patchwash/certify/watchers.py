"""What a recorder of torch functions cannot see for itself: kernels, and submodules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode

if TYPE_CHECKING:
    from patchwash.certify.recording import Recorder


class Watchdog(TorchDispatchMode):
    """Sees the kernels themselves, and so the code that bypasses Python."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        calling = self._recorder.calling
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._recorder.refuse(calling or str(func), "it is random")
        if calling is None and func is not torch.ops.aten.lift_fresh.default:
            self._recorder.refuse(f"TorchScript or compiled code ({func})")
        return func(*args, **kwargs or {})


@contextmanager
def naming(model: nn.Module, layers: list[str]) -> Iterator[None]:
    """Keep the name of the running submodule at the end of `layers`."""
    names = {id(module): name for name, module in model.named_modules()}

    def enter(module: nn.Module, _: Any) -> None:
        layers.append(names.get(id(module), layers[-1]))

    def leave(*_: Any) -> None:
        layers.pop()

    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield
