"""A device that computes on the CPU, and refuses what a GPU refuses.

Mixing its tensors with the CPU's, handing them to NumPy, or drawing on it from a CPU generator
fails as on CUDA. Registering it cannot be undone, so only a process of its own imports this:

    python tests/devices/pretend_gpu.py clean photo.png -o out --device pretend
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from patchwash.certify import graph, recording

aten = torch.ops.aten


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.empty(0, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass


_setup_privateuseone_for_python_backend("pretend", _Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("pretend", 0)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnPretend(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        with torch.inference_mode(inner.is_inference()):
            outer = torch.Tensor._make_wrapper_subclass(
                cls,
                inner.shape,
                inner.stride(),
                inner.storage_offset(),
                dtype=inner.dtype,
                device=DEVICE,
            )
        outer.held = inner
        return outer

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"pretend {self.held}"

    def __format__(self, spec):
        return format(self.held, spec)

    def tolist(self):
        return self.held.tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), twin)


def _check(operation, args, kwargs):
    if operation.overloadpacket is aten.copy_:
        return
    if operation.overloadpacket in _INDEXING and isinstance(args[0], OnPretend):
        args = (args[0], *args[2:])  # the indices may be on the CPU
    for each in tree_leaves((args, kwargs)):
        plain = isinstance(each, torch.Tensor) and not isinstance(each, OnPretend)
        if isinstance(each, torch.Generator) or (plain and each.ndim):
            raise RuntimeError(f"{operation}: expected all tensors to be on the same device")


def _run(operation, *args, **kwargs):
    if operation is aten._has_compatible_shallow_copy_type.default:
        return False
    _check(operation, args, kwargs)
    stays = (kwargs.get("device") or DEVICE).type == "pretend"
    inner_args, inner_kwargs = tree_map_only(OnPretend, lambda t: t.held, (args, kwargs))
    if "device" in kwargs:
        inner_kwargs["device"] = torch.device("cpu")
    result = operation(*inner_args, **inner_kwargs)
    if operation.overloadpacket is aten.copy_:
        return args[0]
    if not stays:
        return result
    wrapped = tree_map_only(torch.Tensor, OnPretend, result)
    if not any(isinstance(each, OnPretend) for each in tree_leaves((args, kwargs))):
        return wrapped
    return return_and_correct_aliasing(operation, args, kwargs, wrapped)


def _copy(target, source, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_library = torch.library.Library("aten", "IMPL")
# Other factories fill an empty tensor; these would resize it, which a wrapper cannot follow.
for _factory in [
    "empty.memory_format",
    "empty_strided",
    "arange",
    "arange.start",
    "arange.start_step",
    "linspace",
    "logspace",
    "eye",
    "eye.m",
    "randperm",
    "fft_fftfreq",
    "fft_rfftfreq",
]:
    _name, _, _overload = _factory.partition(".")
    _operation = getattr(getattr(aten, _name), _overload or "default")
    _library.impl(_factory, lambda *a, _op=_operation, **k: _run(_op, *a, **k), "PrivateUse1")
_library.impl("copy_", _copy, "PrivateUse1")

# Certificates refuse devices and tensor types that they do not know.
graph._VALUES_AT_ONCE["pretend"] = graph._VALUES_AT_ONCE["cuda"]
recording._PLAIN_TYPES.add(OnPretend)

if __name__ == "__main__":
    from patchwash.cli.main import main

    main()
