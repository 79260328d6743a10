"""Run a user's model without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parameter import is_lazy


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode and no weight gradients; each submodule's mode and flags come back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    # A model built in inference mode could never be given its flags back.
    flags = [(p, p.requires_grad) for p in model.parameters() if is_lazy(p) or not p.is_inference()]
    try:
        model.eval()
        for parameter, _ in flags:
            parameter.requires_grad = False
        yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter, flag in flags:
            parameter.requires_grad = flag
