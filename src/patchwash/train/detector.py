"""Train the small detector."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.data.digest import seed_from
from patchwash.errors import check_at_least
from patchwash.models.detectors.small_detector import SmallDetector
from patchwash.models.detectors.small_detector_net import GridNet
from patchwash.models.isolation import isolated
from patchwash.models.load import quiet
from patchwash.train import team
from patchwash.train.ahead import ahead, workers_for
from patchwash.train.boxed_photos import BoxedPhotos, Scene
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.detector_loss import detector_loss
from patchwash.train.detector_scenes import Scenes
from patchwash.train.figure_cutouts import figure_cutouts
from patchwash.train.photos import to_tensor
from patchwash.train.step import descend, schedule

_PHOTO_SIDE = 1.5  # of the network's size
_RATE, _PRETRAINED_SHARE = 3e-3, 0.1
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
    batch_size: int = 8,
    figure: bool = True,
    device: torch.device | str = "cpu",
    on_step: Callable[[int], None] | None = None,
) -> None:
    """Fine-tune a timm `backbone`, or with None train a tiny one. A repeated call resumes."""
    check_at_least(1, steps=steps, batch_size=batch_size)
    check_at_least(64, size=size)
    mine = range(batch_size)[team.share(batch_size)]
    photos = BoxedPhotos(data, classes, round(_PHOTO_SIDE * size))
    class_names = photos.class_names
    recipe = {
        "data": photos.fingerprint,
        "classes": class_names,
        "steps": steps,
        "batch_size": batch_size,
        "backbone": backbone,
        "size": size,
        "figure": figure,
        "seed": seed,
    }
    with isolated(f"cannot build a detector on the timm model {backbone!r}"), quiet():
        torch.default_generator.manual_seed(seed_from(seed))
        name = backbone.removeprefix("timm/") if backbone else _FROM_SCRATCH
        net = GridNet(name, len(class_names), pretrained=bool(backbone))
        if backbone:
            _prepare_to_tune(net, size)
    net.to(device).to(memory_format=torch.channels_last)
    detector = SmallDetector(str(output), class_names, net, size)
    weights = [each for each in net.parameters() if each.requires_grad]
    pretrained = set(net.backbone.parameters() if backbone else ())
    groups: list[dict[str, Any]] = [
        {"params": [each for each in weights if each not in pretrained]},
        {"params": [each for each in weights if each in pretrained], "share": _PRETRAINED_SHARE},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.02, foreach=True)
    checkpoint, cutouts = Checkpoint(output, recipe, net, [optimizer]), []
    if figure and "person" in (names := [name.casefold() for name in class_names]):
        cutouts = [(c, names.index("person")) for c in figure_cutouts(size, random.Random(seed))]
    scenes = Scenes(photos, size, cutouts)

    def draw(step: int) -> tuple[list[Scene], Tensor]:
        batch = [scenes.draw(random.Random(f"detector {seed} {step} {row}")) for row in mine]
        return batch, to_tensor([scene.picture for scene in batch])

    with ahead(draw, steps, workers_for(torch.device(device))) as batch_of:
        for step in checkpoint.remaining(steps):
            batch, images = batch_of(step)
            found = detector.decode(images.to(device))
            side = round(found.boxes.shape[1] ** 0.5)
            loss = detector_loss(found, detector.centres(side, side), net.stride, batch)
            rate = _RATE * schedule(step, steps, _WARM_UP * steps, _DECAY)
            advice = f"at step {step + 1}: try another backbone"
            descend(loss, [optimizer], rate, count=len(batch), clip=5, advice=advice)
            if on_step:
                on_step(step + 1)
    checkpoint.finish(lambda: detector.save(output, recipe))


def _prepare_to_tune(net: GridNet, size: int) -> None:
    """Fix the backbone's statistics and its early, costly layers."""
    weights = list(net.backbone.eval().parameters())
    early = net.backbone(torch.zeros(1, 3, size, size))[-3]
    used = torch.autograd.grad(early.sum(), weights, allow_unused=True)
    for weight, gradient in zip(weights, used, strict=True):
        weight.requires_grad = gradient is None
