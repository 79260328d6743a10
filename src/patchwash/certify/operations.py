"""The operations that certificates can reason about. Each treats a batch's images separately."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Pair = tuple[int, int]


class Operation:
    """Unless it is `Affine`, no output falls when an input rises."""

    roundings = 0  #: how often a value is rounded to the model's type; 0 is an exact operation
    terms = 0  #: the length of the longest sum

    def __call__(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        """What the rounding error is relative to: affine in the inputs' magnitudes.

        Factors count as `small` larger than they are, since they may underflow.
        """
        raise NotImplementedError

    def peak(self, *sizes: Tensor) -> Tensor | float:
        """A bound on intermediate values that may exceed `size`."""
        return 0.0


class Affine(Operation):
    def spread(self, *radii: Tensor) -> Tensor:
        """The map with every coefficient made positive, and no offset."""
        raise NotImplementedError


@dataclass
class Weighted(Affine):
    weight: Tensor
    bias: Tensor | None
    roundings = 3

    def __post_init__(self) -> None:
        self.terms = self.weight.shape[1:].numel()
        self._magnitudes: dict[float, Tensor] = {}

    @torch.inference_mode(False)  # a later gradient may need it
    def magnitudes(self, small: float) -> Tensor:
        if small not in self._magnitudes:
            self._magnitudes[small] = self.weight.abs() + small
        return self._magnitudes[small]

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.apply(inputs[0], self.weight, self.bias)

    def spread(self, *radii: Tensor) -> Tensor:
        return self.apply(radii[0], self.weight.abs())

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.abs()
        return self.apply(sizes[0], self.magnitudes(small), bias)


class Dense(Weighted):
    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)


@dataclass
class Convolution(Weighted):
    stride: Pair
    padding: tuple[Pair, Pair]  #: zeros before and after, for rows and for columns
    dilation: Pair
    groups: int

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        (top, bottom), (left, right) = self.padding
        if (top, left) != (bottom, right):
            x = F.pad(x, (0, right - left, 0, bottom - top))
        return F.conv2d(x, weight, bias, self.stride, (top, left), self.dilation, self.groups)


@dataclass
class Scale(Affine):
    scale: Any  #: a tensor or a number, as is `shift`
    shift: Any = 0.0
    roundings = 4  # the constants themselves may be rounded, or inverted, first

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * self.scale + self.shift

    def spread(self, *radii: Tensor) -> Tensor:
        return radii[0] * abs(self.scale)

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        return sizes[0] * (abs(self.scale) + small) + abs(self.shift)


class BatchNorm(Scale):
    """Kernels subtract the mean first or last; the rounding allowance covers both."""

    roundings = 10

    def __init__(
        self, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> None:
        # A clone, since a training pass may update the statistics before this one's backward.
        self._mean, self._weight, self._bias = mean.clone(), weight, bias
        self._inverse = (variance + eps).rsqrt()
        scale = weight * self._inverse
        super().__init__(scale, bias - self._mean * scale)

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        factor = (abs(self.scale) + small) * (1 + small * self._inverse**2)
        offset = self._bias.abs() + small * self._weight.abs()
        return (sizes[0] + self._mean.abs()) * factor + offset

    def peak(self, *sizes: Tensor) -> Tensor:
        factor = self._inverse.clamp_min(1) * self._weight.abs().clamp_min(1)
        return (sizes[0] + self._mean.abs() + 1) * factor


@dataclass
class Sum(Affine):
    """The first input plus `weight` times the second."""

    weight: float
    roundings = 3

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].add(inputs[1], alpha=self.weight)

    def spread(self, *radii: Tensor) -> Tensor:
        return radii[0].add(radii[1], alpha=abs(self.weight))

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        return sizes[0].add(sizes[1], alpha=abs(self.weight) + small)


@dataclass
class Average(Operation):
    """A linear map without negative coefficients."""

    function: Callable[[Tensor], Tensor]
    terms: int
    roundings = 3

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        return self(*sizes)

    def peak(self, *sizes: Tensor) -> Tensor:
        return self(*sizes) * self.terms


@dataclass
class MaxPool(Operation):
    function: Callable[[Tensor], Tensor]
    rows: Tensor  #: for each output row, the input rows in its window; -1 fills short ones
    columns: Tensor

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])


@dataclass
class Activation(Operation):
    function: Callable[[Tensor], Tensor]
    slope: float = 1.0  #: the steepest
    #: Up to a constant, the function is `leak * x` plus `gain * relu(x - at)` for each (at, gain).
    #: None if it is not piecewise linear.
    kinks: Sequence[tuple[float, float]] | None = None
    leak: float = 0.0
    reach: float = 0.0  #: the size of the values that it is computed from, besides its input
    roundings: int = 3

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(inputs[0])

    def size(self, small: float, *sizes: Tensor) -> Tensor:
        return sizes[0] * (self.slope + small) + self(sizes[0].new_zeros(())).abs() + self.reach


@dataclass
class Reshape(Operation):
    shape: Sequence[int]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(len(inputs[0]), *self.shape)


@dataclass
class Gather(Operation):
    """Padding, slicing, permuting or repeating."""

    index: Tensor  #: each output's position in the flat input, from 1; 0 stands for `fill`
    fill: float = 0.0

    def __post_init__(self) -> None:
        self.index = self.index.long()  # precise steps get every tensor as float64

    def __call__(self, *inputs: Tensor) -> Tensor:
        return F.pad(inputs[0].flatten(1), (1, 0), value=self.fill)[:, self.index]


@dataclass
class Concatenate(Operation):
    dim: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.dim)
