"""Brendel, Rauber and Bethge, "Decision-Based Adversarial Attacks" (2018)."""

import math
from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.cells import enlarge, grid_for
from patchwash.attacks.inquiry import NearestInquiry, asking
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox
from patchwash.attacks.result import Result
from patchwash.errors import PatchwashError
from patchwash.images import as_float, check_images
from patchwash.threats.ball import per_image, size_of

_START_SHARE, _MOST_START_QUERIES = 0.05, 100
_START_SHRINK = 0.8  # another start must be this much nearer
_BISECTIONS = 6
_LEAST_CELLS, _SCALES = 32, 3  # a side of the finest noise; each further scale has half
_FIRST_STEP, _LEAST_STEP = 0.2, 1e-3  # along the sphere, as shares of the distance
_INWARDS = 0.5  # times the square of that step
_SUCCESS_RATE, _ADAPTATION = 0.25, 0.1  # the step grows or shrinks to keep that rate


def boundary(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    queries: int = 5000,
    starts: Tensor | None = None,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """The least L2 change from labels alone, by a random walk along the decision boundary.

    `starts` are images that already get the wanted answer, one for all or one for each. Noise
    seldom does for a `target`. As in Brunner et al., "Guessing Smart" (2019), the steps are smooth
    and favour the pixels that differ most.
    """
    with asking(model, images, labels, target, **options) as (job, oracle):
        starts = None if starts is None else _checked_starts(starts, job.originals)
        inquiry = NearestInquiry(job, oracle, queries, scores=False)
        inquiry.begin(inquiry.stored(job.originals))
        if inquiry.affords():
            _walk(inquiry, *_start(inquiry, None if starts is None else starts[inquiry.rows]))
        return inquiry.result()


def _start(inquiry: NearestInquiry, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """A change that ends near the boundary, and whether one was found."""
    change, found = torch.zeros_like(inquiry.originals), torch.zeros_like(inquiry.rows).bool()
    if starts is not None:
        change = starts - inquiry.originals
        found = _works(inquiry, change)
    for _ in range(min(int(_START_SHARE * inquiry.left), _MOST_START_QUERIES)):
        tried = _towards_noise(inquiry)
        shrink = _START_SHRINK * size_of(change, "l2") / size_of(tried, "l2").clamp_min(1e-30)
        tried *= per_image(shrink.clamp_max(1).where(found, 1))
        won = _works(inquiry, tried)
        change, found = tried.where(per_image(won), change), found | won
    high = torch.ones_like(change[:, 0, 0, 0])
    for halving in range(1, 1 + min(_BISECTIONS, inquiry.left)):
        middle = high - 0.5**halving
        high = middle.where(_works(inquiry, change * per_image(middle)) & found, high)
    return change * per_image(high), found


def _walk(inquiry: NearestInquiry, change: Tensor, found: Tensor) -> None:
    originals, generator = inquiry.originals, inquiry.job.generator
    step = torch.full_like(change[:, :1, :1, :1], _FIRST_STEP)
    finest = max(_LEAST_CELLS, math.sqrt(2 * inquiry.left / originals.shape[1]))
    for number in range(inquiry.left):
        if number % 2 == 0:
            grid = grid_for(originals, finest / 2 ** (number // 2 % _SCALES))
            noise = enlarge(torch.randn(1, *grid, generator=generator), originals, "bilinear")
            spread = change.abs()
            noise = noise * spread.add_(spread.mean((1, 2, 3), True))
        distance = _length(change)
        outwards = change / distance
        sideways = noise - outwards * (noise * outwards).sum((1, 2, 3), True)
        tried = outwards.addcmul_(sideways, step / _length(sideways))
        tried *= distance / (1 + step**2).sqrt() / (1 + _INWARDS * step**2)
        if not found.all():  # those still look for a start
            tried = tried.where(per_image(found), _towards_noise(inquiry))
        tried = tried.add_(originals).clamp_(0, 1).sub_(originals)
        won = _works(inquiry, tried)
        step *= per_image((_ADAPTATION * (won.float() - _SUCCESS_RATE) * found).exp())
        step.clamp_(_LEAST_STEP, 1)
        change, found = tried.where(per_image(won), change), found | won
        # A step that worked is taken again, and one that failed is tried the other way.
        noise = noise * per_image(2 * won - 1)


def _length(change: Tensor) -> Tensor:
    return per_image(size_of(change, "l2").clamp_min(1e-30))


def _works(inquiry: NearestInquiry, change: Tensor) -> Tensor:
    images = inquiry.stored((inquiry.originals + change).clamp_(0, 1))
    return inquiry.offer(images[:, None])[1][:, 0]


def _towards_noise(inquiry: NearestInquiry) -> Tensor:
    """The way to a picture of random blocks, whose size is random too."""
    originals, generator = inquiry.originals, inquiry.job.generator
    cells = max(originals.shape[2:]) ** torch.rand((), generator=generator).item()
    blocks = torch.rand(1, *grid_for(originals, cells), generator=generator)
    return enlarge(blocks.mul_(2).sub_(0.5).clamp_(0, 1), originals) - originals


def _checked_starts(starts: Tensor, images: Tensor) -> Tensor:
    check_images(starts)
    if starts.shape[1:] != images.shape[1:] or len(starts) not in (1, len(images)):
        raise PatchwashError(
            f"starts must be one image for all or one for each, like the {tuple(images.shape)} "
            f"under attack, not {tuple(starts.shape)}"
        )
    return as_float(starts.detach()).to(images).expand_as(images)
