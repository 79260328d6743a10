"""Lipschitz bounds (Szegedy et al., 2014), and the L2 radius that they certify (Tsuzuku, Sato and
Sugiyama, 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from patchwash.certify.certificate import as_labels, check_classes, votes
from patchwash.certify.graph import (
    Graph,
    Step,
    check_faithful,
    count_classes,
    spans,
    split_head,
    walk,
)
from patchwash.certify.norms import schur_bound, step_norm
from patchwash.certify.operations import Concatenate, Operation, Reshape, Sum
from patchwash.certify.rounding import Rounding
from patchwash.certify.running import direct_convolutions
from patchwash.errors import PatchwashError
from patchwash.images import check_images

_ROUND_UP = 1 + 1e-12


class Layer(NamedTuple):
    name: str
    kind: str
    bound: float | None  #: None for a sum or a concatenation, which has several inputs
    so_far: float  #: from the image to this layer's output


def combine(step: Step, norm: float | Tensor, *changes: Tensor) -> Tensor:
    """The largest change of a step's output, given those of its inputs."""
    if isinstance(step.op, Sum):
        return changes[0] + abs(step.op.weight) * changes[1]
    if isinstance(step.op, Concatenate):
        return torch.linalg.vector_norm(torch.stack(changes), dim=0)
    return norm * changes[0]


class _Seen(NamedTuple):
    """What the exact pass notes of a step that rounds, for each image."""

    error: Tensor  #: the length of its rounding error on the image itself
    largest: list[Tensor]  #: the largest magnitude in each input


class _Point(NamedTuple):
    """L2 bounds at a layer, for the balls around the images."""

    moved: Tensor  #: how far the exact values can move
    error: Tensor  #: how far the real model's values can lie from the exact ones


class _Growth(NamedTuple):
    rates: list[float]  #: how fast a step's rounding error grows with each of its inputs
    ceiling: float  #: no input below it overflows


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.steps = graph, graph.precise_steps()
        self.norms = dict(zip(self.steps, map(step_norm, graph.precise_steps("cpu")), strict=True))
        self.gains = [1.0]  # of the image, then of each step
        for step in self.steps:
            inputs = torch.tensor([self.gains[at] for at in step.inputs], dtype=torch.float64)
            self.gains.append(float(combine(step, self.norms[step], *inputs)) * _ROUND_UP)
        self._growth: dict[Step, _Growth] = {}

    @direct_convolutions()
    def radii(self, images: Tensor) -> tuple[Tensor, Tensor]:
        real = self.graph.logits(images)
        exact = images.detach().to(self.graph.device, torch.float64)
        prediction, (body, head) = votes(real), split_head(self.steps)
        own = prediction.clamp_min(0)[:, None]
        seen: dict[Step, _Seen] = {}
        logits = walk(self.steps, exact, partial(self._run, seen))
        margins = (logits.gather(1, own) - logits).scatter(1, own, torch.inf)
        # How much a change of the features can change each margin.
        slopes = (head.weight[own] - head.weight).norm(dim=2) if head else math.sqrt(2)

        def radius(room: Tensor) -> Tensor:
            found = (room / (slopes * self.gains[len(body)])).amin(1).nan_to_num(0)
            return found.clamp(0, math.sqrt(exact[0].numel()))  # the diagonal of [0, 1]

        # The radius without rounding bounds the values, and so the rounding within any smaller one.
        widest, kind = radius(margins), torch.finfo(self.graph.dtype)
        cast = kind.eps * (_length(exact.abs() + kind.tiny) + widest)
        features = walk(body, _Point(widest, cast), partial(self._advance, seen))
        allowance = slopes * features.error[:, None] + self.graph.rounding.small
        last = self._advance(seen, self.steps[-1], features) if head else features
        if head:
            rounded = self._rounded(seen, self.steps[-1], features)
            allowance = allowance + math.sqrt(2) * rounded[:, None]
        check_faithful(~(_length(real - logits) > last.error))
        return prediction, radius(margins - allowance).where(prediction >= 0, 0) * (1 - 1e-9)

    def _run(self, seen: dict[Step, _Seen], step: Step, *inputs: Tensor) -> Tensor:
        if step.op.roundings:
            if step not in self._growth:
                self._growth[step] = _growth(self.graph.rounding, step.op, *inputs)
            sizes = [each.abs() for each in inputs]
            error = _length(self.graph.rounding.error_if_it_fits(step.op, *sizes))
            seen[step] = _Seen(error, [size.flatten(1).amax(1) for size in sizes])
        return step.op(*inputs)

    def _advance(self, seen: dict[Step, _Seen], step: Step, *points: _Point) -> _Point:
        moves, errors = zip(*points, strict=True)
        moved, error = (combine(step, self.norms[step], *each) for each in (moves, errors))
        return _Point(moved, error + self._rounded(seen, step, *points))

    def _rounded(self, seen: dict[Step, _Seen], step: Step, *points: _Point) -> Tensor:
        """The length of the step's own rounding error, anywhere in the ball. NaN on overflow."""
        if not step.op.roundings:
            return torch.zeros_like(points[0].error)
        (error, sizes), (rates, ceiling) = seen[step], self._growth[step]
        for point, largest, rate in zip(points, sizes, rates, strict=True):
            stray = point.moved + point.error
            error = (error + rate * stray).where(largest + stray < ceiling, torch.nan)
        return error


