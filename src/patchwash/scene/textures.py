"""Three ways to colour a mesh. A point's colour is linear in each, so all are differentiable."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.scene.mipmap import Taps, mip_table, mip_taps


class Spots(NamedTuple):
    """P small areas of a surface, such as those that pixels see."""

    face: Tensor  #: P
    weights: Tensor  #: 2 x P, of the face's second and third corners
    slopes: Tensor  #: 2 x 2 x P, each weight's change over the area's width and height

    def corners(self, faces: Tensor) -> Tensor:
        """3 x P: the rows of an F x 3 table that belong to the spots."""
        places = 3 * self.face + torch.arange(3).to(self.face)[:, None]
        return faces.flatten().index_select(0, places.flatten()).view(3, -1)

    def corner_weights(self) -> Tensor:
        """3 x P, moved into the face where a pixel's centre lies just outside it."""
        weights = torch.cat([1 - self.weights.sum(0, keepdim=True), self.weights]).clamp_min_(0)
        return weights / weights.sum(0)


@dataclass(frozen=True, eq=False)
class Texture(ABC):
    @property
    @abstractmethod
    def values(self) -> Tensor:
        """The colours, in [0, 1]. Textures that hold the same tensor share one table."""

    @abstractmethod
    def check_fits(self, vertices: int, faces: int) -> None:
        """Refuse a mesh of these counts if the texture was made for another."""

    @abstractmethod
    def taps(self, faces: Tensor, spots: Spots) -> Taps:
        """Where in the table the spots of a mesh with these faces find their colours."""

    def layout(self) -> tuple[object, ...] | None:
        """All that `taps` depends on besides its arguments; None if they are not worth keeping."""
        return type(self), self.values.shape

    @abstractmethod
    def table(self, last: int) -> Tensor:
        """3 x T colours, up to index `last` at least."""


@dataclass(frozen=True, eq=False)
class UVTexture(Texture):
    """A picture, which repeats outside 0 to 1. As in OBJ files, u runs right and v runs up."""

    image: Tensor  #: 3 x H x W
    uvs: Tensor  #: T x 2
    uv_faces: Tensor  #: F x 3 indices of `uvs`
    repeats: tuple[float, float] = (1.0, 1.0)  #: copies of the picture along u and v
    offsets: Tensor | None = None  #: 2 x h x w small changes of u and v, laid out like a picture

    def __post_init__(self) -> None:
        check_shape("a UV texture's image", self.image, 3, "H", "W")
        check_shape("uvs", self.uvs, "T", 2)
        check_indices("uv_faces", self.uv_faces, len(self.uvs))
        if self.offsets is not None:
            check_shape("offsets", self.offsets, 2, "h", "w")

    @property
    def values(self) -> Tensor:
        return self.image

    def check_fits(self, vertices: int, faces: int) -> None:
        check_shape("uv_faces", self.uv_faces, faces, 3, floating=False)

    def taps(self, faces: Tensor, spots: Spots) -> Taps:
        corners = pick(self.uvs.detach().T.to(spots.weights.dtype), spots.corners(self.uv_faces))
        sides = corners[:, 1:] - corners[:, :1]
        points = corners[:, 0] + (sides * spots.weights).sum(1)
        slopes = (sides[:, :, None] * spots.slopes).sum(1)
        if self.offsets is not None:
            grid = torch.stack([2 * points[0] - 1, 1 - 2 * points[1]], 1)[None, None]
            field = self.offsets[None].detach().to(points)
            moves = functional.grid_sample(field, grid, padding_mode="border", align_corners=False)
            points = points + moves[0, :, 0]
        scale = points.new_tensor([[self.repeats[0]], [-self.repeats[1]]])  # rows run down
        return mip_taps((1, *self.image.shape[1:]), points * scale, slopes * scale[:, None])

    def layout(self) -> tuple[object, ...] | None:
        if self.offsets is not None:  # drawn anew for each view
            return None
        return self.uvs, self.uv_faces, self.image.shape, *self.repeats

    def table(self, last: int) -> Tensor:
        return mip_table(self.image[:, None], last)


