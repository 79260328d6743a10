"""Feinman et al., "Detecting Adversarial Samples from Artifacts" (2017)."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.checkpoint import checkpoint

from patchwash.errors import PatchwashError
from patchwash.flag.base import Flag, Seen, Shape
from patchwash.flag.layers import Tap, as_maps, run, trace, weighted
from patchwash.images import pass_size
from patchwash.models.random_state import kept_random_state, reseed

_LEFT_OUT = 200  # of each class, to choose the bandwidth
_BANDWIDTH_STEPS = 30
_DRAWS, _RATE = 50, 0.5
_RIDGE = 1e-3


class Density(Flag):
    """Minus the log of a Gaussian kernel density: last hidden layer, predicted class."""

    kind = "density"
    references: Tensor
    labels: Tensor
    bandwidth: Tensor

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__(model, shape)
        head = weighted(trace(model, probe := self.probe()), len(probe))[-1]
        self.tap = Tap(head.module, at_input=True)
        for name in ("references", "labels", "bandwidth"):
            self.register_buffer(name, torch.empty(0))

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        pairs = [(_hidden(self.see(images)), labels) for images, labels in batches]
        self.references = torch.cat([features for features, _ in pairs])
        self.labels = torch.cat([labels for _, labels in pairs]).to(self.references.device)
        groups = [self.references[self.labels == label] for label in self.labels.unique()]
        self.bandwidth = _likeliest([each for each in groups if len(each) > 1] or [self.references])

    def measure(self, seen: Seen) -> Tensor:
        features = _hidden(seen)
        measures = features.new_zeros(len(features))
        for label in seen.classes.unique():
            rows, own = seen.classes == label, self.labels == label
            references = self.references[own] if own.any() else self.references
            exponents = _squared_distances(features[rows], references) / (-2 * self.bandwidth**2)
            measures[rows] = math.log(len(references)) - exponents.logsumexp(1)
        return measures


def _hidden(seen: Seen) -> Tensor:
    return as_maps(seen.features).mean((2, 3))


def _squared_distances(points: Tensor, references: Tensor) -> Tensor:
    centre = references.mean(0)  # or the difference of large squares would be mostly rounding
    points, references = points - centre, references - centre
    squares = points.square().sum(1, True) + references.square().sum(1)
    return torch.addmm(squares, points, references.T, alpha=-2)


def _likeliest(groups: list[Tensor]) -> Tensor:
    """The bandwidth of the highest leave-one-out likelihood, by expectation-maximisation."""
    distances = [_squared_distances(group[:_LEFT_OUT], group) for group in groups]
    dimensions = groups[0].shape[1]
    variance = torch.stack([each.mean() for each in distances]).mean() / dimensions
    floor = variance * 1e-4 + 1e-12  # repeated images would drive it to zero
    for _ in range(_BANDWIDTH_STEPS):
        variance = variance.maximum(floor)
        expected = [
            ((each / (-2 * variance)).fill_diagonal_(-torch.inf).softmax(1) * each).sum(1)
            for each in distances
        ]
        variance = torch.cat(expected).mean() / dimensions
    return variance.maximum(floor).sqrt()


class Uncertainty(Flag):
    """The log of the probabilities' variance under dropout, drawn afresh at each call.

    It uses the model's own dropout layers or, without any, drops half of its last hidden layer.
    """

    kind, is_random = "uncertainty", True

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__(model, shape)
        calls = trace(model, probe := self.probe())
        head = weighted(calls, len(probe))[-1]
        own = [each for each in calls if isinstance(each.module, _DropoutNd) and each.module.p]
        self.tap, self._own = Tap(head.module, at_input=True), {each.module for each in own}
        #: The rate, if dropout acts only just before a final linear layer: one pass then serves.
        self._last_rate = None
        is_final = torch.equal(head.returned.float(), self.see(probe).logits.float())
        if type(head.module) is nn.Linear and is_final:
            before = [each for each in calls if each.returned is head.given][-1:]
            if not own:
                self._last_rate = _RATE
            elif len(own) == 1 and before and before[0] is own[0]:
                last = own[0].module
                self._last_rate = last.p if type(last) is nn.Dropout else None

    def measure(self, seen: Seen) -> Tensor:
        with kept_random_state(seen.images.device):
            reseed(self.draws.getrandbits(63), seen.images.device)
            logits = self._whole(seen) if self._last_rate is None else self._head(seen)
        # In single precision a confident answer has no variance, and so no gradient.
        return logits.double().softmax(2).var(0, correction=0).sum(1).add(1e-300).log()

    def _head(self, seen: Seen) -> Tensor:
        head, features, rate = self.tap and self.tap.module, seen.features, self._last_rate
        assert rate and isinstance(head, nn.Linear)
        kept = torch.rand(_DRAWS, *features.shape).ge_(rate).to(features.device)
        bias = None if head.bias is None else head.bias.detach().float()
        return functional.linear(kept * (features / (1 - rate)), head.weight.detach().float(), bias)

    def _whole(self, seen: Seen) -> Tensor:
        """Each pass is run again for its gradient, so that memory holds one at a time."""
        images = seen.images
        parts = torch.arange(len(images)).repeat(_DRAWS).split(pass_size(images))
        logits = [checkpoint(self._dropped, images, rows, use_reentrant=False) for rows in parts]
        return torch.cat(logits).unflatten(0, (_DRAWS, -1))

    def _dropped(self, images: Tensor, rows: Tensor) -> Tensor:
        def switch_on(module: nn.Module, given: Any) -> None:
            module.train()  # `run` restores the modes

        def drop(module: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            return functional.dropout(given[0], _RATE)

        assert self.tap
        with ExitStack() as hooks:
            for module in self._own or [self.tap.module]:
                hook = switch_on if self._own else drop
                hooks.enter_context(module.register_forward_pre_hook(hook))
            return self.as_logits(run(self.model, images[rows])[0])


class Combined(Flag):
    """Logistic regression on the density and the uncertainty."""

    kind, is_random = "combined", True
    weights: Tensor

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__(model, shape)
        self.density, self.uncertainty = Density(model, shape), Uncertainty(model, shape)
        self.tap = self.density.tap
        self.register_buffer("weights", torch.empty(0))

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.density.learn(batches)

    def both(self, seen: Seen) -> Tensor:
        self.uncertainty.draws = self.draws
        return torch.stack([self.density.measure(seen), self.uncertainty.measure(seen).float()], 1)

    def weigh(self, clean: Tensor, adversarial: Tensor) -> None:
        """Fit the regression by Newton's method, to `both` of images that `learn` has not seen."""
        if not len(adversarial):
            raise PatchwashError("no attack succeeded, so nothing can be learnt: raise eps")
        values = torch.cat([clean, adversarial]).double()
        truth = (torch.arange(len(values), device=values.device) >= len(clean)).double()
        scale = values.std(0).clamp_min(1e-12)
        inputs = functional.pad((values - values.mean(0)) / scale, (0, 1), value=1)
        weights, ridge = inputs.new_zeros(3), _RIDGE * len(values) * torch.eye(3).to(inputs)
        for _ in range(25):
            chance = (inputs @ weights).sigmoid()
            curvature = inputs.T * (chance * (1 - chance)) @ inputs + ridge
            weights -= torch.linalg.solve(curvature, inputs.T @ (chance - truth) + ridge @ weights)
        self.weights = (weights[:2] / scale).float()  # the threshold takes the intercept's place

    def measure(self, seen: Seen) -> Tensor:
        return self.both(seen) @ self.weights
