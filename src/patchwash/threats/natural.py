"""Textures that look like printed cloth: the latents of a generator that learned from shirts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.clean.weights_file import load_weights
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import clip
from patchwash.models.nets.cloth_decoder import KIND, MOTIF, PALETTE, ClothDecoder
from patchwash.threats.pattern import Pattern, Size

SHIPPED = {
    kind: Path(__file__).parent / "weights" / f"cloth-{kind}.safetensors"
    for kind in ("wgan", "vae")
}


@dataclass(frozen=True)
class ClothLatent(Pattern):
    """A grid of motifs in one palette, with every latent as long as the prior's typical draw.

    Attributes:
        source: "wgan" or "vae" for a shipped decoder, or a file from `patchwash train cloth`.
        cells: motifs along the shorter side. More give finer detail, and an attack more room.
    """

    source: str | Path
    size: Size
    cells: int = 2
    decoder: ClothDecoder = field(init=False, repr=False, compare=False)
    step_size: ClassVar[float] = 0.3

    def __post_init__(self) -> None:
        check_at_least(1, patch_size=min(self.size), cells=self.cells)
        path = SHIPPED.get(str(self.source).lower(), Path(self.source))
        if not path.is_file():
            raise PatchwashError(
                f"{str(self.source)!r} is neither {' nor '.join(SHIPPED)} "
                "nor a file from `patchwash train cloth`"
            )
        with torch.inference_mode(False):
            decoder = load_weights(ClothDecoder, path, KIND)[0].requires_grad_(False)
        object.__setattr__(self, "decoder", decoder)

    @property
    def _grid(self) -> Size:
        rows, columns = (round(self.cells * side / min(self.size)) for side in self.size)
        return rows, columns

    def init(self, generator: torch.Generator) -> Tensor:
        rows, columns = self._grid
        return self.project(torch.randn(PALETTE + rows * columns * MOTIF, generator=generator))

    def project(self, parameters: Tensor) -> Tensor:
        """A normal draw of n numbers lies near the sphere of radius sqrt(n), and never near 0."""
        return torch.cat(
            [
                functional.normalize(latents, dim=-1).flatten() * latents.shape[-1] ** 0.5
                for latents in self._split(parameters)
            ]
        )

    def picture(self, parameters: Tensor, size: Size | None = None) -> Tensor:
        palette, motifs = self._split(parameters)
        with torch.inference_mode(False):
            decoder = self.decoder.to(parameters)
        # Enlarging before the inks are chosen keeps the edges of a large print smooth.
        claims = functional.interpolate(
            decoder.claims(motifs), size or self.size, mode="bicubic", antialias=True
        )
        return clip(decoder.paint(palette, claims)[0])

    def _split(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        return parameters[None, :PALETTE], parameters[PALETTE:].view(1, *self._grid, MOTIF)
