"""Object detectors of transformers: the DETR families and YOLOS."""

from contextlib import nullcontext
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from patchwash.errors import PatchwashError
from patchwash.images import as_float
from patchwash.models.detectors import log_odds
from patchwash.models.detectors.detector import Candidates, Detections
from patchwash.models.detectors.wrapped_detector import WrappedDetector, extent, with_short_side
from patchwash.models.hardware import weight_of
from patchwash.models.hugging_face import detects_objects, load_pretrained, read_config
from patchwash.models.quick.true_gradient import NothingDetached

_PLAIN = ("detr", "yolos")  # need no repair, which costs a Python call for each operation


class HuggingFaceDetector(WrappedDetector):
    """The library's own processor runs on tensors, so gradients pass through it."""

    def __init__(self, net: Any, processor: Any, name: str) -> None:
        config = net.config
        names = [str(config.id2label.get(label, label)) for label in range(config.num_labels)]
        super().__init__(net, name, names)
        self.processor, self.config = processor, config
        self.multiple = _side_multiple(config, processor)

    def _run(self, images: Tensor) -> tuple[Any, torch.Size]:
        options: dict[str, Any] = {"return_tensors": "pt", "input_data_format": "channels_first"}
        if self.size:
            images = with_short_side(images, self.size, self.multiple)
            options |= {"do_resize": False, "do_pad": False}
        inputs = self.processor(images * 255, **options)
        pixels = inputs["pixel_values"].to(weight_of(self.net, images).dtype)
        mask = inputs.get("pixel_mask")
        padding = {} if mask is None or mask.all() else {"pixel_mask": mask.to(pixels.device)}
        repair = pixels.requires_grad and self.config.model_type not in _PLAIN
        with NothingDetached() if repair else nullcontext():
            output = self.net(pixel_values=pixels, return_dict=True, **padding)
        output.logits, output.pred_boxes = as_float(output.logits), as_float(output.pred_boxes)
        return output, pixels.shape[2:]

    def _detect(self, images: Tensor, threshold: float | None) -> list[Detections]:
        return self.processor.post_process_object_detection(
            self._run(images)[0],
            target_sizes=[images.shape[2:]] * len(images),
            **({} if threshold is None else {"threshold": threshold}),
        )

    def _candidates(self, images: Tensor) -> Candidates:
        output, shape = self._run(images)
        logits = output.logits
        if logits.shape[-1] > len(self.class_names):
            odds = log_odds.with_background(logits, -1)
        else:
            odds = logits.amax(-1), logits, logits
        boxes = box_convert(output.pred_boxes, "cxcywh", "xyxy") * extent(images)
        features = self._features(output, *shape)
        return Candidates(boxes, *odds, None if features is None else as_float(features))

    def _features(self, output: Any, height: int, width: int) -> Tensor | None:
        tokens = output.get("encoder_last_hidden_state")
        if isinstance(tokens, list | tuple):  # RT-DETR and its heirs keep their maps
            return tokens[-1]
        if self.config.model_type == "yolos":
            tokens = output.last_hidden_state[:, 1 : -self.config.num_detection_tokens]
            return tokens.mT.unflatten(2, (height // self.multiple, width // self.multiple))
        if tokens is None:
            return None
        # One level of the backbone, or several in a row with the deepest last.
        grids = [(ceil(height / stride), ceil(width / stride)) for stride in (8, 16, 32, 64, 128)]
        for first, last in ((i, j) for j in range(len(grids)) for i in range(j + 1)):
            if sum(h * w for h, w in grids[first : last + 1]) == tokens.shape[1]:
                rows, columns = grids[last]
                return tokens[:, -rows * columns :].mT.unflatten(2, (rows, columns))
        return None


def _side_multiple(config: Any, processor: Any) -> int:
    """What the sides of the network's input must be divisible by."""
    backbone = getattr(config, "backbone_config", None) or config
    if config.model_type in ("yolos", "lw_detr", "rf_detr"):
        windows = getattr(backbone, "num_windows_side", getattr(backbone, "num_windows", 1))
        return int(torch.as_tensor(backbone.patch_size).max()) * windows
    return max(getattr(config, "feat_strides", [1]))


def load_hugging_face_detector(name: str) -> HuggingFaceDetector:
    if not detects_objects(config := read_config(name)):
        raise PatchwashError(
            f"{name} is a {config.model_type} model, not an object detector: "
            "open a classifier with load_classifier"
        )
    net = load_pretrained("AutoModelForObjectDetection", name, "object detector")
    return HuggingFaceDetector(net, _processor(name), name)


def wrap_hugging_face(net: Any, name: str) -> HuggingFaceDetector:
    if not net.name_or_path:
        raise PatchwashError(
            f"{name} was not loaded by name, so its preprocessing is unknown: save it and its "
            "image processor with save_pretrained, and name the folder"
        )
    return HuggingFaceDetector(net, _processor(net.name_or_path), name)


def _processor(name: str) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, backend="torchvision", trust_remote_code=False)
