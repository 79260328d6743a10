"""Papernot et al., "Practical Black-Box Attacks against Machine Learning" (2017)."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.attacks.batch import Batch
from patchwash.attacks.cells import grid_for
from patchwash.attacks.goals import lead_of
from patchwash.attacks.oracle import BlackBox, Oracle
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, pass_size
from patchwash.models.nets.small_nets import small_cnn
from patchwash.models.quick.search import in_own_precision
from patchwash.threats.ball import per_image

VARY_THE_SEEDS = "a substitute needs seed_images of several classes"

_STEP = 0.2  # the paper's lambda
_LEAST_SIDE, _MOST_SIDE = 14, 32  # the default net halves images: smooth changes transfer better
_EPOCHS = 3
_BATCH, _LEAST_UPDATES, _LEARNING_RATE = 32, 30, 3e-3


def train_substitute(
    oracle: BlackBox,
    seed_images: Tensor,
    *,
    queries: int,
    rounds: int | None = None,
    epochs: int = _EPOCHS,
    architecture: nn.Module | None = None,
    classes: int = 2,
    seed: int = 0,
) -> nn.Module:
    """A model that imitates `oracle`, from its labels for exactly `queries` images in all.

    Each of the `rounds` adds steps along the substitute's Jacobian; by default each doubles the
    data. `architecture` is copied. The default is a small CNN, with at least `classes` outputs.
    """
    check_at_least(1, queries=queries, rounds=rounds, epochs=epochs)
    seeds, asked = Batch.checked(seed_images, 0, None).images, Oracle(oracle)
    with asked.session(seed, seeds.device):
        net, varied = imitate(asked, seeds, int(queries), architecture, classes, rounds, epochs)
    if not varied:
        raise PatchwashError(f"the oracle gave every image the same answer: {VARY_THE_SEEDS}")
    return net


def imitate(
    oracle: Oracle,
    seeds: Tensor,
    queries: int,
    architecture: nn.Module | None,
    classes: int,
    rounds: int | None = None,
    epochs: int = _EPOCHS,
) -> tuple[nn.Module, bool]:
    """Inside the oracle's session. Also tells whether its answers varied."""
    if not isinstance(architecture, nn.Module | None):
        raise PatchwashError(f"architecture must be an nn.Module, not {architecture!r:.60}")
    net = None if architecture is None else copy.deepcopy(architecture).to(seeds.device)
    if net is not None and not any(each.requires_grad for each in net.parameters()):
        raise PatchwashError("architecture has no weights to train")
    width = 0 if net is None else in_own_precision(net.eval())(seeds[:1]).shape[-1]
    count = min(len(seeds), queries)
    rounds = rounds or max(1, math.ceil(math.log2(queries / count)))
    sizes = {round(count * (queries / count) ** (n / rounds)) for n in range(rounds + 1)}
    pixels = seeds.new_empty(queries, *seeds.shape[1:], dtype=torch.uint8)
    answers, known = seeds.new_empty(queries, dtype=torch.long), 0
    for number, size in enumerate(sorted(sizes)):
        parents = torch.randperm(known or len(seeds)).repeat(math.ceil(size / count))
        for part in parents[: size - known].split(pass_size(seeds)):
            if number and net is not None:
                new = _augment(net, as_float(pixels[part]), answers[part])
            else:
                new = as_float(seeds[part])
            rows, known = slice(known, known + len(part)), known + len(part)
            pixels[rows] = new.clamp(0, 1).mul_(255).round_()
            said = oracle.classes(as_float(pixels[rows]).to(seeds.dtype))
            answers[rows] = said.mode(0).values  # an ensemble votes
        needed = oracle.class_count or max(2, classes, int(answers[:known].max()) + 1)
        if classes > needed:
            raise PatchwashError(f"the model has classes 0..{needed - 1}, not {classes - 1}")
        if net is None or needed > width:
            if architecture is not None:
                raise PatchwashError(f"architecture has {width} outputs, for {needed} classes")
            net, width = _small_net(seeds, needed), needed
        _fit(net, pixels, answers[:known], epochs)
    assert net is not None
    return net, len(answers[answers >= 0].unique()) > 1


def _augment(net: nn.Module, images: Tensor, answers: Tensor) -> Tensor:
    """Steps towards the substitute's boundary, where a label tells most. The paper steps away."""
    with torch.enable_grad():
        lead = lead_of(answers.clamp_min(0), in_own_precision(net)(images.requires_grad_()))
        (slope,) = torch.autograd.grad(lead.sum(), images)
    # Lengths vary, or an image that is drawn twice would be asked about twice.
    lengths = -_STEP * (0.5 + torch.rand(len(images)).to(images.device))
    return images.detach().addcmul(slope.nan_to_num(0).sign(), per_image(lengths))


def _fit(net: nn.Module, pixels: Tensor, answers: Tensor, epochs: int) -> None:
    rows = (answers >= 0).nonzero()[:, 0]
    if not len(rows):
        return
    updates = max(_LEAST_UPDATES, epochs * len(rows) // _BATCH)
    optimiser = torch.optim.Adam([p for p in net.parameters() if p.requires_grad], fused=True)
    forward = in_own_precision(net.train())
    with torch.enable_grad():
        for update, draws in enumerate(torch.randint(len(rows), (updates, _BATCH))):
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - update / updates)
            some = rows[draws]
            functional.cross_entropy(forward(as_float(pixels[some])), answers[some]).backward()
            optimiser.step()
            optimiser.zero_grad()
    net.eval()


def _small_net(images: Tensor, classes: int) -> nn.Module:
    shape = grid_for(images, min(max(min(images.shape[2:]) / 2, _LEAST_SIDE), _MOST_SIDE))
    net = nn.Sequential(nn.AdaptiveAvgPool2d(shape[1:]), *small_cnn(shape, classes))
    return net.to(images.device).eval()
