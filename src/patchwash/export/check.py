"""Try an exported graph against the cleaner that it came from."""

import onnxruntime
import torch
from torch.nn import functional

from patchwash.clean.cleaner import Cleaner
from patchwash.errors import PatchwashError
from patchwash.models.hardware import device_of

_MOST_DIFFERENCE = 0.05  # a GPU's rounding may move a mask's rim


@torch.no_grad()
def check_graph(content: bytes, cleaner: Cleaner) -> float:
    """The share of a trial picture's values on which they agree, to within one 8-bit level."""
    random = torch.Generator().manual_seed(0)
    ground, patch = (torch.rand(1, 3, side, side, generator=random) for side in (3, 24))
    images = functional.interpolate(ground, (160, 200), mode="bilinear")
    images[..., 40:88, 60:108] = functional.interpolate(patch.round(), scale_factor=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    exported = torch.from_numpy(session.run(["cleaned"], {"images": images.numpy()})[0])
    own = cleaner(images.to(device_of(cleaner))).cpu()
    agreement = float(((exported - own).abs() <= 1 / 255).float().mean())
    if agreement < 1 - _MOST_DIFFERENCE:
        raise PatchwashError(f"the graph and PyTorch agree on only {agreement:.0%} of a picture")
    return agreement
