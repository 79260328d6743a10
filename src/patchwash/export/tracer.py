"""PyTorch code as operators that an ONNX script can call."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from onnxscript import opset18
from onnxscript.values import Op, Opset
from torch import Tensor, nn

_TRACED = Opset("patchwash.traced", 1)


class Tracer:
    """Exports branch-free pieces, with free batch and size, and then links them into a model."""

    def __init__(self) -> None:
        self._functions: list[ir.Function] = []

    def trace(self, owner: nn.Module, function: Callable[..., Any], *examples: Tensor) -> Op:
        """`function` may use the weights of `owner`. Its 4-D arguments are N x C x H x W."""
        free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
        shapes = tuple(free if example.ndim == 4 else None for example in examples)
        with _quiet():
            # Unlike `torch.onnx.export`, this never falls back to fixed sizes.
            program = torch.export.export(
                _Call(owner, function).eval(), examples, dynamic_shapes=(shapes,)
            )
            exported = torch.onnx.export(program, opset_version=opset18.version, verbose=False)
        assert exported is not None
        graph = exported.model.graph
        # ONNX Runtime repacks only those weights that lie in the same subgraph as their layer.
        for name in list(graph.initializers):
            weight = graph.initializers.pop(name)
            constant = ir.node("Constant", [], {"value": weight.const_value})
            graph.insert_before(graph[0], constant)
            weight.replace_all_uses_with(constant.outputs[0])
        name = f"piece{len(self._functions)}"
        self._functions.append(ir.Function(_TRACED.domain, name, graph=graph, attributes=[]))
        return Op(_TRACED, name)

    def link(self, model: ir.Model) -> None:
        """Inline every function, which leaves standard operators only."""
        model.functions.update({each.identifier(): each for each in self._functions})
        InlinePass()(model)
        # The pieces' names for their free sizes clash, and a bare `FLOAT` claims to be a scalar.
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.shape = None
        model.opset_imports.clear()
        model.opset_imports[""] = opset18.version


class _Call(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *arguments: Tensor) -> Any:
        return self.function(*arguments)


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
