"""A call of a torch function, and its reading as an operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from patchwash.certify.operations import Operation


class Unsupported(Exception):
    """The message says in which form: "... is not supported" follows it."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


class Reading:
    """`make(**settings)` is the operation. Settings may be weights, which are read at each use."""

    def __init__(
        self, make: Callable[..., Operation], *inputs: "Tensor | Reading", **settings: Any
    ) -> None:
        self.make, self.inputs, self.settings = make, inputs, settings


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    output: Any
    varies: Callable[[object], bool]  #: whether a value depends on the image


#: Takes the call, then the function's own arguments. Returns the input itself if nothing changes.
Reader = Callable[..., Reading | Tensor | list[Reading]]
READERS: dict[Any, Reader] = {}


def reads(*names: str, homes: Sequence[Any] = (torch, Tensor, F)) -> Callable[[Reader], Reader]:
    """Register a reader for every form of these functions: method, operator, in place."""

    def register(reader: Reader) -> Reader:
        for name in names:
            for form in (name, f"{name}_", f"__{name}__", f"__i{name}__"):
                for home in homes:
                    if callable(function := getattr(home, form, None)):
                        READERS[function] = reader
        return reader

    return register


def pair(value: Any) -> tuple[int, int]:
    values = value if isinstance(value, Sequence) else [value]
    return int(values[0]), int(values[-1])
