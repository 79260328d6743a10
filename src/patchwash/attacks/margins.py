"""How far images are from fooling a pipeline, in logits. Below zero, they do."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.victim import Through, Victim
from patchwash.threats.ball import per_image

_DEVIATIONS = 2  # how far past the boundary a random pipeline's mean answer must lie
_LEAST_DRAWS = 8
_CPU_NOISE, _GPU_NOISE = 1e-4, 1e-3  # of a logit, between batch sizes; GPUs convolve in TF32


@dataclass(frozen=True)
class Margins:
    """Of one batch. `rows` says which of its images the given ones were made from."""

    victim: Victim
    batch: Batch
    through: Through
    required: Tensor  #: per image, the lead in logits that counts as fooling
    queries: Tensor

    def searched(self, images: Tensor, rows: Tensor) -> Tensor:
        """The quick pipeline's gap to each class, N x classes."""
        logits = self.victim.search_logits(images, self.through)
        return self.gaps(logits, rows, self.victim.samples)

    def real(self, images: Tensor, rows: Tensor, once: bool = False) -> Tensor:
        """The real pipeline's margins."""
        draws = max(self.victim.samples, _LEAST_DRAWS) if self.victim.is_random and not once else 1
        images = images.to(self.batch.images.dtype)
        logits = torch.cat([self.victim.logits(images) for _ in range(draws)])
        return self.deciding(self.gaps(logits, rows, draws))

    def gaps(self, logits: Tensor, rows: Tensor, draws: int) -> Tensor:
        """From (`draws` x models) x N x classes logits, those of the model that is least fooled."""
        self.queries[rows] += draws
        targets = self.batch.targets
        own = (self.batch.labels if targets is None else targets)[rows, None]
        each = logits.gather(2, own.expand(len(logits), -1, -1)) - logits
        each = (each if targets is None else -each).unflatten(0, (draws, -1))
        gaps = each.mean(0) + self.required[rows, None].to(each.dtype)
        if draws > 1:
            gaps = gaps + _DEVIATIONS * each.detach().std(0).nan_to_num(0)
        ignored = torch.inf if targets is None else -torch.inf
        gaps = gaps.scatter(2, own.expand(len(gaps), -1, -1), ignored)
        if len(gaps) == 1:
            return gaps[0]
        return gaps.take_along_dim(self.deciding(gaps).argmax(0)[None, :, None], 0)[0]

    def deciding(self, gaps: Tensor) -> Tensor:
        """Any class may overtake the true one, but a target must overtake them all."""
        return (gaps.min(-1) if self.batch.targets is None else gaps.max(-1)).values


def rounding_noise(victim: Victim, images: Tensor, logits: Tensor) -> Tensor:
    """Per image, more than another batch size or kernel would move its leading logits."""
    tensors = chain([images], *(model.parameters() for model in victim.models))
    coarsest = max(torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point())
    share = max(2 * coarsest, _CPU_NOISE if images.is_cpu else _GPU_NOISE)
    size = logits.topk(2).values.nan_to_num(0, 0, 0).abs().amax((0, 2))
    return share * size.where(size > 0, 1)


def gradient_of(gaps: Tensor, images: Tensor, again: bool = False) -> Tensor:
    """Each image's gradient, or zeros where it is missing or not finite."""
    if not gaps.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(
        gaps, images, torch.ones_like(gaps), retain_graph=again, materialize_grads=True
    )
    finite = (gradient.sum((1, 2, 3)) + gaps.detach()).isfinite()
    return gradient if finite.all() else gradient.where(per_image(finite), 0)