@dataclass(frozen=True, eq=False)
class AtlasTexture(Texture):
    """A small picture for each face, folded onto it so that all texels have the same area."""

    texels: Tensor  #: F x R x R x 3

    def __post_init__(self) -> None:
        check_shape("an atlas", self.texels, "F", "R", "R", 3)

    @property
    def values(self) -> Tensor:
        return self.texels

    def check_fits(self, vertices: int, faces: int) -> None:
        check_shape("an atlas", self.texels, faces, "R", "R", 3)

    def taps(self, faces: Tensor, spots: Spots) -> Taps:
        weights, slopes = spots.corner_weights()[1:], spots.slopes
        lesser_slopes = torch.where(weights[0] < weights[1], slopes[0], slopes[1])
        points = weights + weights.amin(0)
        return mip_taps(self.texels.shape[:3], points, slopes + lesser_slopes, spots.face)

    def table(self, last: int) -> Tensor:
        return mip_table(self.texels.permute(3, 0, 1, 2), last)


@dataclass(frozen=True, eq=False)
class VertexTexture(Texture):
    """A colour for each vertex, blended across the faces."""

    colours: Tensor  #: V x 3

    def __post_init__(self) -> None:
        check_shape("vertex colours", self.colours, "V", 3)

    @property
    def values(self) -> Tensor:
        return self.colours

    def check_fits(self, vertices: int, faces: int) -> None:
        check_shape("vertex colours", self.colours, vertices, 3)

    def taps(self, faces: Tensor, spots: Spots) -> Taps:
        return Taps(spots.corners(faces), spots.corner_weights())

    def table(self, last: int) -> Tensor:
        return self.colours.T


def colours_at(requests: Sequence[tuple[Texture, Taps]]) -> list[Tensor]:
    """3 x P colours for each texture and its taps.

    Each tensor of colours is filtered once and read once, so it gets one gradient of its size.
    """
    sharing = defaultdict(list)
    for number, (texture, _) in enumerate(requests):
        sharing[type(texture), id(texture.values)].append(number)
    found: dict[int, Tensor] = {}
    for numbers in sharing.values():
        taps = [requests[number][1] for number in numbers]
        together = Taps(*(joined(each) for each in zip(*taps, strict=True)))
        colours = together.read(requests[numbers[0]][0].table(int(together.indices.amax())))
        if colours.detach().amax() > 2:
            raise PatchwashError("a texture's colours must lie in [0, 1]: divide them by 255")
        counts = [each.indices.shape[1] for each in taps]
        found.update(zip(numbers, colours.split(counts, 1), strict=True))
    return [found[number] for number in range(len(requests))]


def pick(table: Tensor, indices: Tensor) -> Tensor:
    """`table[:, indices]`, several times faster on a CPU, both forward and backward."""
    rows = len(table)
    return table.gather(1, indices.flatten().long().expand(rows, -1)).view(rows, *indices.shape)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Along the last axis, without copying a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def check_shape(name: str, tensor: Tensor, *shape: int | str, floating: bool = True) -> None:
    """A letter in `shape` stands for any length but 0."""
    kind = "float" if floating else "int64"
    wanted = f"{name} must be a {kind} tensor of {' x '.join(map(str, shape))}"
    if not isinstance(tensor, Tensor):
        raise PatchwashError(f"{wanted}, not {type(tensor).__name__}")
    fits = tensor.ndim == len(shape) and all(
        length > 0 if isinstance(want, str) else length == want
        for length, want in zip(tensor.shape, shape, strict=True)
    )
    if not fits or not (tensor.is_floating_point() if floating else tensor.dtype == torch.int64):
        raise PatchwashError(f"{wanted}, not {tensor.dtype} of {tuple(tensor.shape)}")


def check_indices(name: str, faces: Tensor, count: int) -> None:
    check_shape(name, faces, "F", 3, floating=False)
    low, high = (int(end) for end in faces.aminmax())
    if low < 0 or high >= count:
        raise PatchwashError(f"{name} must index from 0 to {count - 1}, not from {low} to {high}")
