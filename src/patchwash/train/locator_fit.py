"""The optimisation loop of the learned locator."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from patchwash.clean.locator_net import CELL, LocatorNet
from patchwash.models.hardware import device_of, has_fast_bfloat16
from patchwash.train import team
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.mining import mine_hard_negatives
from patchwash.train.muon import optimizers_for
from patchwash.train.rounds import Rounds
from patchwash.train.scene_feed import scene_batches
from patchwash.train.scenes import Scenes
from patchwash.train.spreaders import Spreaders
from patchwash.train.step import descend, schedule

_FROZEN_FROM = 0.6
_MINE_EVERY, _MINED_PHOTOS = 50, 30
_SPREAD_EVERY = 6
_WINNERS_WEIGHT = 0.5


def fit(
    net: LocatorNet,
    scenes: Scenes,
    output: Path,
    recipe: dict[str, Any],
    learning_rate: float,
    on_step: Callable[[int, float], None],
    rounds: Rounds | None = None,
) -> Checkpoint:
    steps, device, stem = recipe["steps"], device_of(net), net.stem[0]
    count = len(range(recipe["batch_size"])[team.share(recipe["batch_size"])])
    parametrize.register_parametrization(stem, "weight", _FavourDetail())
    net.train().to(memory_format=torch.channels_last)
    optimizers = optimizers_for(list(net.parameters()))
    checkpoint = Checkpoint(output, recipe, net, optimizers)
    fast = torch.autocast(device.type, torch.bfloat16, has_fast_bfloat16(device))
    spreaders, batches = Spreaders(scenes), None
    # Batch statistics swing with the scenes' size, so the last steps learn on fixed ones.
    frozen_from = 0 if recipe["start"] else _FROZEN_FROM * steps

    def logits_of(images: Tensor) -> Tensor:
        with fast:
            return net(images.contiguous(memory_format=torch.channels_last)).float()

    for step in checkpoint.remaining(steps):
        seed = f"locator {recipe['seed']} {team.rank()} {step}"
        rng = random.Random(seed)
        if step > steps / 20 and step % _MINE_EVERY == 0:
            with fast:
                mine_hard_negatives(net.eval(), scenes, _MINED_PHOTOS, rng)
        net.train(step < frozen_from)
        # The attack comes first, so that a GPU is busy with it while the rest is queued.
        won = rounds.play(net, step, 2 * count, rng) if rounds else None
        batches = batches or scene_batches(scenes, count, seed, device)
        images, masks = next(batches)
        if step % _SPREAD_EVERY == 1 and images.shape[2] >= 128:
            images, inside = spreaders.paste(images, rng)
            logits, around = logits_of(images), functional.max_pool2d(inside, CELL, ceil_mode=True)
            # They are to spread, not to hide.
            loss = _loss(logits.where(around == 0, logits.detach()), masks.maximum(inside))
            spreaders.climb(loss)
        else:
            loss = _loss(logits_of(images), masks)
        if won:
            loss = loss + _WINNERS_WEIGHT * _loss(logits_of(won[0]), won[1])
        rate = learning_rate * schedule(step, steps, 100, 0.8)
        on_step(step + 1, descend(loss, optimizers, rate, count=count, clip=1))
    parametrize.remove_parametrizations(stem, "weight")
    return checkpoint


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
