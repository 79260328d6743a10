"""Train the small detector."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from patchwash.data.digest import seed_from
from patchwash.errors import PatchwashError, check_at_least
from patchwash.models.isolation import isolated
from patchwash.models.load import quiet
from patchwash.models.small_detector import SmallDetector
from patchwash.models.small_detector_net import GridNet
from patchwash.train.boxed_photos import BoxedPhotos
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.detector_loss import detector_loss
from patchwash.train.detector_scenes import Scenes
from patchwash.train.figure_cutouts import figure_cutouts
from patchwash.train.photos import to_tensor

_BATCH_SIZE = 8
_PHOTO_SIDE = 1.5  # of the network's size
_NEW_RATE, _PRETRAINED_RATE = 3e-3, 3e-4
_WARM_UP, _DECAY = 0.04, 0.7  # shares of the run
_FROM_SCRATCH = "test_resnet"  # timm's tiniest convolutional network


@torch.enable_grad()
def train_detector(
    data: Sequence[Path],
    output: Path,
    *,
    classes: Sequence[str],
    steps: int,
    backbone: str | None,
    size: int,
    seed: int,
    figure: bool = True,
    on_step: Callable[[int], None] | None = None,
) -> None:
    """Fine-tune a timm `backbone`, or with None train a tiny one. A repeated call resumes."""
    check_at_least(1, steps=steps)
    check_at_least(64, size=size)
    photos = BoxedPhotos(data, classes, round(_PHOTO_SIDE * size))
    class_names = photos.class_names
    recipe = {
        "data": photos.fingerprint,
        "classes": class_names,
        "steps": steps,
        "backbone": backbone,
        "size": size,
        "figure": figure,
        "seed": seed,
    }
    with isolated(f"cannot build a detector on the timm model {backbone!r}"), quiet():
        torch.default_generator.manual_seed(seed_from(seed))
        name = backbone.removeprefix("timm/") if backbone else _FROM_SCRATCH
        net = GridNet(name, len(class_names), pretrained=bool(backbone))
        pretrained = _prepare_to_tune(net, size) if backbone else set()
    net.to(memory_format=torch.channels_last)
    detector = SmallDetector(str(output), class_names, net, size)
    weights = [each for each in net.parameters() if each.requires_grad]
    groups = [{"params": [w for w in weights if (w in pretrained) == old]} for old in (False, True)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.02, foreach=True)
    checkpoint, cutouts = Checkpoint(output, recipe, net, [optimizer]), []
    if figure and "person" in (names := [name.casefold() for name in class_names]):
        cutouts = [(c, names.index("person")) for c in figure_cutouts(size, random.Random(seed))]
    scenes = Scenes(photos, size, cutouts)

    for step in checkpoint.remaining(steps):
        rng = random.Random(f"detector {seed} {step}")
        batch = [scenes.draw(rng) for _ in range(_BATCH_SIZE)]
        found = detector.decode(to_tensor([scene.picture for scene in batch]))
        side = round(found.boxes.shape[1] ** 0.5)
        loss = detector_loss(found, detector.centres(side, side), net.stride, batch)
        optimizer.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(weights, 5).isfinite():
            raise PatchwashError(f"training diverged at step {step + 1}: try another backbone")
        share = min((step + 1) / steps / _WARM_UP, 1, (1 - step / steps) / _DECAY)
        for group, rate in zip(optimizer.param_groups, (_NEW_RATE, _PRETRAINED_RATE), strict=True):
            group["lr"] = rate * share
        optimizer.step()
        if on_step:
            on_step(step + 1)
    detector.save(output, recipe)
    checkpoint.path.unlink(missing_ok=True)


def _prepare_to_tune(net: GridNet, size: int) -> set[nn.Parameter]:
    """Fix the backbone's statistics and its early, costly layers. Returns all of its weights."""
    weights = list(net.backbone.eval().parameters())
    early = net.backbone(torch.zeros(1, 3, size, size))[-3]
    used = torch.autograd.grad(early.sum(), weights, allow_unused=True)
    for weight, gradient in zip(weights, used, strict=True):
        weight.requires_grad = gradient is None
    return set(weights)
