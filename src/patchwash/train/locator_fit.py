"""The optimisation loop of the learned locator."""

import random
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.nn.utils import parametrize

from patchwash.clean.locator_net import CELL, LocatorNet
from patchwash.models.hardware import has_fast_bfloat16
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.evaders import Evaders
from patchwash.train.mining import mine_hard_negatives
from patchwash.train.muon import optimizers_for
from patchwash.train.photos import to_tensor
from patchwash.train.scenes import Scenes
from patchwash.train.spreaders import Spreaders

#: Side and scenes. The network's padding falls differently on sides that 32 does not divide.
_BATCHES = ((64, 48), (91, 36), (115, 24), (128, 20), (139, 17), (150, 15), (171, 12), (224, 7))
_ECHO_DELAY = 24
_FROZEN_FROM = 0.6
_MINE_EVERY, _MINED_PHOTOS = 50, 30
_SPREAD_EVERY = 6


def fit(
    net: LocatorNet,
    scenes: Scenes,
    output: Path,
    recipe: dict[str, Any],
    learning_rate: float,
    on_step: Callable[[int, float], None],
    evaders: Evaders | None = None,
) -> Checkpoint:
    steps = recipe["steps"]
    stem = net.stem[0]
    parametrize.register_parametrization(stem, "weight", _FavourDetail())
    net.train().to(memory_format=torch.channels_last)
    optimizers = optimizers_for(list(net.parameters()))
    checkpoint = Checkpoint(output, recipe, net, optimizers)
    fast = torch.autocast("cpu", torch.bfloat16, has_fast_bfloat16(torch.device("cpu")))
    spreaders = Spreaders(scenes)
    recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=_ECHO_DELAY)
    # Batch statistics swing with the scenes' size, so the last steps learn on fixed ones.
    frozen_from = 0 if recipe["start"] else _FROZEN_FROM * steps
    for step in checkpoint.remaining(steps):
        rng = random.Random(f"locator {recipe['seed']} {step}")
        if step > steps / 20 and step % _MINE_EVERY == 0:
            with fast:
                mine_hard_negatives(net.eval(), scenes, _MINED_PHOTOS, rng)
        if evaders and step * recipe["rounds"] % steps < recipe["rounds"]:
            evaders.attack(net, rng)
        if step % 2 and recent:  # making scenes costs as much as learning from them
            images, masks = (each.flip(3) for each in recent[0])
        else:
            side, count = rng.choice(_BATCHES)
            made = zip(*(scenes.make(side, rng) for _ in range(count)), strict=True)
            images, masks = map(to_tensor, made)
            recent.append((images, masks))
        spreading = step % _SPREAD_EVERY == 1 and images.shape[2] >= 128
        if spreading:
            images, inside = spreaders.paste(images, rng)
            masks = masks.maximum(inside)
        with fast:
            logits = net.train(step < frozen_from)(images).float()
        if spreading:  # they are to spread, not to hide
            logits = logits.where(
                functional.max_pool2d(inside, CELL, ceil_mode=True) == 0, logits.detach()
            )
        loss = _loss(logits, masks)
        schedule = min((step + 1) / 100, 1, (1 - step / steps) / 0.8)
        _step(net, optimizers, loss, learning_rate * schedule)
        spreaders.climb()
        on_step(step + 1, float(loss.detach()))
    parametrize.remove_parametrizations(stem, "weight")
    return checkpoint


def _step(net: nn.Module, optimizers: list[optim.Optimizer], loss: Tensor, rate: float) -> None:
    net.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1, foreach=True)
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()


class _FavourDetail(nn.Module):
    """Shrinks each filter's mean. Brightness dwarfs a faint patch's grain, and slows learning."""

    KEPT = 0.1

    def forward(self, weight: Tensor) -> Tensor:
        return weight - (1 - self.KEPT) * weight.mean((2, 3), True)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight + (1 / self.KEPT - 1) * weight.mean((2, 3), True)


def new_net() -> LocatorNet:
    net = LocatorNet()
    stem = net.stem.get_parameter("0.weight")
    with torch.no_grad():
        stem.copy_(_FavourDetail()(stem))
        net.head.get_parameter("bias").fill_(-2)
    return net


def _loss(logits: Tensor, masks: Tensor) -> Tensor:
    # Doubling the covered share moves the outline about a pixel outwards, as blur does.
    truth = (2 * functional.avg_pool2d(masks, CELL, ceil_mode=True)).clamp_max(1)
    wide, near = logits.split(1, 1)
    loss = functional.binary_cross_entropy_with_logits(wide, truth)
    # The near logit only vetoes, so a miss costs it far more than a false alarm.
    loss += 0.1 * functional.binary_cross_entropy_with_logits(
        near, truth, pos_weight=torch.tensor(15.0)
    )
    # One wrong cell spoils a clean photo, so each scene's worst honest cells count extra.
    honest = functional.avg_pool2d(truth, 5, 1, 2) == 0
    worst = wide.masked_fill(~honest, -30).flatten(1).topk(8).values
    loss += 0.03 * functional.softplus(worst).mean()
    # A small patch has few cells, yet needs a sure core as much as a large one.
    missed = (truth * functional.softplus(1 - wide)).sum((1, 2, 3))
    return loss + 0.015 * (missed / (truth.sum((1, 2, 3)) + 8)).mean()
