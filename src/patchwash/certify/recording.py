"""Record a real pass of a model as a torch.fx graph.

A symbolic trace may differ from the model: it loses hooks, reads `a += b` as `a = a + b`, and takes
the other branch of `isinstance(x, Tensor)`. Here the model runs on real tensors, and every use of a
value that depends on the image is either understood or refused. So no branch depends on the image.
"""

import inspect
import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from patchwash.certify import read_activations, read_arithmetic, read_layout  # noqa: F401 (READERS)
from patchwash.certify.calls import READERS, Call, Reading, Unsupported, require
from patchwash.certify.operations import Gather, Reshape
from patchwash.certify.watchers import Watchdog, naming
from patchwash.errors import PatchwashError

_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(Tensor.is_floating_point, torch.is_floating_point),
}
# Where these take a tensor for its type or shape alone.
_TEMPLATES = {Tensor.to: 1, Tensor.type_as: 1, Tensor.view_as: 1, Tensor.new_tensor: 0}
_PLAIN_TYPES = {Tensor, nn.Parameter}  # a subclass may do anything
_WRITERS = ("__set__", "__setitem__")
_ADVICE = {
    **dict.fromkeys(("gelu", "silu", "mish", "hardswish"), "it is not monotone"),
    **dict.fromkeys(("softmax", "log_softmax"), "return the logits"),
    **dict.fromkeys(("bool", "item", "tolist", "numpy"), "the code may branch on the image"),
    "interpolate": "pass images of the model's own size",
}


@dataclass
class _Value:
    tensor: Tensor  #: kept, so that its id is not reused
    node: fx.Node
    #: For a value that depends on the image: the ids of those that may share its memory, and
    #: that no write in place has outdated.
    aliases: set[int] | None = None


class Recorder(TorchFunctionMode):
    def __init__(self, probe: Tensor) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.layers = [""]
        self.calling: str | None = None
        self.refusal: PatchwashError | None = None
        self._probe = probe
        self._values = {id(probe): _Value(probe, self.graph.placeholder("images"), {id(probe)})}

    def refuse(self, what: str, advice: str | None = None) -> NoReturn:
        where = f" in {self.layers[-1]}" if self.layers[-1] else ""
        message = f"cannot certify the model: {what}{where} is not supported"
        # Remembered, since the model may catch it.
        self.refusal = self.refusal or PatchwashError(f"{message}: {advice}" if advice else message)
        raise self.refusal

    def varies(self, value: object) -> bool:
        return id(value) in self._values and self._values[id(value)].aliases is not None

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        require(type(value) in _PLAIN_TYPES, f"on a {type(value).__name__}")
        if not (known := self._values.get(id(value))):
            return value
        fresh = known.aliases is None or id(value) in known.aliases
        require(fresh, "on a value that was changed in place through another view")
        return known.node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", str(func))
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        self.calling = short = name.strip("_")
        try:
            return self._call(func, name, args, kwargs or {})
        except Unsupported as form:
            self.refuse(f"{short} {form}".strip(), _ADVICE.get(short))
        finally:
            self.calling = None

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        require(not kwargs.get("training"), "in training mode, or without running statistics,")
        require(kwargs.get("out") is None, "with `out`")
        read = [each for at, each in enumerate(args) if at != _TEMPLATES.get(func)], kwargs
        tensors = [each for each in tree_leaves(read) if isinstance(each, Tensor)]
        constants = [each for each in tensors if not self.varies(each)]
        # By name where possible, before the model is changed.
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        require(not writes or self.varies(args[0]), "on a weight or buffer")
        require(len(constants) == len(tensors) or func in READERS, "")
        before = [_version(each) for each in tensors]
        output = func(*args, **kwargs)
        written = [t for t, old in zip(tensors, before, strict=True) if _version(t) != old]
        require(all(map(self.varies, written)), "on a weight or buffer")
        if len(constants) == len(tensors):
            self._add_constant(func, args, kwargs, output)
            return output

        parts = [output] if isinstance(output, Tensor) else list(output)
        for part in parts:
            require(part.ndim > 1 and len(part) == len(self._probe), "across the batch")
            same = (part.dtype, part.device) == (self._probe.dtype, self._probe.device)
            require(same, "with a change of precision or device")
            require(part.numel(), "with an empty result")
        call = Call(func, output, self.varies)
        try:
            inspect.signature(READERS[func]).bind(call, *args, **kwargs)
        except TypeError:
            raise Unsupported("with these arguments") from None
        found = READERS[func](call, *args, **kwargs)
        readings: list[Any] = found if isinstance(found, list) else [found]
        nodes = [self._add(each, part) for each, part in zip(readings, parts, strict=True)]

        aliases: set[int] = set()
        is_view = isinstance(readings[0], Tensor) or readings[0].make in (Reshape, Gather)
        # Whether a reshape shares memory depends on the layout, so assume that it does.
        if written or (is_view and name not in ("clone", "pad")):
            aliases = self._values[id((written or tensors)[0])].aliases or aliases
            if written:
                aliases.clear()
            else:
                parts = [part.view_as(part) for part in parts]  # never the input object itself
        for part, node in zip(parts, nodes, strict=True):
            aliases.add(id(part))
            self._values[id(part)] = _Value(part, node, aliases)
        return parts[0] if isinstance(output, Tensor) else tuple(parts)

    def _add(self, reading: Reading | Tensor, output: Tensor) -> fx.Node:
        if not isinstance(reading, Reading):
            require(self.varies(reading), "with a constant in this place")
            return self.node_of(reading)
        varying = any(map(self.varies, tree_leaves(reading.settings)))
        require(not varying, "of two values that depend on the image")
        inputs = tuple(self._add(each, output) for each in reading.inputs)
        settings: Any = fx.node.map_aggregate(reading.settings, self.node_of)
        node = self.graph.create_node("call_function", reading.make, inputs, settings, "step")
        node.meta.update(shape=output.shape[1:], layer=self.layers[-1], kind=self.calling)
        return node

    def _add_constant(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Weights may be computed, as in a parametrisation, and must follow their parameters."""
        single = isinstance(output, Tensor)
        parts = output if isinstance(output, tuple | list) else [output]
        new = {i: t for i, t in enumerate(parts) if isinstance(t, Tensor)}
        new = {i: t for i, t in new.items() if not any(t is each for each in args)}
        if not new:
            return
        arguments: Any = fx.node.map_aggregate(
            (args, kwargs), lambda each: each if self.varies(each) else self.node_of(each)
        )
        node = self.graph.create_node("call_function", func, arguments[0], arguments[1], "weight")
        for index, tensor in new.items():
            part = node if single else self.graph.call_function(operator.getitem, (node, index))
            self._values[id(tensor)] = _Value(tensor, part)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def record(model: nn.Module, probe: Tensor) -> fx.Graph:
    """The pass on a batch of two. Nodes without a `shape` in their `meta` are constants."""
    recorder = Recorder(probe)
    try:
        with naming(model, recorder.layers), Watchdog(recorder), recorder:
            output = model(probe)
    finally:
        if recorder.refusal:
            raise recorder.refusal
    if not recorder.varies(output):
        raise PatchwashError("the model must return one tensor, computed from its input by torch")
    try:
        recorder.graph.output(recorder.node_of(output))
    except Unsupported as form:
        recorder.refuse(f"ending {form}")
    for node in reversed(recorder.graph.nodes):
        if node.op == "call_function" and not node.users:
            recorder.graph.erase_node(node)
    return recorder.graph
