"""Su, Vargas and Sakurai, "One Pixel Attack for Fooling Deep Neural Networks" (2019)."""

from typing import Unpack

import torch
from torch import Tensor

from patchwash.attacks.batch import Classes
from patchwash.attacks.inquiry import Inquiry, asking
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox
from patchwash.attacks.result import Result
from patchwash.errors import check_at_least

_GENERATIONS = 25  # the queries are spread over this many, within the limits below
_LEAST_POPULATION, _MOST_POPULATION = 10, 400
_MUTATION, _CROSSOVER = 0.5, 0.1
# Without these two, a small population soon agrees on one place and asks about it forever.
_JITTER = 0.03  # of the image's side
_FRESH = 0.5  # the share of the children whose moved pixels are drawn anew


def one_pixel(
    model: BlackBox,
    images: Tensor,
    labels: Classes,
    *,
    pixels: int = 1,
    queries: int = 2000,
    target: Classes | None = None,
    **options: Unpack[Options],
) -> Result:
    """Differential evolution, from scores, of the places and colours of a few `pixels`."""
    check_at_least(0, pixels=pixels)
    with asking(model, images, labels, target, **options) as (job, oracle):
        inquiry = Inquiry(job, oracle, queries)
        inquiry.begin(job.originals)
        if pixels and inquiry.affords():
            _evolve(inquiry, min(int(pixels), images.shape[2:].numel()))
        return inquiry.result("l0")


def _evolve(inquiry: Inquiry, pixels: int) -> None:
    """Genes are images x members x pixels x (row, column, colour), all in [0, 1]."""
    generator, originals = inquiry.job.generator, inquiry.originals
    size = min(max(inquiry.left // _GENERATIONS, _LEAST_POPULATION), _MOST_POPULATION)
    genes = _random_genes((size, pixels, 2 + originals.shape[1]), generator)
    genes = children = genes.to(originals).repeat(len(originals), 1, 1, 1)
    margins = torch.full_like(genes[:, :, 0, 0], torch.inf)
    while inquiry.affords():
        solved = torch.zeros_like(inquiry.rows, dtype=torch.bool)
        for part in inquiry.chunks(min(size, inquiry.left)):
            tried, won = inquiry.offer(_paint(inquiry, children[:, part]))
            better = tried <= margins[:, part]
            genes[:, part] = children[:, part].where(better[..., None, None], genes[:, part])
            margins[:, part] = margins[:, part].fmin(tried)
            solved |= won.any(1)
        genes, margins = inquiry.close(solved, genes, margins)
        children = _breed(genes, margins, generator)


def _random_genes(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    genes = torch.rand(shape, generator=generator)
    genes[..., 2:].round_()  # the corners of the colour cube do the most
    return genes


def _breed(genes: Tensor, margins: Tensor, generator: torch.Generator) -> Tensor:
    """Each child is the best member, with some pixels moved by the difference of two others."""
    _, size, pixels, _ = genes.shape
    best = genes.take_along_dim(margins.argmin(1)[:, None, None, None], 1)
    first, second = (genes[:, torch.randperm(size, generator=generator)] for _ in range(2))
    mutants = best + _MUTATION * (first - second)
    mutants[..., :2].add_(
        torch.randn(size, pixels, 2, generator=generator).to(genes), alpha=_JITTER
    )
    mutants[..., :2].remainder_(1)
    fresh = (torch.rand(size, generator=generator) < _FRESH).nonzero()[:, 0]
    mutants[:, fresh] = _random_genes((len(fresh), *genes.shape[2:]), generator).to(genes)
    draws = torch.rand(size, pixels, 1, generator=generator).to(genes.device)
    return mutants.clamp_(0, 1).where((draws < _CROSSOVER) | (draws == draws.amin(1, True)), best)


def _paint(inquiry: Inquiry, genes: Tensor) -> Tensor:
    _, channels, height, width = inquiry.originals.shape
    rows, columns = (
        (genes[..., axis] * size).long().clamp_(max=size - 1)
        for axis, size in enumerate((height, width))
    )
    places, colours = (rows * width + columns)[:, :, None], inquiry.stored(genes[..., 2:]).mT
    painted = inquiry.originals.flatten(2)[:, None].repeat(1, genes.shape[1], 1, 1)
    painted.scatter_(3, places.expand(-1, -1, channels, -1), colours)
    return painted.unflatten(3, (height, width))
