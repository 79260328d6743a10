"""Two flags that need no look inside the model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.flag.base import Flag, Seen, Shape

_WHOLE, _TILE = 32 * 32, 8
_ROUNDING_VARIANCE = 1 / 255**2 / 12  # of 8-bit pixels: no direction is quieter than this


class Pca(Flag):
    """The log of the mean squared whitened coefficient, over the weaker half of the components.

    Hendrycks and Gimpel, "Early Methods for Detecting Adversarial Images" (2017). Images above
    32 px are cut into 8 px tiles, whose covariance is small enough to estimate.
    """

    kind = "pca"
    mean: Tensor
    whitening: Tensor

    def __init__(self, model: nn.Module, shape: Shape) -> None:
        super().__init__(model, shape)
        self._tile = shape[1:] if shape[1] * shape[2] <= _WHOLE else (_TILE, _TILE)
        for name in ("mean", "whitening"):
            self.register_buffer(name, torch.empty(0))

    def learn(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        size, count = self.shape[0] * self._tile[0] * self._tile[1], 0
        total = self.threshold.new_zeros(size, dtype=torch.double)
        products = total.new_zeros(size, size)
        for images, _ in batches:
            rows = self._tiles(images).flatten(0, 1).to(total)
            count += len(rows)
            total += rows.sum(0)
            products.addmm_(rows.T, rows)
        mean = total / count
        variances, components = torch.linalg.eigh(products / count - mean.outer(mean))
        whitening = components / (variances.clamp_min(0) + _ROUNDING_VARIANCE).sqrt()
        self.mean, self.whitening = mean.float(), whitening[:, : (size + 1) // 2].float()

    def measure(self, seen: Seen) -> Tensor:
        coefficients = (self._tiles(seen.images.float()) - self.mean) @ self.whitening
        return coefficients.square().mean((1, 2)).add(1e-12).log()

    def _tiles(self, images: Tensor) -> Tensor:
        """N x tiles x values. The last ones are filled up, so that no pixel goes unseen."""
        (height, width), (rows, columns) = images.shape[2:], self._tile
        padded = functional.pad(images, (0, -width % columns, 0, -height % rows), "replicate")
        tiles = padded.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))
        return tiles.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


class Blur(Flag):
    """How far the logits move under the 3 x 3 mean filter of Li and Li (2017)."""

    kind = "blur"

    def measure(self, seen: Seen) -> Tensor:
        blurred = functional.avg_pool2d(seen.images, 3, 1, 1, count_include_pad=False)
        return (self.see(blurred).logits - seen.logits).var(1).add(1e-12).sqrt()
