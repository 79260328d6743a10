"""Run a user's model without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parameter import is_lazy


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode and no weight gradients; each submodule's mode and flags come back afterwards.

    It runs around single passes, so it walks the model once and sets only what differs.
    """
    modes = [(module, module.training) for module in model.modules()]
    flags = [
        (parameter, parameter.requires_grad)
        for module, _ in modes
        for parameter in module._parameters.values()
        if parameter is not None
    ]
    try:
        if any(training for _, training in modes):
            model.eval()
        for parameter, flag in flags:
            # A model built in inference mode could never be given its flags back.
            if flag and (is_lazy(parameter) or not parameter.is_inference()):
                parameter.requires_grad = False
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training
        for parameter, flag in flags:
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag
