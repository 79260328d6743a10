"""A model as a list of supported operations: what IBP, exact and Lipschitz bounds all read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from patchwash.certify.operations import Dense, Operation
from patchwash.certify.recording import record
from patchwash.certify.rounding import Rounding
from patchwash.certify.running import as_certified, no_gradients, run_model
from patchwash.errors import PatchwashError, check_choice
from patchwash.models.hardware import weight_of
from patchwash.models.isolation import isolated
from patchwash.models.nets.per_class_vae import PerClassVae
from patchwash.models.nets.pixel_dp import PixelDP

T = TypeVar("T")

# The devices whose arithmetic `Rounding` knows.
_VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**24}
# The first operation that fails in these would say little about the cause.
_BEYOND_BOUNDS = {
    PerClassVae: "a per-class VAE searches for its latents, and bounds cannot follow a search",
    PixelDP: "a PixelDP model is random, so only pixel-dp certifies it",
}


@dataclass(frozen=True, eq=False)
class Step:
    layer: str  #: the submodule that it runs in
    kind: str  #: torch's name for it
    op: Operation
    inputs: tuple[int, ...]  #: 0 is the image, and i + 1 the output of step i
    input_shape: torch.Size  #: of the first input, without the batch
    shape: torch.Size


class Graph:
    """A model in eval mode, on inputs of one shape. It follows the weights as they are trained."""

    def __init__(self, model: nn.Module, inputs: Tensor | Sequence[int]) -> None:
        """`inputs` is a batch, or the shape of one input."""
        if not isinstance(model, nn.Module):
            raise PatchwashError(f"the model must be an nn.Module, not {type(model).__name__}")
        for kind, cause in _BEYOND_BOUNDS.items():
            if any(isinstance(each, kind) for each in model.modules()):
                raise PatchwashError(f"cannot certify the model: {cause}")
        self.model, self.shape = model, _shape_of(inputs)
        like = weight_of(model, inputs if isinstance(inputs, Tensor) else torch.empty(0))
        self.dtype, self.device = like.dtype, like.device
        check_choice("device for certificates", self.device.type, _VALUES_AT_ONCE)
        self.rounding = Rounding(self.dtype, self.device)
        with isolated(f"the model fails on inputs of shape {tuple(self.shape)}"), self.running():
            probe = torch.rand(2, *self.shape, generator=torch.Generator().manual_seed(0))
            self._nodes = list(record(model, probe.to(like)).nodes)[1:-1]

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the model's passes, and for the float64 ones that bound them."""
        with as_certified(self.model, self.device), no_gradients():
            yield

    def check_shape(self, images: Tensor) -> None:
        if (shape := images.shape[1:]) != self.shape:
            raise PatchwashError(f"the model was read for {tuple(self.shape)}, not {tuple(shape)}")

    def logits(self, images: Tensor) -> Tensor:
        """The real model's."""
        with self.running():
            return run_model(self.model, images.detach().to(self.device, self.dtype, copy=True))

    def steps(self, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> list[Step]:
        """With the weights as they are now, and differentiable in them."""
        constants: dict[fx.Node, Any] = {}
        numbers: dict[Any, int] = {}
        steps: list[Step] = []

        def setting(value: Any) -> Any:
            value = constants[value] if isinstance(value, fx.Node) else value
            return convert(value) if isinstance(value, Tensor) else value

        for node in self._nodes:
            if "shape" not in node.meta:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), constants.__getitem__)
                constants[node] = node.target(*args, **kwargs)
                continue
            op = node.target(**fx.node.map_aggregate(node.kwargs, setting))
            inputs = tuple(numbers.get(each, 0) for each in node.args)
            before = steps[inputs[0] - 1].shape if inputs[0] else self.shape
            meta = node.meta
            steps.append(Step(meta["layer"], meta["kind"], op, inputs, before, meta["shape"]))
            numbers[node] = len(steps)
        return steps

    def precise_steps(self, device: torch.device | str | None = None) -> list[Step]:
        """With a float64 copy of the weights."""
        with self.running():
            return self.steps(lambda t: t.to(device or self.device, torch.float64, copy=True))


def _shape_of(inputs: Tensor | Sequence[int]) -> torch.Size:
    if isinstance(inputs, Tensor):
        return inputs.shape[1:]
    sides = inputs if isinstance(inputs, Sequence) else ()
    if not 1 <= len(sides) <= 3 or not all(isinstance(n, int) and n > 0 for n in sides):
        raise PatchwashError(f"give the shape of one input, such as (3, 224, 224), not {inputs!r}")
    return torch.Size(sides)


def walk(steps: Sequence[Step], first: T, rule: Callable[..., T]) -> T:
    """The last step's value, where `rule(step, *its inputs' values)` gives each step's."""
    values = {0: first}
    last_use = {source: number for number, step in enumerate(steps, 1) for source in step.inputs}
    for number, step in enumerate(steps, 1):
        values[number] = rule(step, *(values[source] for source in step.inputs))
        for source in {source for source in step.inputs if last_use[source] == number}:
            del values[source]
    return values[len(steps)]


def split_head(steps: Sequence[Step]) -> tuple[Sequence[Step], Dense | None]:
    """The steps before a final linear layer, and that layer."""
    if steps and isinstance(head := steps[-1].op, Dense) and len(steps[-1].shape) == 1:
        return steps[:-1], head
    return steps, None


def count_classes(steps: Sequence[Step]) -> int:
    if not steps or len(steps[-1].shape) != 1 or steps[-1].shape[0] < 2:
        found = " x ".join(map(str, ["N", *steps[-1].shape])) if steps else "its input"
        raise PatchwashError(f"the model must return N x classes logits, 2 or more, not {found}")
    return steps[-1].shape[0]


def spans(graph: Graph, steps: Sequence[Step], count: int) -> list[slice]:
    """Groups of images that are small enough to be bounded at once."""
    head = split_head(steps)[1]
    sizes = [graph.shape.numel(), head.weight.numel() if head else 0]
    widest = max(*sizes, *(step.shape.numel() for step in steps))
    size = max(1, _VALUES_AT_ONCE[graph.device.type] // widest)
    return [slice(first, first + size) for first in range(0, count, size)]


def check_faithful(matches: Tensor) -> None:
    if not matches.all():
        raise PatchwashError(
            "cannot certify the model: it does not compute the same thing at every call. "
            "It may keep state, be random, or depend on the size of the batch"
        )
