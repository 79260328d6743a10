"""A private copy of a model that does the same work in fewer steps."""

import copy
import warnings

from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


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