def _growth(rounding: Rounding, op: Operation, *inputs: Tensor) -> _Growth:
    zeros = [torch.zeros_like(each[:1]) for each in inputs]

    def alone(at: int, size: Tensor) -> Tensor:
        return rounding.error(op, *zeros[:at], size, *zeros[at + 1 :])

    rates = [schur_bound(partial(alone, at), each) for at, each in enumerate(zeros)]
    return _Growth(rates, rounding.ceiling(op, *(each + 1 for each in zeros)))


def _length(values: Tensor) -> Tensor:
    return values.flatten(1).norm(dim=1)


@dataclass(frozen=True)
class LipschitzReport:
    """Print it for a table."""

    layers: list[Layer]
    overall: float  #: no change of the input moves the output further than this times its length
    prediction: Tensor
    #: Per image: no shorter change alters the prediction. 0 where it is not the given label.
    radius: Tensor
    _analysis: _Analysis = field(repr=False)

    def on(self, images: Tensor, labels: Tensor | Sequence[int] | None = None) -> Self:
        """The same bounds, with the predictions and radii of other images."""
        check_images(images)
        graph, steps = self._analysis.graph, self._analysis.steps
        graph.check_shape(images)
        classes = count_classes(steps)
        if labels is not None:
            check_classes(labels := as_labels(labels, len(images)).to(images.device), classes)
        prediction = images.new_empty(len(images), dtype=torch.long)
        radius = images.new_empty(len(images), dtype=torch.float64)
        for span in spans(graph, steps, len(images)):
            prediction[span], radius[span] = self._analysis.radii(images[span])
        if labels is not None:
            radius[prediction != labels] = 0
        return replace(self, prediction=prediction, radius=radius)

    def __str__(self) -> str:
        rows = [("layer", "operation", "bound", "so far")]
        for name, kind, bound, so_far in self.layers:
            rows.append((name, kind, "" if bound is None else f"{bound:.4g}", f"{so_far:.4g}"))
        rows.append(("overall", "", "", f"{self.overall:.4g}"))
        names, kinds = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{a:{names}}  {b:{kinds}}  {c:>10}  {d:>10}" for a, b, c, d in rows)


def lipschitz(
    model: nn.Module, inputs: Tensor | Sequence[int], labels: Tensor | Sequence[int] | None = None
) -> LipschitzReport:
    """L2 bounds per layer and overall. `inputs` is the shape of one input, or images to certify."""
    if isinstance(inputs, Tensor):
        check_images(inputs)
    elif labels is not None:
        raise PatchwashError("labels need images, not a shape")
    analysis = _Analysis(Graph(model, inputs))
    layers = [
        Layer(s.layer, s.kind, None if len(s.inputs) > 1 else analysis.norms[s], gain)
        for s, gain in zip(analysis.steps, analysis.gains[1:], strict=True)
        if not isinstance(s.op, Reshape)
    ]
    nothing = torch.empty(0, dtype=torch.float64)
    report = LipschitzReport(layers, analysis.gains[-1], nothing.long(), nothing, analysis)
    return report.on(inputs, labels) if isinstance(inputs, Tensor) else report


def operator_norm(layer: nn.Module, input_shape: Sequence[int]) -> float:
    """An upper bound on a layer's L2 operator norm, for inputs of this shape without the batch."""
    return lipschitz(layer, input_shape).overall
