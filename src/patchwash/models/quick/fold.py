"""A private copy of a model that does the same work in fewer steps."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_conv_bn_weights


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """A frozen copy, with each BatchNorm folded into its convolution if the model can be traced.

    Tracing runs the user's code on stand-ins, so callers compare the copy with the original.
    """
    plain = copy.deepcopy(model).eval().requires_grad_(False)
    layers_only = all(type(m).__module__.startswith("torch.nn.") for m in plain.modules())
    if layers_only and not any(type(m) is nn.BatchNorm2d for m in plain.modules()):
        return plain
    # A trace drops the root's hooks, and folding would drop those of the layers.
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in plain.modules()):
        return plain
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = fx.symbolic_trace(plain)
    except Exception:  # any code may refuse to be traced
        return copy.deepcopy(model).eval().requires_grad_(False)
    graph = traced.graph
    calls = [node for node in graph.nodes if node.op == "call_module"]
    layers = {node: traced.get_submodule(str(node.target)) for node in calls}
    for node, norm in layers.items():
        source = node.args[0] if node.args else None
        if not isinstance(source, fx.Node) or len(source.users) > 1:
            continue
        conv = layers.get(source)
        if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats:
            # A new name, since the same convolution may also be called elsewhere.
            source.target = f"folded_{source.name}"
            traced.add_submodule(source.target, fuse_conv_bn_eval(conv, norm))
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"  # a view cannot flatten the copy's channels-last layout
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.eval().requires_grad_(False)


@torch.no_grad()
def fold_by_watching(model: nn.Module, run: Callable[[], Tensor]) -> bool:
    """The same in place, for a frozen copy that cannot be traced, from what one `run` calls.

    Returns whether `run` still gives what it gave. If not, the copy is spoilt.
    """
    sources, expected = _watch(model, run)
    for name, layer in list(model.named_modules()):
        fed_by = sources.get(layer, [])
        if isinstance(layer, nn.ReLU):
            layer.inplace = layer.inplace or bool(fed_by)
        elif _is_norm(layer) and len(fed_by) == 1 and len(sources.get(fed_by[0], [])) == 1:
            _fold(fed_by[0], layer)
            model.set_submodule(name, nn.Identity())
    return torch.allclose(run(), expected, rtol=1e-2, atol=1e-2)


def _watch(model: nn.Module, run: Callable[[], Tensor]) -> tuple[dict[Any, list[Any]], Tensor]:
    """For each call of a layer on a map, the convolution that made the map, or None."""
    sources: dict[Any, list[Any]] = defaultdict(list)

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if inputs and inputs[0].ndim == 4:
            sources[layer].append(getattr(inputs[0], "made_by", None))
        if type(layer) is nn.Conv2d:
            output.made_by = layer

    watched = [m for m in model.modules() if _is_norm(m) or type(m) in (nn.Conv2d, nn.ReLU)]
    hooks = [layer.register_forward_hook(note) for layer in watched]
    result = run()
    for hook in hooks:
        hook.remove()
    return sources, result


def _is_norm(layer: nn.Module) -> bool:
    """Every detection library has a FrozenBatchNorm2d of its own."""
    plain = type(layer) is nn.BatchNorm2d and layer.track_running_stats
    return plain or type(layer).__name__.endswith("FrozenBatchNorm2d")


def _fold(conv: Any, norm: Any) -> None:
    statistics = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, *statistics, norm.weight, norm.bias
    )
    conv.requires_grad_(False)
