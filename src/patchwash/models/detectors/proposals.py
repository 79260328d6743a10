"""Faster R-CNN's two stages with the gradient that torchvision cuts between them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers


def propose(rpn: Any, images: ImageList, maps: list[Tensor]) -> list[Tensor]:
    """The boxes that `rpn` itself proposes, but with their deltas not detached."""
    objects, deltas = rpn.head(maps)
    counts = [each[0].numel() for each in objects]
    objects, deltas = concat_box_prediction_layers(objects, deltas)
    anchors = rpn.anchor_generator(images, maps)
    boxes = rpn.box_coder.decode(deltas, anchors).view(len(anchors), -1, 4)
    return rpn.filter_proposals(boxes, objects, images.image_sizes, counts)[0]


def pool(pooler: Any, features: dict[str, Tensor], boxes: Tensor, images: ImageList) -> Tensor:
    """What `pooler` gives for N x K boxes. `roi_align` has no gradient for the boxes; this has."""
    if pooler.sampling_ratio <= 0:  # a grid that depends on the box; no stock model has one
        return pooler(features, list(boxes), images.image_sizes)
    if pooler.scales is None:  # it works them out on its first call
        pooler(features, list(boxes[:, :1]), images.image_sizes)
    maps = [each for name, each in features.items() if name in pooler.featmap_names]
    parts, places = [], []
    for image, own in enumerate(boxes):
        levels = pooler.map_levels([own.detach()])
        for level in levels.unique().tolist():
            (index,) = torch.where(levels == level)
            scaled = own[index] * pooler.scales[level]
            parts.append(_align(maps[level][image], scaled, pooler))
            places.append(index + image * len(own))
    return torch.cat(parts)[torch.cat(places).argsort()]


def _align(feature: Tensor, boxes: Tensor, pooler: Any) -> Tensor:
    """Each bin is the mean of a few bilinear samples, taken in turn to save memory."""
    (rows, columns), ratio = pooler.output_size, pooler.sampling_ratio
    steps = (torch.arange(count, device=boxes.device) for count in (columns, rows))
    bins = torch.stack(torch.meshgrid(*steps, indexing="xy"), 2).flatten(0, 1)
    start = boxes[:, None, :2]
    step = (boxes[:, None, 2:] - start).clamp_min(1) / boxes.new_tensor([columns, rows])
    limits = boxes.new_tensor([feature.shape[2], feature.shape[1]])
    offsets = (torch.arange(ratio, device=boxes.device) + 0.5) / ratio
    total = feature.new_zeros(())
    for offset in torch.cartesian_prod(offsets, offsets):
        points = start + (bins + offset) * step
        grid = (2 * points + 1) / limits - 1
        samples = functional.grid_sample(feature[None], grid[None], "bilinear", "border", False)[0]
        total = torch.addcmul(total, samples, (points <= limits).all(2).to(samples) / ratio**2)
    return total.transpose(0, 1).unflatten(2, (rows, columns))
