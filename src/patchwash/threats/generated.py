"""Textures from a fully convolutional generator: EGA and TC-EGA of Hu et al.

"Adversarial Texture for Fooling Person Detectors in the Physical World", CVPR 2022. The generator
here has 30 thousand weights instead of their 5.8 million, so that it trains on a CPU.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least
from patchwash.threats.expandable import Tiled, crop, repeated
from patchwash.threats.pattern import Pattern, Size
from patchwash.threats.texture_networks import (
    CELL,
    LATENT,
    MARGIN,
    PARAMETERS,
    TextureNetworks,
    initial_weights,
)
from patchwash.threats.threat import generators_from

_BAND = 8  # rows of cells generated at once, which bounds the memory for a large print


@dataclass(frozen=True)
class Generated(Pattern):
    """The expandable generative attack (EGA): any random latent grid should give a good texture.

    The parameters are the weights of the generator and of the auxiliary network.
    """

    size: Size
    information_weight: float = 0.5
    step_size: ClassVar[float] = 0.05
    expandable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size))
        check_at_least(0, information_weight=self.information_weight)

    def init(self, generator: torch.Generator) -> Tensor:
        return initial_weights(generator)

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        """The corner of one endless texture that never repeats; by default, 2 x 2 pieces of it."""
        height, width = size or (2 * self.size[0], 2 * self.size[1])
        # A seed for each row makes a smaller picture part of a larger one.
        rows = [_normal(row, _latents_for(width), LATENT) for row in range(_latents_for(height))]
        latents = torch.stack(rows).permute(2, 0, 1)[None].to(parameters)
        networks = TextureNetworks(parameters)
        bands = [
            networks.generate(latents[:, :, top : top + _BAND + 2 * MARGIN])[0]
            for top in range(0, len(rows) - 2 * MARGIN, _BAND)
        ]
        return torch.cat(bands, 1)[:, :height, :width]

    def pieces(self, parameters: Tensor, draws: Tensor) -> Tensor:
        """Each from fresh latents, and cut anywhere within a cell, as a tailor would."""
        height, width = (side + CELL - 1 for side in self.size)
        latents = _drawn(draws, _latents_for(height), _latents_for(width), LATENT)
        made = TextureNetworks(parameters).generate(latents.permute(0, 3, 1, 2).to(parameters))
        places = zip(made[..., :height, :width], draws[:, :2].tolist(), strict=True)
        return torch.stack([crop(one, self.size, *place) for one, place in places])

    def penalty(self, parameters: Tensor, draws: Tensor) -> Tensor | float:
        """softplus(-T(G(z), z)) + softplus(T(G(z), z')), which keeps G from ignoring its latents.

        It bounds their mutual information (Deep InfoMax). The texture is alike everywhere, so a
        small sample of its own serves, whatever the size and number of the pieces.
        """
        if not self.information_weight:
            return 0.0
        side = _latents_for(8 * CELL)
        latents = _drawn(draws[:1], 2, LATENT, side, side).transpose(0, 1).to(parameters)
        networks = TextureNetworks(parameters)
        own, other = networks.match(networks.generate(latents[0]), latents)
        loss = functional.softplus(-own) + functional.softplus(other)
        return self.information_weight * loss.mean()


@dataclass(frozen=True, eq=False)
class ToroidalLatent(Tiled):
    """TC-EGA's second stage: the best small latent tile for a frozen generator.

    The generator is translation-equivariant, so a toroidal crop of its picture equals the picture
    of a toroidal crop of the latents, and one pass makes all the pieces.

    Attributes:
        generator: the trained parameters of a `Generated`.
        cells: latents along each side of the tile. Each gives 16 pixels.
    """

    generator: Tensor = field(repr=False)
    size: Size
    cells: int = 4
    step_size: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size), cells=self.cells)
        if self.generator.shape != (PARAMETERS,):
            raise PatchwashError(
                f"a generator is one row of {PARAMETERS} numbers, not {tuple(self.generator.shape)}"
            )

    @property
    def period(self) -> Size:
        return (self.cells * CELL, self.cells * CELL)

    def init(self, generator: torch.Generator) -> Tensor:
        return torch.randn(LATENT * self.cells**2, generator=generator)

    def one_tile(self, parameters: Tensor) -> Tensor:
        side = self.cells + 2 * MARGIN
        latents = repeated(parameters.view(LATENT, self.cells, -1), (side, side), -MARGIN)
        return TextureNetworks(self.generator.detach().to(parameters)).generate(latents[None])[0]


def _latents_for(pixels: int) -> int:
    return -(-pixels // CELL) + 2 * MARGIN


def _normal(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _drawn(draws: Tensor, *shape: int) -> Tensor:
    return torch.stack(
        [torch.randn(shape, generator=each) for each in generators_from(draws[:, 2])]
    )
