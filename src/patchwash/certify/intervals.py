"""Interval bound propagation: Gowal et al., "On the Effectiveness of Interval Bound Propagation
for Training Verifiably Robust Models" (2018)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchwash.certify.certificate import Certificate, as_labels, check_classes, votes
from patchwash.certify.graph import (
    Graph,
    Step,
    check_faithful,
    count_classes,
    spans,
    split_head,
    walk,
)
from patchwash.certify.operations import Affine, Weighted
from patchwash.certify.rounding import Rounding
from patchwash.certify.running import direct_convolutions
from patchwash.errors import check_at_least
from patchwash.images import check_images


class Bounds(NamedTuple):
    lower: Tensor
    upper: Tensor


def _center_and_radius(box: Bounds) -> tuple[Tensor, Tensor]:
    center = (box.lower + box.upper).mul_(0.5)
    return center, box.upper - center


def _size(box: Bounds) -> Tensor:
    return (-box.lower).clamp_min_(box.upper)


def _advance(rounding: Rounding | None, step: Step, *boxes: Bounds) -> Bounds:
    op = step.op
    if rounding and isinstance(op, Weighted):
        center, radius = _center_and_radius(boxes[0])
        # Rebinding frees each input before the next pass takes its memory.
        center, size = op(center), _size(boxes[0])
        if rounding.surely_fits(op, size):
            radius = rounding.spread_with_error(op, radius, size)
            return Bounds(center - radius, center.add_(radius))
    if isinstance(op, Affine):
        centers, radii = zip(*map(_center_and_radius, boxes), strict=True)
        center, radius = op(*centers), op.spread(*radii)
        lower, upper = center - radius, center + radius
    else:
        lower, upper = (op(*ends) for ends in zip(*boxes, strict=True))
    if rounding and op.roundings:
        error = rounding.error(op, *map(_size, boxes))
        return Bounds(lower - error, upper + error)
    return Bounds(lower, upper)


def _margins(
    steps: Sequence[Step], box: Bounds, labels: Tensor, rounding: Rounding | None = None
) -> Tensor:
    """N x classes lower bounds on the label's logit less each logit; 0 at the label itself."""
    body, head = split_head(steps)
    box, own = walk(body, box, partial(_advance, rounding)), labels[:, None]
    if head is None:
        return (box.lower.gather(1, own) - box.upper).scatter(1, own, 0)
    center, radius = _center_and_radius(box)
    logits, differences = head(center), head.weight[own] - head.weight
    margins = logits.gather(1, own) - logits - (differences.abs() @ radius[..., None])[..., 0]
    if rounding:
        error = rounding.error(head, _size(box))
        margins = (margins - error.gather(1, own) - error).scatter(1, own, 0)
    return margins


def input_box(graph: Graph, images: Tensor, eps: float) -> Bounds:
    """In float64, and wide enough for a ball whose edge is rounded, or cast to the model's type."""
    exact = images.detach().to(graph.device, torch.float64)
    kinds = torch.finfo(images.dtype), torch.finfo(graph.dtype)
    eps = min(eps, 2)
    radius = eps + sum(kind.eps * (exact.abs() + eps + kind.tiny) for kind in kinds)
    own = exact.to(graph.dtype).double()  # pixels may lie a little outside [0, 1]
    lower, upper = (exact - radius).clamp(0, 1), (exact + radius).clamp(0, 1)
    return Bounds(lower.minimum(own), upper.maximum(own))


def _output_box(graph: Graph, steps: Sequence[Step], images: Tensor, eps: float) -> Bounds:
    lower, upper = walk(steps, input_box(graph, images, eps), partial(_advance, graph.rounding))
    return Bounds(lower.where(lower == lower, -torch.inf), upper.where(upper == upper, torch.inf))


def _checked_logits(graph: Graph, steps: Sequence[Step], images: Tensor) -> Tensor:
    """The real model's, after checking on the last image that the graph still describes it."""
    logits = graph.logits(images)
    lower, upper = _output_box(graph, steps, images[-1:], 0)
    check_faithful(~((logits[-1] < lower) | (logits[-1] > upper)))
    return logits


def read_for(model: nn.Module, images: Tensor, eps: float) -> Graph:
    check_images(images)
    check_at_least(0, eps=eps)
    return Graph(model, images)


@direct_convolutions()
def certify_graph(
    graph: Graph, images: Tensor, labels: Tensor | Sequence[int], eps: float
) -> Certificate:
    steps, labels = graph.precise_steps(), as_labels(labels, len(images)).to(graph.device)
    check_classes(labels, count_classes(steps))
    prediction, certified = torch.empty_like(labels), torch.empty_like(labels, dtype=torch.bool)
    for span in spans(graph, steps, len(images)):
        prediction[span] = votes(_checked_logits(graph, steps, images[span]))
        box = input_box(graph, images[span], eps)
        margins = _margins(steps, box, labels[span], graph.rounding)
        certified[span] = (margins > graph.rounding.small).sum(1) == margins.shape[1] - 1
    check_faithful(~certified | (prediction == labels))
    return Certificate(prediction.to(images.device), certified.to(images.device))


def ibp(
    model: nn.Module, images: Tensor, labels: Tensor | Sequence[int], eps: float = 0.1
) -> Certificate:
    """Certify that no change of up to `eps` a pixel, within [0, 1], loses the true label."""
    return certify_graph(read_for(model, images, eps), images, labels, eps)


@direct_convolutions()
def output_bounds(model: nn.Module, images: Tensor, eps: float = 0.1) -> Bounds:
    """Float64 limits on each logit under such changes, rounding included."""
    graph = read_for(model, images, eps)
    steps = graph.precise_steps()
    both = images.new_empty(2, len(images), count_classes(steps), dtype=torch.float64)
    for span in spans(graph, steps, len(images)):
        _checked_logits(graph, steps, images[span])
        both[:, span] = torch.stack(_output_box(graph, steps, images[span], eps))
    return Bounds(*both)


class MarginBound:
    """IBP's margins for training: differentiable, in the model's precision, and no certificate.

    It reads the model once, in eval mode, and then follows its weights and running statistics.
    Build it after moving the model to its device.
    """

    def __init__(self, model: nn.Module, input_shape: Sequence[int]) -> None:
        self._graph = Graph(model, input_shape)
        count_classes(self._graph.precise_steps())

    def __call__(self, images: Tensor, labels: Tensor, eps: float | Tensor) -> Tensor:
        """N x classes, 0 at the label. `cross_entropy(-margins, labels)` is the worst-case loss."""
        self._graph.check_shape(images)
        box = Bounds((images - eps).clamp(0, 1), (images + eps).clamp(0, 1))
        return _margins(self._graph.steps(), box, labels)
