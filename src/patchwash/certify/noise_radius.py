"""The radius that a PixelDP model's noise certifies (Lecuyer et al., 2019)."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from patchwash.attacks.victim import Victim
from patchwash.certify.certificate import NO_CLASS, Certificate, as_labels, check_classes, votes
from patchwash.certify.graph import Graph, Step, walk
from patchwash.certify.lipschitz_bounds import operator_norm
from patchwash.certify.operations import Activation, Affine, MaxPool
from patchwash.certify.running import direct_convolutions
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import check_images, pass_size
from patchwash.models.hardware import weight_of
from patchwash.models.isolation import isolated
from patchwash.models.nets.pixel_dp import NOISES, PixelDP, find_pixel_dp
from patchwash.threats.ball import parse_norm

_ROUND_UP = 1 + 1e-7


@dataclass(frozen=True)
class NoiseCertificate(Certificate):
    """`prediction` is -1 where the votes are too close to name a class."""

    radius: Tensor
    """No shorter change alters the prediction. 0 without one, or where it is not the label."""


def pixel_dp(
    model: nn.Module,
    images: Tensor,
    labels: Tensor | Sequence[int] | None = None,
    eps: float = 0.0,
    *,
    norm: str | float = "l2",
    draws: int = 1000,
    confidence: float = 0.999,
    seed: int = 0,
) -> NoiseCertificate:
    """Certify the class that most draws of the noise vote for, in the L2 or the L1 norm.

    An image is `certified` if its radius exceeds `eps`. Its prediction and radius are both
    right with a probability of at least `confidence`.
    """
    noisy = as_pixel_dp(model)
    check_images(images)
    check_at_least(0, eps=eps)
    check_at_least(1, draws=draws)
    if not 0 < confidence < 1:
        raise PatchwashError(f"confidence must lie between 0 and 1, such as 0.999: {confidence}")
    order = parse_order(norm)
    labels = None if labels is None else as_labels(labels, len(images)).to(images.device)
    like = weight_of(noisy, images)
    if torch.finfo(like.dtype).bits < 32:
        raise PatchwashError(f"{like.dtype} is too coarse for the noise: use float32")
    if any(isinstance(each, _BatchNorm) and each.running_mean is None for each in noisy.modules()):
        raise PatchwashError(
            "BatchNorm without running statistics mixes the draws, so no certificate holds"
        )
    inputs = images.detach().to(like.device, like.dtype)
    stretch = sensitivity(noisy, inputs.shape[1:])
    if order > NOISES[noisy.noise]:
        stretch *= math.sqrt(inputs.shape[1:].numel())  # the most that L1 can exceed L2

    with isolated("the model fails"), Victim(model).session(seed, inputs.device):
        counts = tally(noisy, inputs, draws)[0].cpu()
    top, rival = vote_bounds(counts.numpy(), draws, confidence)
    prediction = counts.argmax(1).masked_fill(torch.tensor(top <= rival), NO_CLASS)
    radius = torch.tensor(_reach(noisy.noise, top, rival)) * noisy.deviation / stretch
    prediction, radius = (each.to(images.device) for each in (prediction, radius))
    radius = radius.nan_to_num(0).clamp_min(0)
    if labels is not None:
        check_classes(labels, counts.shape[1])
        radius[prediction != labels] = 0
    return NoiseCertificate(prediction, radius > eps, radius)


def parse_order(norm: str | float) -> int:
    return int(parse_norm(norm, ("l2", "l1"))[1])  # type: ignore[arg-type]


def as_pixel_dp(model: nn.Module) -> PixelDP:
    if noisy := find_pixel_dp(model):
        return noisy
    raise PatchwashError(
        "the model is not a PixelDP model with nothing in front of it: "
        "make one with `patchwash train pixel-dp` or pw.train.PixelDP"
    )


def tally(noisy: PixelDP, images: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Each class's votes and its summed probabilities, both N x classes."""
    counts, sums = [], []
    for part in images.split(max(1, pass_size(images) // draws)):
        step = max(1, pass_size(images) // max(1, len(part)))
        count = total = torch.zeros((), dtype=torch.long, device=images.device)
        for done in range(0, draws, step):
            # After the noise, any arithmetic will do. Before it, TF32 could stretch a change.
            with direct_convolutions() if noisy.first_layer else nullcontext():
                logits = noisy.sample(part, min(step, draws - done))
            chosen = votes(logits.flatten(0, 1)).view(logits.shape[:2]) - NO_CLASS
            count = count + functional.one_hot(chosen, logits.shape[2] + 1)[..., 1:].sum(0)
            total = total + logits.softmax(2).nan_to_num(0).sum(0)
        counts.append(count)
        sums.append(total)
    return torch.cat(counts), torch.cat(sums)


def vote_bounds(counts: np.ndarray, draws: int, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """Clopper-Pearson limits: below the leading class's share, and above every other one's.

    The votes also pick the leader, so both limits of every class must hold at once.
    """
    doubt = (1 - confidence) / (2 * counts.shape[1])
    second, first = np.sort(counts)[:, -2:].T

    def lower(hits: np.ndarray) -> np.ndarray:
        return np.where(hits > 0, betaincinv(hits.clip(1), draws - hits + 1, doubt), 0)

    top = lower(first)
    return top, np.minimum(1 - lower(draws - second), 1 - top)


def _reach(noise: str, top: np.ndarray, rival: np.ndarray) -> np.ndarray:
    """How far the noise's centre may move, in standard deviations, while `top` stays ahead."""
    if noise == "laplace":  # the paper's top > exp(2 epsilon) rival
        with np.errstate(divide="ignore"):
            return np.log(top / rival) / (2 * math.sqrt(2))
    # The mechanism's exact privacy curve (Cohen, Rosenfeld and Kolter, 2019). The classical bound
    # that the paper uses holds only up to an epsilon of 1, and is smaller everywhere.
    return (ndtri(top) - ndtri(rival)) / 2


def sensitivity(noisy: PixelDP, shape: Sequence[int]) -> float:
    """An upper bound on how far the part before the noise stretches a change, in its norm."""
    if not noisy.first_layer:
        return 1.0
    before = noisy.halves()[0]
    if NOISES[noisy.noise] == 2:
        return operator_norm(before, shape)

    def spread(step: Step, *changes: Tensor) -> Tensor:
        if isinstance(step.op, Activation | MaxPool):
            raise PatchwashError(f"the first layer must be linear, but it runs {step.kind}")
        return step.op.spread(*changes) if isinstance(step.op, Affine) else step.op(*changes)

    steps = Graph(before, shape).precise_steps("cpu")
    with torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(1, *shape, dtype=torch.float64, requires_grad=True)
        (columns,) = torch.autograd.grad(walk(steps, ones, spread).sum(), ones)
    return float(columns.max()) * _ROUND_UP


class Majority(nn.Module):
    """The prediction that `pixel_dp` certifies. It draws until the leader is plain to see."""

    _FIRST_DRAWS, _MOST_DRAWS = 16, 1024
    _DEVIATIONS = 4  # of the gap between two classes that are really tied

    def __init__(self, noisy: PixelDP) -> None:
        super().__init__()
        self.noisy = noisy

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        draws = self._FIRST_DRAWS
        counts, sums = tally(self.noisy, images, draws)
        rows = torch.arange(len(images), device=images.device)
        while draws < self._MOST_DRAWS:
            first, second = counts[rows].topk(2).values.T
            rows = rows[first - second < self._DEVIATIONS * (first + second).sqrt()]
            if not len(rows):
                break
            more = tally(self.noisy, images[rows], draws)
            counts[rows] += more[0]
            sums[rows] += more[1]
            draws *= 2
        # Less than one vote, which breaks ties and gives a search something to follow.
        scores = counts + functional.normalize(sums, 1).clamp_min(1e-30) / 2
        return functional.normalize(scores, 1).log()
