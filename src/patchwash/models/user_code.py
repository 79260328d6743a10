"""The user's own modules: `module:attribute` and `file.py:attribute`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from patchwash.data.preprocess import Preprocess
from patchwash.errors import PatchwashError
from patchwash.models.classifier import Classifier, find_classifier
from patchwash.models.isolation import isolated


def load_attribute(spec: str) -> nn.Module:
    """The module that `spec` names, or that the class or function it names returns."""
    source, _, attribute = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in attribute.split(".")):
        raise PatchwashError(f"{spec!r} should be module:attribute or file.py:attribute")
    file = Path(source).expanduser().absolute() if source.endswith(".py") else None
    if file and not file.is_file():
        raise PatchwashError(f"cannot load {spec}: {file} does not exist")
    folders = [file.parent, Path.cwd()] if file else [Path.cwd()]
    with isolated(f"cannot load {spec}"), _importable(folders):
        torch.default_generator.manual_seed(0)  # so that a resumed run gets the same module
        module = _import_file(file) if file else importlib.import_module(source)
        if not hasattr(module, attribute.split(".")[0]):
            raise PatchwashError(f"cannot load {spec}: {source} defines no {attribute!r}")
        found = attrgetter(attribute)(module)
        if callable(found) and not isinstance(found, nn.Module):
            found = found()
    if not isinstance(found, nn.Module):
        raise PatchwashError(
            f"{spec} gives {type(found).__name__}, not a torch.nn.Module: "
            "name a module, or a class or function that returns one"
        )
    return found


@contextmanager
def _importable(folders: list[Path]) -> Iterator[None]:
    added = [str(folder) for folder in folders]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # Last, not gone: the code may import its neighbours later, but must not shadow libraries.
        for folder in added:
            if folder in sys.path:
                sys.path.remove(folder)
            if folder not in sys.path:
                sys.path.append(folder)


def _import_file(file: Path) -> ModuleType:
    # Two files called model.py must not collide.
    name = f"patchwash_user_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def as_classifier(net: nn.Module, name: str) -> Classifier:
    """`net` as it is, described by its own attributes or else by the one Classifier inside it."""
    if isinstance(net, Classifier):
        return net.eval()
    inner = find_classifier(net)
    shape = _stated_shape(net)
    return Classifier(
        net,
        name=name,
        preprocess=preprocess_of(net),
        class_names=class_names_of(net),
        fixed_size=(shape[-2], shape[-1]) if shape else None,
        channels=shape[0] if len(shape) == 3 else None,
        differentiable=inner.differentiable if inner else True,
    )


def preprocess_of(model: nn.Module) -> Preprocess | None:
    if shape := _stated_shape(model):
        return Preprocess((shape[-2], shape[-1]), channels=shape[0] if len(shape) == 3 else 3)
    classifier = find_classifier(model)
    return classifier.preprocess if classifier else None


def class_names_of(model: nn.Module) -> list[str] | None:
    names = getattr(model, "class_names", None)
    if names is None:
        classifier = find_classifier(model)
        return classifier.class_names if classifier else None
    if isinstance(names, Mapping):
        if set(names) != set(range(len(names))):
            raise PatchwashError("class_names must be a list, or map 0, 1, ... to names")
        names = [names[index] for index in range(len(names))]
    return [str(name) for name in names]


def _stated_shape(net: nn.Module) -> tuple[int, ...]:
    stated = getattr(net, "input_size", None)
    match stated:
        case None:
            return ()
        case int(side) if side > 0:
            return side, side
        case [int(), int()] | [1 | 3, int(), int()] if min(stated) > 0:
            return tuple(stated)
    raise PatchwashError(
        f"input_size must be a side, (height, width) or (1 or 3, height, width), not {stated!r}"
    )
