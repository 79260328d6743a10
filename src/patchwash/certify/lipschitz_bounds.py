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
from patchwash.certify.operations import Concatenate, Reshape, Sum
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


class _Point(NamedTuple):
    """A layer's exact values on the images, and L2 bounds for the balls around them."""

    values: Tensor
    moved: Tensor  #: how far the exact values can move
    error: Tensor  #: how far the real model's values can lie from the exact ones


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.steps = graph, graph.precise_steps()
        self.norms = dict(zip(self.steps, map(step_norm, graph.precise_steps("cpu")), strict=True))
        self.gains = [1.0]  # of the image, then of each step
        for step in self.steps:
            inputs = torch.tensor([self.gains[at] for at in step.inputs], dtype=torch.float64)
            self.gains.append(float(combine(step, self.norms[step], *inputs)) * _ROUND_UP)
        # How fast a step's rounding error grows with each of its inputs.
        self._growth: dict[Step, list[float]] = {}

    @direct_convolutions()
    def radii(self, images: Tensor) -> tuple[Tensor, Tensor]:
        real = self.graph.logits(images)
        exact = images.detach().to(self.graph.device, torch.float64)
        prediction, (body, head) = votes(real), split_head(self.steps)
        own = prediction.clamp_min(0)[:, None]
        logits = walk(self.steps, exact, lambda step, *inputs: step.op(*inputs))
        margins = (logits.gather(1, own) - logits).scatter(1, own, torch.inf)
        # How much a change of the features can change each margin.
        slopes = (head.weight[own] - head.weight).norm(dim=2) if head else math.sqrt(2)

        def radius(room: Tensor) -> Tensor:
            found = (room / (slopes * self.gains[len(body)])).amin(1).nan_to_num(0)
            return found.clamp(0, math.sqrt(exact[0].numel()))  # the diagonal of [0, 1]

        # The radius without rounding bounds the values, and so the rounding within any smaller one.
        widest, kind = radius(margins), torch.finfo(self.graph.dtype)
        cast = kind.eps * (_length(exact.abs() + kind.tiny) + widest)
        features = walk(body, _Point(exact, widest, cast), self._advance)
        allowance = slopes * features.error[:, None] + self.graph.rounding.small
        last = self._advance(self.steps[-1], features) if head else features
        if head:
            allowance = allowance + math.sqrt(2) * self._rounded(self.steps[-1], features)[:, None]
        check_faithful(~(_length(real - logits) > last.error))
        return prediction, radius(margins - allowance).where(prediction >= 0, 0) * (1 - 1e-9)

    def _advance(self, step: Step, *points: _Point) -> _Point:
        values, moves, errors = zip(*points, strict=True)
        moved, error = (combine(step, self.norms[step], *each) for each in (moves, errors))
        return _Point(step.op(*values), moved, error + self._rounded(step, *points))

    def _rounded(self, step: Step, *points: _Point) -> Tensor:
        """The length of the step's own rounding error, anywhere in the ball."""
        if not step.op.roundings:
            return torch.zeros_like(points[0].error)
        error = partial(self.graph.rounding.error, step.op)
        sizes, strays = [p.values.abs() for p in points], [p.moved + p.error for p in points]
        if step not in self._growth:
            zeros = [torch.zeros_like(size[:1]) for size in sizes]

            def alone(at: int, size: Tensor) -> Tensor:
                return error(*zeros[:at], size, *zeros[at + 1 :])

            self._growth[step] = [schur_bound(partial(alone, at), z) for at, z in enumerate(zeros)]
        growth = sum(rate * stray for rate, stray in zip(self._growth[step], strays, strict=True))
        largest = [
            (s.movedim(0, -1) + d).movedim(-1, 0) for s, d in zip(sizes, strays, strict=True)
        ]
        overflows = _length(error(*largest)).isnan()
        return (_length(error(*sizes)) + growth).masked_fill(overflows, torch.nan)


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
