"""Count the passes that a job asks of its networks, then time those passes with nothing around.

A net is a `Given`, or the class of one of our own networks. A given model is timed as the user
gave it, in batches of a good size. Ours keep the layout and precision in which they ran.
"""

import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn

from timed.clock import seconds, typical

_BATCH_PIXELS = {"cpu": 4 * 224 * 224, "cuda": 64 * 224 * 224}


class Given:
    """A user's model. Its search copies are known by the shapes of its first and last layers.

    With `whole`, they are known by its class. With `learns`, its weights may want gradients.
    A model that starts with a linear layer needs the `shape` of its images.
    """

    def __init__(self, model, learns=False, whole=False, shape=None):
        layers = [each for each in model.modules() if type(each) in (nn.Conv2d, nn.Linear)]
        ends = (model, model) if whole else (layers[0], layers[-1])
        self.model, self.learns, self.shape = model, learns, shape
        self.first, self.last = map(_kind, ends)


def _kind(module):
    return type(module), module.weight.shape if type(module) in (nn.Conv2d, nn.Linear) else None


@dataclass
class Passes:
    """Of one network, on inputs of one shape. The counts are of images."""

    net: nn.Module
    inputs: list  #: floats only as meta tensors, so that counting holds no memory
    learns: bool
    training: bool
    autocast: bool = False
    any_batch: bool = False
    forward: int = 0
    backward: int = 0

    def count(self, output):
        last = _tensors(output)[-1]
        self.forward += (images := len(last))
        if last.requires_grad:
            last.register_hook(lambda _: setattr(self, "backward", self.backward + images))

    def seconds_each(self):
        """For one image: forwards, and backwards."""
        device = next(self.net.parameters()).device
        inputs = self.inputs
        size = max(1, _BATCH_PIXELS[device.type] // inputs[0].shape[2:].numel())
        if self.any_batch:
            inputs = [inputs[0].new_empty(min(size, self.forward), *inputs[0].shape[1:])]
        elif inputs[0].ndim == 4 and not self.learns:  # a larger batch is slower, and would pad
            inputs = [each[:size] for each in inputs]
        inputs = [torch.rand_like(x, device=device) if x.is_meta else x for x in inputs]
        if self.any_batch:
            self.net.requires_grad_(self.learns)
        weights = [each for each in self.net.parameters() if each.requires_grad]
        self.net.train(self.training)

        def forward():
            with torch.autocast(device.type, torch.bfloat16, self.autocast):
                return _tensors(self.net(*inputs))

        def both():
            wanted = weights if self.learns else [inputs[0].requires_grad_()]
            total = sum(each.sum() for each in forward())
            torch.autograd.grad(total, wanted, allow_unused=True)

        def each(function):
            if len(inputs[0]) != len(self.inputs[0]) or self.any_batch:  # new kernels
                function()
            runs = 5 if self.any_batch else min(5, self.forward // len(inputs[0]))
            return typical(lambda: seconds(function), runs) / len(inputs[0])

        ahead = each(torch.no_grad()(forward))
        return ahead, max(0, each(both) - ahead) if self.backward else 0


def _tensors(output):
    return list(output) if isinstance(output, tuple | list) else [output]


def _outline(tensor):
    return torch.empty_like(tensor, device="meta") if tensor.is_floating_point() else tensor


def _is_learning(module):
    return torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())


@contextmanager
def counting(nets):
    """Yields a dict that fills with `Passes`. Hooks would stop a model from being folded."""
    given = [net for net in nets if isinstance(net, Given)]
    own = {net for net in nets if not isinstance(net, Given)}
    counted, thread = {}, threading.local()

    def note_given(module, inputs, output):
        kind, images = _kind(module), inputs[0]
        for net in given:
            if kind == net.first and images.ndim == 4:
                net.shape = images.shape[1:]
            if kind == net.last and net.shape:
                learns = net.learns and _is_learning(module)
                if (key := (id(net.model), net.shape, learns)) not in counted:
                    outline = torch.empty(1, *net.shape, device="meta")
                    counted[key] = Passes(net.model, [outline], learns, learns, any_batch=True)
                counted[key].count(output)

    def note_own(module, inputs, output):
        autocast = torch.is_autocast_enabled(inputs[0].device.type)
        mode = _is_learning(module), module.training, autocast
        if (key := (id(module), *(each.shape for each in inputs), mode)) not in counted:
            counted[key] = Passes(module, [_outline(each) for each in inputs], *mode)
        counted[key].count(output)

    def watched(kind):
        forward = kind.forward

        def watch(module, *inputs):
            if getattr(thread, "inside", False) or not isinstance(inputs[0], torch.Tensor):
                return forward(module, *inputs)
            thread.inside = kind in own
            try:
                output = forward(module, *inputs)
            finally:
                thread.inside = False
            with torch._C.DisableTorchFunction():  # a certificate may be reading the model
                (note_own if kind in own else note_given)(module, inputs, output)
            return output

        return mock.patch.object(kind, "forward", watch)

    with ExitStack() as stack:
        for kind in own | {end[0] for net in given for end in (net.first, net.last)}:
            stack.enter_context(watched(kind))
        yield counted


def bare_seconds(counted, prices):
    """`prices` remembers each kind of pass, for a later and smaller count."""
    for key in counted.keys() - prices.keys():
        prices[key] = counted[key].seconds_each()
    return sum(
        passes.forward * prices[key][0] + passes.backward * prices[key][1]
        for key, passes in counted.items()
    )
