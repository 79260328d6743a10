"""An ONNX file as a black box."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from patchwash.data.preprocess import Preprocess
from patchwash.errors import PatchwashError, check_extra
from patchwash.images import as_float
from patchwash.models.classifier import Classifier

_INPUT_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}


class OnnxNet(nn.Module):
    def __init__(self, session: Any, path: Path) -> None:
        super().__init__()
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            found = ", ".join(f"{each.type} {each.shape}" for each in inputs)
            raise PatchwashError(f"{path} must take one batch of images, but takes {found}")
        self.session = session
        # It computes on the CPU, but `device_of` must tell where it was moved.
        self.register_buffer("place", torch.empty(0, dtype=torch.uint8), persistent=False)
        self.input_name, self.input_type = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        # A classifier may also put out its top label, or features.
        outputs = session.get_outputs()
        scores = [each for each in outputs if "int" not in each.type] or outputs
        named = [each for each in scores if "logit" in each.name.lower()]
        self.output_name = (named or scores)[0].name
        shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
        self.channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        if self.channels_last:
            shape.insert(1, shape.pop())
        self.batch, self.channels, height, width = shape
        self.size = (height, width) if height and width else None
        if self.channels not in (1, 3, None):
            raise PatchwashError(f"{path} takes {inputs[0].shape}, not grey or RGB images")

    def forward(self, images: Tensor) -> Tensor:
        pixels = as_float(images.detach()).cpu()
        if self.input_type == torch.uint8:
            pixels = (pixels.clamp(0, 1) * 255).round()
        if self.channels_last:
            pixels = pixels.permute(0, 2, 3, 1)
        batch = self.batch or max(len(images), 1)
        # Blank images fill up the last batch of a graph whose batch size is fixed.
        blank = pixels.new_zeros(-len(pixels) % batch if len(pixels) else batch, *pixels.shape[1:])
        chunks = torch.cat([pixels, blank]).to(self.input_type).split(batch)
        feeds = ({self.input_name: chunk.contiguous().numpy()} for chunk in chunks)
        outputs = [self.session.run([self.output_name], feed)[0] for feed in feeds]
        # A batch of one may have lost its dimension.
        outputs = [each if each.shape[:1] == (batch,) else each[None] for each in outputs]
        logits = torch.from_numpy(np.concatenate(outputs))[: len(images)]
        logits = logits.squeeze(tuple(range(2, logits.ndim)))  # N x classes x 1 x 1 is common
        return logits.to(images.device, torch.promote_types(logits.dtype, torch.float32))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = copy.copy(self)  # a session cannot be copied, and never changes
        twin._buffers = dict(self._buffers)
        return twin


def load_onnx(path: Path) -> Classifier:
    if not path.is_file():
        raise PatchwashError(f"{path} does not exist")
    check_extra("onnx", str(path))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    # With a fallback, it prints a banner and tries a damaged file again.
    session = onnxruntime.InferenceSession(
        path, options, ["CPUExecutionProvider"], enable_fallback=False
    )
    net = OnnxNet(session, path)
    return Classifier(
        net,
        name=str(path),
        preprocess=Preprocess(net.size, channels=net.channels or 3) if net.size else None,
        fixed_size=net.size,
        channels=net.channels,
        differentiable=False,
    )
