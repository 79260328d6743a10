"""The generator G and the auxiliary network T of a generated texture, as functions of a vector.

Stored weights have unit variance and are scaled when used (Karras et al.'s equalised learning
rate), so that one step size suits them all. Nothing is padded and no statistic is shared between
places: moving the latents by one cell moves the picture by `CELL` pixels, exactly.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

LATENT = 128  #: channels of a latent grid
CELL = 16  #: pixels to each latent
MARGIN = 1  #: latents on each side that only give context

_WIDTHS = (32, 24, 16, 12)
_GAIN = 1.5  # makes up for what tanh takes from the variance
_SHAPES = {  # outputs, inputs, kernel side. A sub-pixel convolution has four outputs for each one.
    "stage0": (_WIDTHS[0], LATENT, 1),
    **{f"stage{k}": (4 * new, old, 2) for k, (old, new) in enumerate(pairwise(_WIDTHS), 1)},
    **{f"colour{k}": (3, width, 1) for k, width in enumerate(_WIDTHS)},
    "grain": (4 * 3, _WIDTHS[-1], 2),
    "look": (32, 3, 4),
    "picture_code": (16, 32, 1),
    "latent_code": (16, LATENT, 1),
}
_COUNTS = [n for new, old, side in _SHAPES.values() for n in (new * old * side**2, new)]
PARAMETERS = sum(_COUNTS)


def initial_weights(generator: torch.Generator) -> Tensor:
    parameters = torch.zeros(PARAMETERS)
    for name, (weight, _) in TextureNetworks(parameters).layers.items():
        if name != "grain":  # random weights there would only add noise
            torch.nn.init.orthogonal_(weight, math.sqrt(weight[0].numel()), generator)
    return parameters


class TextureNetworks:
    def __init__(self, parameters: Tensor) -> None:
        parts = iter(parameters.split(_COUNTS))
        self.layers = {
            name: (next(parts).view(new, old, side, side), next(parts))
            for name, (new, old, side) in _SHAPES.items()
        }

    def generate(self, latents: Tensor) -> Tensor:
        """G: N x LATENT x h x w to N x 3 x CELL (h - 2 MARGIN) x CELL (w - 2 MARGIN) in [0, 1]."""
        features = self._hidden("stage0", latents.contiguous(memory_format=torch.channels_last))
        colours = self._linear("colour0", features)
        for stage in range(1, len(_WIDTHS)):
            features = functional.pixel_shuffle(self._hidden(f"stage{stage}", features), 2)
            colours = _doubled(colours) + self._linear(f"colour{stage}", features)
        colours = _doubled(colours) + functional.pixel_shuffle(self._linear("grain", features), 2)
        return colours[..., 1:-1, 1:-1].sigmoid().contiguous()

    def match(self, pictures: Tensor, latents: Tensor) -> Tensor:
        """T: for each cell of N pictures, the logits that S x N latent grids made it."""
        seen = self._hidden("look", functional.avg_pool2d(4 * pictures - 2, CELL // 4), stride=4)
        inner = latents[..., MARGIN:-MARGIN, MARGIN:-MARGIN]
        codes = self._linear("latent_code", inner.flatten(0, 1)).unflatten(0, inner.shape[:2])
        return (self._linear("picture_code", seen) * codes).sum(2) / 4

    def _linear(self, name: str, inputs: Tensor, gain: float = 1, stride: int = 1) -> Tensor:
        weight, bias = self.layers[name]
        return functional.conv2d(
            inputs, weight * (gain / math.sqrt(weight[0].numel())), bias / 4, stride
        )

    def _hidden(self, name: str, inputs: Tensor, stride: int = 1) -> Tensor:
        """Centred: with a positive mean, all of Adam's first steps would push the same way."""
        return self._linear(name, inputs, _GAIN, stride).tanh()


def _doubled(maps: Tensor) -> Tensor:
    """Twice the resolution, less the outermost pixels, which would be extrapolated."""
    return functional.interpolate(maps, scale_factor=2, mode="bilinear")[..., 1:-1, 1:-1]
