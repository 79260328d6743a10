"""The network that turns a latent into cloth, whether trained as a WGAN or as a VAE."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

KIND = "cloth decoder weights"
SIDE = 32
#: The 128 numbers of a latent: some choose the inks, and the others where each ink goes.
PALETTE, MOTIF = 16, 112

_INKS = 4
_WIDTHS = (64, 48, 32, _INKS)
_HIDDEN = 64
_SPREAD = 3.0


class ClothDecoder(nn.Module):
    """A print is a few inks on a ground. Building that in, it learns in minutes on one core."""

    def __init__(self) -> None:
        super().__init__()
        self.inks = nn.Sequential(
            nn.Linear(PALETTE, _HIDDEN), nn.LeakyReLU(0.2), nn.Linear(_HIDDEN, _INKS * 3)
        )
        self.expand = nn.Linear(MOTIF, _WIDTHS[0] * 4 * 4)
        self.layout = nn.Sequential()
        for coarse, fine in pairwise(_WIDTHS):
            self.layout.extend([nn.LeakyReLU(0.2), _doubling(coarse, fine)])
        for layer in (*self.inks[::2], self.expand):
            nn.init.kaiming_normal_(layer.get_parameter("weight"), 0.5)

    def forward(self, latents: Tensor) -> Tensor:
        """N x 128 latents as N x 3 x SIDE x SIDE pictures."""
        palettes, motifs = latents.split((PALETTE, MOTIF), 1)
        return self.paint(palettes, self.claims(motifs[:, None, None]))

    def claims(self, motifs: Tensor) -> Tensor:
        """Each ink's logit at each pixel, for N x rows x columns x MOTIF. Neighbours merge."""
        cells = self.expand(motifs).permute(0, 3, 1, 2)
        features = functional.pixel_shuffle(cells, 4)
        claims = self.layout(features.contiguous(memory_format=torch.channels_last)).contiguous()
        claims = claims - claims.mean(1, keepdim=True)
        # Unbounded, they grow until the softmax leaves jagged edges and no gradient.
        return claims * (1 + claims.square().mean((1, 2, 3), keepdim=True) / _SPREAD**2).rsqrt()

    def paint(self, palettes: Tensor, claims: Tensor) -> Tensor:
        inks = self.inks(palettes).sigmoid().view(-1, 3, _INKS)
        return (inks @ claims.softmax(1).flatten(2)).unflatten(2, claims.shape[2:])


def _doubling(coarse: int, fine: int) -> nn.Module:
    """It starts close to bilinear enlargement, since a random start draws a chequerboard."""
    layer = nn.ConvTranspose2d(coarse, fine, 4, 2, 1)
    tent = torch.tensor([0.25, 0.75, 0.75, 0.25])
    mixing = torch.randn(coarse, fine, 1, 1) * (2 / coarse) ** 0.5
    layer.weight.data = mixing * tent.outer(tent)
    return layer
