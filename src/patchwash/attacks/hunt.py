"""The bookkeeping of a search for the smallest change."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.job import Job
from patchwash.attacks.linearised import TINY, shortest_step, slope
from patchwash.attacks.margins import Margins, gradient_of, rounding_noise
from patchwash.attacks.victim import judge_logits
from patchwash.threats.ball import Norm, size_of

_SOFTNESS = 0.03  # of the first gap: a target's rivals this close to the leader count as well
_LOOKOUT = 0.3  # of the gap
_STRIDE = 0.4  # of the gap: a linear model is not believed for the whole way


class Probe(NamedTuple):
    """Rows that are no longer searched hold zeros."""

    gap: Tensor  #: the logits still to gain; below zero past the boundary
    gradient: Tensor  #: of the gap
    fooled: Tensor


class Hunt:
    """One pass of images under attack. It keeps the best of all that a search shows it."""

    def __init__(self, job: Job, batch: Batch, norm: Norm, steps: int, kappa: float) -> None:
        self.job, self.batch, self.norm, self.steps = job, batch, norm, steps
        self.stored = job.stored
        self.originals, rows = self.stored(batch.images), batch.rows()
        logits = job.victim.logits(self.originals.to(batch.images.dtype))
        wrong = judge_logits(logits, self.originals, batch)[1]
        required = kappa + rounding_noise(job.victim, batch.images, logits)
        self.margins = Margins(job.victim, batch, job.through, required, torch.zeros_like(rows))
        gap = self.margins.deciding(self.margins.gaps(logits, rows, 1))
        if job.victim.is_random:
            gap = self.margins.real(self.originals, rows)
        #: The rows that still cost queries. A search may drop those that it is done with.
        self.active = ~(gap < 0 if kappa or job.victim.is_random else wrong)
        self.first_gap = gap.to(self.originals.dtype).nan_to_num(0, 0, 0).clamp_min(TINY)
        #: The smallest image that fools the model or, while there is none, the closest to it.
        self.best = self.originals.clone()
        self.best_size = torch.zeros_like(self.first_gap).masked_fill(self.active, math.inf)
        self._best_gap = torch.full_like(self.first_gap, math.inf)
        self._blind_votes, self._broken = torch.zeros_like(rows), gap.isnan()
        self._slopes: Tensor | None = None

    @property
    def found(self) -> Tensor:
        return self.best_size.isfinite()

    @property
    def blind(self) -> Tensor:
        """Most steps had no usable gradient, or the model's answer was NaN."""
        return (self._blind_votes > 0) | self._broken

    def schedule(self) -> Iterator[float]:
        """For each step while any row is active, a cosine that falls from 1 towards 0."""
        for step in range(self.steps):
            if not self.active.any():
                return
            yield (1 + math.cos(math.pi * step / self.steps)) / 2

    def stride(self, gap: Tensor, overshoot: float | Tensor) -> Tensor:
        """How much of `gap` one step should close, with a share of the first gap on top."""
        return gap.minimum(_STRIDE * gap.maximum(self.first_gap)) + overshoot * self.first_gap

    def survey(self, candidates: int) -> None:
        """Measure how steeply the likeliest wrong classes gain, so as to head for the nearest.

        It looks from part of the way there: training may have flattened a model at the image.
        """
        gap, gradient, _ = self.probe(self.originals)
        step = shortest_step(self.originals, gradient, _LOOKOUT * gap, self.norm)
        rows = self.active.nonzero()[:, 0]
        images = (self.originals + step).clamp_(0, 1)[rows]
        with torch.enable_grad():
            leaf = images.clone().requires_grad_()
            gaps = self.margins.searched(leaf, rows)
            nearest = gaps.topk(min(candidates, gaps.shape[1] - 1), largest=False)
            columns = nearest.values.unbind(1)
        self._slopes = images.new_full((len(self.batch), gaps.shape[1]), TINY)
        for gap, classes in zip(columns, nearest.indices.T, strict=True):
            gradient = gradient_of(gap, leaf, again=True)
            self._slopes[rows, classes] = slope(images, gradient, self.norm)

    def probe(self, images: Tensor) -> Probe:
        """One forward and one backward pass over the active rows."""
        rows = self.active.nonzero()[:, 0]
        with torch.enable_grad():
            leaf = images[rows].requires_grad_()
            gaps = self.margins.searched(leaf, rows).to(images.dtype)
            gap = self._pursued(gaps, rows)
        gradient = gradient_of(gap, leaf)
        self._blind_votes[rows] += torch.where(size_of(gradient, "linf") > 0, -1, 1)
        searched = self.margins.deciding(gaps)
        margin = self._record(leaf.detach(), rows, searched)
        probe = Probe((gap + margin - searched).nan_to_num(0, 0, 0), gradient, margin < 0)
        if len(rows) == len(images):
            return probe
        return Probe(
            *(t.new_zeros(len(images), *t.shape[1:]).index_copy_(0, rows, t) for t in probe)
        )

    def offer(self, images: Tensor) -> None:
        """Consider a last iterate, which needs no gradient."""
        if len(rows := self.active.nonzero()[:, 0]):
            gaps = self.margins.searched(images[rows], rows).to(images.dtype)
            self._record(images[rows], rows, self.margins.deciding(gaps))

    def _pursued(self, gaps: Tensor, rows: Tensor) -> Tensor:
        if self.batch.targets is not None:
            softness = _SOFTNESS * self.first_gap[rows]
            return (gaps / softness[:, None]).logsumexp(1) * softness
        distances = gaps if self._slopes is None else gaps / self._slopes[rows]
        return gaps.gather(1, distances.argmin(1, keepdim=True))[:, 0]

    def _storable(self, images: Tensor, originals: Tensor) -> Tensor:
        """Rounded, but with no change lost: in L0, a faint one costs as much as a large one."""
        level = max(self.job.eight_bit / 255, torch.finfo(self.batch.images.dtype).eps)
        change = images - originals
        return self.stored((originals + change.sign() * change.abs().clamp_min(level)).clamp_(0, 1))

    def _record(self, images: Tensor, rows: Tensor, margin: Tensor) -> Tensor:
        """Keep what is best so far. Returns the margin: the real one, where that is known."""
        size = size_of(images - self.originals[rows], self.norm)
        margin = self.first_gap[rows].where(size == 0, margin)
        smaller = size < self.best_size[rows]
        if self.norm == "l0" and (asked := smaller & (margin < 0)).any():
            # A few saturated pixels cannot be scaled up afterwards, so they are confirmed now.
            images = self._storable(images, self.originals[rows])
            margin[asked] = self.margins.real(images[asked], rows[asked]).to(margin.dtype)
        won = smaller & (margin < 0)
        better = won | (~self.found[rows] & (margin < self._best_gap[rows]) & (size > 0))
        self.best[rows[better]], self._best_gap[rows[better]] = images[better], margin[better]
        self.best_size[rows[won]] = size[won]
        if self.norm == "l0":
            self.active &= self.best_size > 1
        return margin
