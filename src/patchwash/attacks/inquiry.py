"""The books of a black-box attack: its queries, the images still open, and the best of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.job import Job, Options, job_for
from patchwash.attacks.oracle import BlackBox, Oracle
from patchwash.attacks.result import GradientError, R, Result
from patchwash.errors import check_at_least
from patchwash.images import pass_size
from patchwash.threats.ball import Norm, size_of

_USE_LABELS = "for labels alone, use the attack boundary"
_FAIR_TRIAL = 4  # changed images with the same score, before that counts as a constant
#: Relative: sums come out differently in batches of other sizes, and GPUs convolve in TF32.
_SAME_ON_CPU, _SAME_ON_GPU = 1e-5, 1e-3
#: On the boundary itself rounding decides the class, and a random model needs more room still.
_STRETCHES = (1.001, 1, 1.1, 1.5, 3)


class NoAnswerError(GradientError):
    """A black box gave nothing to go by."""

    def __init__(self, result: Result, advice: str = _USE_LABELS) -> None:
        super().__init__(result)
        self.args = (
            f"the model's answers gave nothing to go by on {int(result.inconclusive.sum())} of "
            f"{len(result.inconclusive)} images (no scores, or constant, NaN or erratic ones), so "
            f"their survival is no sign of robustness: {advice}",
        )

    @classmethod
    def check(cls, result: R, advice: str = _USE_LABELS) -> R:
        if result.inconclusive.any():
            raise cls(result, advice)
        return result


@contextmanager
def asking(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    target: Classes | None,
    **options: Unpack[Options],
) -> Iterator[tuple[Job, Oracle]]:
    oracle = Oracle(model, options.get("defense"))
    with job_for(oracle, images, labels, target, **options) as job:
        yield job, oracle


class Inquiry:
    """Keeps the candidate with the lowest margin. All open images have had equally many queries.

    Candidates and probes come as open images x any number x C x H x W.
    """

    FINAL_QUERIES = 1

    def __init__(self, job: Job, oracle: Oracle, queries: int, scores: bool = True) -> None:
        check_at_least(1, queries=queries)
        self.job, self.oracle, self.scores, self.stored = job, oracle, scores, job.stored
        self.rows, self.open, self.originals = job.batch.rows(), job.batch, job.originals
        self.allowed = self.left = max(0, int(queries) - self.FINAL_QUERIES)
        self.spent = torch.zeros_like(self.rows)
        self.soft = job.batch.targets is not None  # as the Square attack's paper has it
        self.best = self.originals.clone()
        self.best_rank = self.best.new_full(self.rows.shape, torch.inf)
        self.first_margin = torch.full_like(self.best_rank, torch.nan)
        self.ties = torch.zeros_like(self.rows)  #: -1 once a score has moved
        self._watching = False

    def begin(self, images: Tensor) -> Tensor:
        """The unchanged images' margins. Those that need or allow no search are closed."""
        self.best.copy_(images)
        if not self.left:
            return self.first_margin
        margin, won = self.offer(images[:, None])
        self.first_margin, self._watching = margin[:, 0].clone(), self.scores
        return self.close(won[:, 0] | margin[:, 0].isnan(), margin[:, 0])[0]

    def affords(self, queries: int = 1) -> bool:
        return self.left >= queries and len(self.rows) > 0

    def chunks(self, count: int) -> list[slice]:
        """Splits `count` queries for each open image into parts that fill about one pass."""
        size = max(1, pass_size(self.originals) // len(self.rows))
        return [slice(first, min(first + size, count)) for first in range(0, count, size)]

    def probe(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Margins and successes of images that cannot become results."""
        shape = images.shape[:2]
        assert shape[1] <= self.left
        self.left -= shape[1]
        self.spent.index_fill_(0, self.rows, self.allowed - self.left)
        margin, won = self._ask(images.flatten(0, 1), self.open, shape[1])
        margin, won = margin.view(shape).to(self.originals.dtype), won.view(shape)
        if self._watching:
            self._watch(images, margin, won)
        return margin, won

    def offer(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The same for images inside the budget, as they would be stored. The best are kept."""
        margin, won = self.probe(images)
        rank, which = self._rank(images, margin, won).min(1)
        better = (rank < self.best_rank.index_select(0, self.rows)).nonzero()[:, 0]
        if len(better):
            rows = self.rows[better]
            self.best[rows], self.best_rank[rows] = images[better, which[better]], rank[better]
        return margin, won

    def close(self, done: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Stop asking about these open images. Returns the other images' rows of `state`."""
        if not done.any():
            return state
        self.rows, self.open = self.rows[~done], self.open[~done]
        self.originals = self.originals[~done]
        return tuple(each[~done] for each in state)

    def result(self, norm: Norm) -> Result:
        """Success comes from a fresh query, since a random model says yes to some of many."""
        margin, success = self._ask(self.best, self.job.batch)
        distance = size_of(self.best - self.job.originals, norm)
        return self._checked(self.best, success, distance, self.spent + 1, margin.isnan())

    def _checked(
        self, images: Tensor, success: Tensor, distance: Tensor, queries: Tensor, unsure: Tensor
    ) -> Result:
        blind = (unsure | (self.ties >= _FAIR_TRIAL)) & ~success
        images = images.to(self.job.batch.images.dtype)
        return NoAnswerError.check(Result(images, success, distance, queries, blind))

    def _rank(self, images: Tensor, margin: Tensor, won: Tensor) -> Tensor:
        return margin.nan_to_num(torch.inf).masked_fill_(won, -torch.inf)

    def _ask(self, images: Tensor, batch: Batch, each: int = 1) -> tuple[Tensor, Tensor]:
        if each > 1:
            targets = None if batch.targets is None else batch.targets.repeat_interleave(each)
            batch = Batch(batch.images, batch.labels.repeat_interleave(each), targets)
        if self.scores:
            return self.oracle.judge(images, batch, self.soft)
        won, answered = self.oracle.fooled(images, batch)
        return torch.where(answered, 0.0, torch.nan), won

    def _watch(self, images: Tensor, margin: Tensor, won: Tensor) -> None:
        """A score that moves only when the class does is no more than a label."""
        first, ties = self.first_margin[self.rows, None], self.ties[self.rows]
        same = _SAME_ON_CPU if margin.is_cpu else _SAME_ON_GPU
        moved = ((margin - first).abs() > same * first.abs()) & ~won
        changed = (images != self.originals[:, None]).flatten(2).any(2)
        ties = (ties + changed.sum(1)).masked_fill_(moved.any(1) | (ties < 0), -1)
        self.ties[self.rows], self._watching = ties, bool((ties >= 0).any())


class NearestInquiry(Inquiry):
    """Keeps the successful candidate that is nearest in L2."""

    FINAL_QUERIES = len(_STRETCHES)

    def __init__(self, job: Job, oracle: Oracle, queries: int, scores: bool = True) -> None:
        super().__init__(job, oracle, queries, scores)
        self.soft = False  # so that a margin of zero is the boundary

    def result(self, norm: Norm = "l2") -> Result:
        """Where nothing was found: the original, at an infinite distance."""
        originals, batch, rows = self.job.originals, self.job.batch, self.job.batch.rows()
        images, found = originals.clone(), self.best_rank.isfinite()
        success, unsure = torch.zeros_like(found), found.clone()
        for stretch in _STRETCHES:
            tried = self.stored(originals[rows].lerp(self.best[rows], stretch).clamp_(0, 1))
            margin, won = self._ask(tried, batch[rows])
            self.spent[rows] += 1
            unsure[rows] |= margin.isnan()
            success[rows], images[rows[won]] = won, tried[won]
            rows = rows[found[rows] & ~won]
            if not len(rows):
                break
        distance = size_of(images - originals, norm).masked_fill_(~success, torch.inf)
        return self._checked(images, success, distance, self.spent, unsure)

    def _rank(self, images: Tensor, margin: Tensor, won: Tensor) -> Tensor:
        distance = size_of((images - self.originals[:, None]).flatten(0, 1), "l2")
        return distance.view_as(won).masked_fill_(~won, torch.inf)
