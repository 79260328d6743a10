"""Nets to train from scratch, of layers so plain that intervals and solvers can bound them."""

import math
from itertools import pairwise

from torch import nn

Shape = tuple[int, int, int]
"""Channels, height and width."""

_LAST_SIDE = 8


def small_cnn(shape: Shape, classes: int, width: int = 32, hidden: int = 128) -> nn.Sequential:
    """Convolutions that halve the image until it is at most 8 pixels a side, then two layers."""
    channels, rows, columns = shape
    layers: list[nn.Module] = []
    while not layers or max(rows, columns) > _LAST_SIDE:
        kernel = 4 if not layers and min(rows, columns) > 1 else 3
        wider = min(2 * channels, 4 * width) if layers else width
        layers += [nn.Conv2d(channels, wider, kernel, stride=2, padding=1), nn.ReLU()]
        channels, rows, columns = wider, (rows + 4 - kernel) // 2, (columns + 4 - kernel) // 2
    return nn.Sequential(*layers, *_head([channels * rows * columns, hidden], classes))


def small_mlp(shape: Shape, classes: int, hidden: int = 32) -> nn.Sequential:
    """Two hidden layers, with few enough ReLUs for exact verification."""
    return nn.Sequential(*_head([math.prod(shape), hidden, hidden], classes))


def _head(sizes: list[int], classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return [*layers, nn.Linear(sizes[-1], classes)]
