"""Complete verification of small piecewise linear networks: the job of Reluplex (Katz et al.)."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from patchwash.attacks import pgd
from patchwash.attacks.result import even_if_blind
from patchwash.certify.certificate import Certificate, as_labels, votes
from patchwash.certify.graph import Graph, Step
from patchwash.certify.intervals import certify_graph, input_box, read_for
from patchwash.certify.matrices import matrix_of
from patchwash.certify.operations import Activation, Average, Reshape, Weighted
from patchwash.certify.program import minimise
from patchwash.certify.relaxation import Intractable, Relaxation
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float
from patchwash.threats.ball import Ball

Verdict = Literal["verified", "counter-example", "time-out", "unknown"]

_MOST_VALUES = 50_000
_MOST_PRODUCTS = 5_000_000
_GAPS = (0.9, 1e-3)  # the sign is enough, unless the point found is too near a tie to count


@dataclass(frozen=True)
class Verification(Certificate):
    verdicts: list[Verdict]
    images: Tensor
    """The counter-examples, and the original image where there is none."""


class Verifier:
    """`exact`, for any number of batches."""

    def __init__(self, graph: Graph, eps: float, timeout: float) -> None:
        check_at_least(0, timeout=timeout)
        self._graph, self._ball, self._timeout = graph, Ball(eps), timeout
        self._steps = graph.precise_steps("cpu")
        _check_solvable(graph, self._steps)
        self._matrix_of = cache(matrix_of)

    def __call__(self, images: Tensor, labels: Tensor | Sequence[int]) -> Verification:
        first = certify_graph(self._graph, images, labels, self._ball.eps)
        images, labels = images.detach(), as_labels(labels, len(images)).to(images.device)
        examples, broken = images.clone(), first.prediction != labels
        if rows := (~broken & ~first.certified).nonzero()[:, 0].tolist():
            for row, tried in self._attack(images, labels, rows):
                found, broken[row] = self._breaks(tried[None], images[row, None], labels[row, None])
                examples[row] = found[0] if broken[row] else images[row]
        verdicts: list[Verdict] = []
        for row in range(len(images)):
            verdict: Verdict = "counter-example" if broken[row] else "verified"
            if not broken[row] and not first.certified[row]:
                verdict, found = self._decide(images[row, None], labels[row, None])
                examples[row] = found[0]
            verdicts.append(verdict)
        certified = first.certified.new_tensor([verdict == "verified" for verdict in verdicts])
        return Verification(first.prediction, certified, verdicts, examples)

    def _attack(
        self, images: Tensor, labels: Tensor, rows: list[int]
    ) -> Iterator[tuple[int, Tensor]]:
        """The rows that PGD claims to break, with its points. The solver needs no gradient."""
        some = images[rows].to(self._graph.device)
        attack = even_if_blind(pgd)(self._graph.model, some, labels[rows], eps=self._ball.eps)
        return compress(zip(rows, attack.images, strict=True), attack.success.tolist())

    def _breaks(self, tried: Tensor, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The points moved inside the budget, and whether the real model then loses the label."""
        originals = as_float(images)
        inside = self._ball.finish(self._ball.project(tried.to(originals), originals), images)
        inside = inside.to(images.dtype)
        return inside, votes(self._graph.logits(inside)).to(labels.device) != labels

    def _decide(self, image: Tensor, label: Tensor) -> tuple[Verdict, Tensor]:
        """For a batch of one."""
        deadline, rounding = time.monotonic() + self._timeout, self._graph.rounding
        box = input_box(self._graph, image, self._ball.eps)
        try:
            relaxation = Relaxation(self._steps, self._matrix_of, rounding, box, deadline)
            logits, own = relaxation.logits, int(label)
            rivals = np.delete(np.arange(len(logits.center)), own)
            margins = logits[np.full_like(rivals, own)] + logits[rivals] * -1 + -rounding.small
            least = relaxation.least(margins)
        except TimeoutError:
            return "time-out", image
        except Intractable:
            return "unknown", image
        verdict: Verdict = "verified"
        for rival in (each for each in least.argsort() if not least[each] > 0):
            margin = margins[np.array([rival])]
            for gap in _GAPS if margin.reach[0] else ():
                if (seconds := deadline - time.monotonic()) <= 0:
                    return "time-out", image
                solution = minimise(relaxation, margin, seconds, gap)
                if solution.variables is not None:
                    point = relaxation.pixels.center + relaxation.pixels.matrix @ solution.variables
                    tried = torch.from_numpy(point).view(image.shape)
                    found, broken = self._breaks(tried, image, label)
                    if broken:
                        return "counter-example", found
                if solution.timed_out:
                    return "time-out", image
                if solution.proved:
                    break
            else:
                verdict = "unknown"
        return verdict, image


def _check_solvable(graph: Graph, steps: Sequence[Step]) -> None:
    values, products = graph.shape.numel(), 0
    for step in steps:
        if isinstance(step.op, Activation) and step.op.kinks is None:
            where = f" in {step.layer}" if step.layer else ""
            raise PatchwashError(f"{step.kind}{where} is not piecewise linear: use ibp, not exact")
        values += 0 if isinstance(step.op, Reshape) else step.shape.numel()
        products += step.shape.numel() * step.op.terms * isinstance(step.op, Weighted | Average)
    if values > _MOST_VALUES or products > _MOST_PRODUCTS:
        raise PatchwashError(
            f"exact verification takes up to {_MOST_VALUES:,} values and {_MOST_PRODUCTS:,} "
            f"multiplications an image, and this model has {values:,} and {products:,}: use ibp"
        )


def exact(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | Sequence[int],
    eps: float = 0.1,
    *,
    timeout: float = 60,
) -> Verification:
    """Prove that no change of up to `eps` a pixel loses the true label, or find one that does.

    IBP, PGD and linear bounds go first. `timeout` is in seconds, for each image that they leave.
    """
    return Verifier(read_for(model, images, eps), eps, timeout)(images, labels)
