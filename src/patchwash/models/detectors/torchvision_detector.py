"""Object detectors of torchvision: Faster R-CNN, RetinaNet, FCOS, SSD and SSDlite."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only
from torchvision.models import detection
from torchvision.ops import clip_boxes_to_image

from patchwash.images import as_float
from patchwash.models.detectors import log_odds
from patchwash.models.detectors.detector import Candidates, Detections
from patchwash.models.detectors.proposals import pool, propose
from patchwash.models.detectors.wrapped_detector import WrappedDetector, extent, with_short_side
from patchwash.models.hardware import weight_of
from patchwash.models.resizing import resized
from patchwash.models.user_code import class_names_of

_MOST_BOXES = 10_000  # RetinaNet has 200,000 anchors at its usual size, each with 91 scores
COCO = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]

Odds = tuple[Tensor, Tensor, Tensor]


class TorchvisionDetector(WrappedDetector):
    def __init__(self, net: Any, name: str, class_names: list[str] | None = None) -> None:
        count = _class_count(net)
        usual = COCO if count == len(COCO) else map(str, range(count))
        super().__init__(net, name, class_names or class_names_of(net) or list(usual))

    def _detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        net, seen = self._set_up(images)
        if threshold is not None:
            getattr(net, "roi_heads", net).score_thresh = threshold
        scale = extent(images) / extent(seen)
        return [
            {"boxes": each["boxes"] * scale, "scores": each["scores"], "labels": each["labels"]}
            for each in net(list(seen))
        ]

    def _candidates(self, images: Tensor) -> Candidates:
        net, seen = self._set_up(images)
        batch = net.transform(list(seen))[0]
        features = net.backbone(batch.tensors)
        features = {"0": features} if isinstance(features, Tensor) else features
        stages = _two_stages if hasattr(net, "roi_heads") else _one_stage
        boxes, odds = stages(net, batch, features)
        height, width = batch.image_sizes[0]
        scale = extent(images) / images.new_tensor([width, height] * 2)
        boxes = clip_boxes_to_image(boxes, (height, width)) * scale
        # Coarser maps are made from the one at stride 32, and shrink to a single cell.
        rows = batch.tensors.shape[2] / 32
        deepest = min(features.values(), key=lambda each: abs(each.shape[2] - rows))
        return Candidates(boxes, *odds, deepest)

    def _set_up(self, images: Tensor) -> tuple[Any, Tensor]:
        """A view of the network whose settings are ours to change, and its input."""
        net = _view(self.net, "head", "backbone")
        if hasattr(net, "roi_heads"):
            net.rpn = _view(net.rpn, "head")
            net.roi_heads = heads = _view(net.roi_heads, "box_head", "box_predictor")
            heads.mask_roi_pool = heads.keypoint_roi_pool = None
            heads.box_roi_pool = _view(heads.box_roi_pool)  # it keeps the first input's scales
        if self.size:
            square = net.transform.fixed_size
            size = self.size
            images = resized(images, [size, size]) if square else with_short_side(images, size)
            net.transform = _view(net.transform)
            net.transform.fixed_size = images.shape[3], images.shape[2]
        return net, images.to(torch.promote_types(torch.float32, weight_of(net, images).dtype))


class _InOwnType(nn.Module):
    """Layers may be in half precision, but anchors, boxes and NMS must not be."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs: Any) -> Any:
        cast = tree_map_only(Tensor, lambda x: x.to(weight_of(self.layers, x).dtype), inputs)
        return tree_map_only(Tensor, as_float, self.layers(cast))


def _view(module: nn.Module, *layers: str) -> Any:
    view: Any = copy.copy(module)
    view._modules = {k: _InOwnType(v) if k in layers else v for k, v in view._modules.items()}
    return view


def _two_stages(net: Any, batch: Any, features: dict[str, Tensor]) -> tuple[Tensor, Odds]:
    heads, proposals = net.roi_heads, propose(net.rpn, batch, list(features.values()))
    counts = torch.tensor([len(each) for each in proposals], device=batch.tensors.device)
    # Images have different numbers of proposals, and may have none.
    boxes = pad_sequence([*proposals, proposals[0].new_zeros(1, 4)], batch_first=True)[:-1]
    real = torch.arange(boxes.shape[1], device=boxes.device) < counts[:, None]
    logits, deltas = heads.box_predictor(
        heads.box_head(pool(heads.box_roi_pool, features, boxes, batch))
    )
    # Each class has its own box, and a candidate keeps that of its likeliest.
    rows = torch.arange(len(logits), device=boxes.device)
    deltas = deltas.unflatten(1, (-1, 4))[rows, logits[:, 1:].argmax(1) + 1]
    refined = heads.box_coder.decode_single(deltas, boxes.flatten(0, 1)).view_as(boxes)
    objects, classes, scores = log_odds.with_background(logits.unflatten(0, real.shape), 0)
    absent = -log_odds.SURE
    classes, scores = (each.where(real[..., None], absent) for each in (classes, scores))
    return refined, (objects.where(real, absent), classes, scores)


def _one_stage(net: Any, batch: Any, features: dict[str, Tensor]) -> tuple[Tensor, Odds]:
    maps = list(features.values())
    output, anchors = net.head(maps), torch.stack(net.anchor_generator(batch, maps))
    if anchors.shape[1] > _MOST_BOXES:
        with torch.no_grad():
            best = _odds(net, output, best_only=True)[2][..., 0].topk(_MOST_BOXES).indices
        rows = torch.arange(len(best), device=best.device)[:, None]
        output, anchors = {k: v[rows, best] for k, v in output.items()}, anchors[rows, best]
    decode = getattr(net.box_coder, "decode_single", net.box_coder.decode)
    boxes = decode(output["bbox_regression"].flatten(0, 1), anchors.flatten(0, 1))
    return boxes.view_as(anchors), _odds(net, output)


def _odds(net: Any, output: dict[str, Tensor], best_only: bool = False) -> Odds:
    logits = output["cls_logits"]
    if isinstance(net, detection.ssd.SSD):
        objects, classes, scores = log_odds.with_background(logits, 0)
        return objects, classes, scores.amax(2, keepdim=True) if best_only else scores
    logits = logits.amax(2, keepdim=True) if best_only else logits
    if (centred := output.get("bbox_ctrness")) is None:
        return logits.amax(2), logits, logits
    scores = log_odds.of_root(log_odds.of_product(centred, logits))
    return scores.amax(2), logits, scores


def _class_count(net: Any) -> int:
    if hasattr(net, "roi_heads"):
        return net.roi_heads.box_predictor.cls_score.out_features
    head = net.head.classification_head
    return head.num_columns if isinstance(net, detection.ssd.SSD) else head.num_classes
