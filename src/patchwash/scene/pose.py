"""Where a flat thing lands in a picture. Drawing a pose is apart from applying it."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least


@dataclass(frozen=True)
class Pose:
    """The range of places for a patch.

    Attributes:
        rotation: degrees, either way.
        shift: from the centre, as a share of each side; None for anywhere inside the image.
        scale: the smallest and the largest.
        perspective: how much nearer one edge may be than the middle, from 0 to 0.5.
        bilinear: blend pixels as a lens would, instead of taking the nearest.
        grid: centre several patches on the cells of a regular grid, not on the image.
    """

    rotation: float = 0.0
    shift: float | None = None
    scale: tuple[float, float] = (1.0, 1.0)
    perspective: float = 0.0
    bilinear: bool = False
    grid: bool = False

    DRAWS: ClassVar[int] = 6  #: uniform numbers that fix one pose

    def __post_init__(self) -> None:
        check_at_least(0, rotation=self.rotation, shift=self.shift)
        if (self.shift or 0) > 0.5:
            raise PatchwashError(f"shift is a share of the side, at most 0.5, not {self.shift}")
        if not 0 < self.scale[0] <= self.scale[1]:
            raise PatchwashError(f"scale must be (smallest, largest) above 0, not {self.scale}")
        if not 0 <= self.perspective <= 0.5:
            raise PatchwashError(f"perspective must lie in [0, 0.5], not {self.perspective}")

    def reach(self, size: tuple[int, ...]) -> int:
        """The side of an upright square that holds a patch of this size in every pose."""
        long, short = max(size) + self.bilinear, min(size) + self.bilinear
        turn = min(math.radians(self.rotation), math.atan2(short, long))
        side = long * math.cos(turn) + short * math.sin(turn)
        if self.perspective:
            side = math.hypot(long, short) / (1 - self.perspective)
        return math.ceil(side * self.scale[1] - 1e-9) + bool(turn or self.scale != (1, 1))


def imagenet_patch_pose(count: int = 1) -> Pose:
    """The ImageNet-Patch protocol (Pintor et al., 2023), with more room for several patches."""
    return Pose(rotation=45, shift=0.2 if count == 1 else 0.35, scale=(0.7, 1.0))


def paste(images: Tensor, patches: Tensor, pose: Pose, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Paste N x K patches (C colours and an alpha) at N x K x Pose.DRAWS uniform draws.

    Returns the images and how far each pixel is covered. Only a window around each patch is
    sampled, so the cost follows the patches' area and not the images'.
    """
    count, channels, height, width = images.shape
    size = patches.shape[-2:]
    centre = _centres(pose, draws, size, (height, width))
    window = pose.reach(size) + 2
    axes = []
    for axis, side in enumerate((height, width)):
        extent = min(window, side)
        start = (centre[..., axis] - extent / 2).round().clamp(0, side - extent).long()
        axes.append(start[..., None] + torch.arange(extent, device=images.device))
    rows, columns = axes[0][..., :, None], axes[1][..., None, :]
    y = rows + 0.5 - centre[..., 0, None, None]
    x = columns + 0.5 - centre[..., 1, None, None]
    sampled = _sample(patches.flatten(0, 1), pose, draws, x, y, "zeros")
    sampled = sampled.unflatten(0, (count, -1)).flatten(3)
    places = (rows * width + columns).flatten(2)

    pasted, cover = images.flatten(2).clone(), images.new_zeros(count, 1, height * width)
    for layer, place in zip(sampled.unbind(1), places.unbind(1), strict=True):
        colour, alpha, index = layer[:, :-1], layer[:, -1:], place[:, None]
        every = index.expand(-1, channels, -1)
        pasted = pasted.scatter(2, every, pasted.gather(2, every) * (1 - alpha) + colour)
        alpha = alpha.detach()
        cover.scatter_(2, index, cover.gather(2, index) * (1 - alpha) + alpha)
    return pasted.reshape(images.shape), cover.view(count, 1, height, width)


def warp(images: Tensor, pose: Pose, draws: Tensor) -> Tensor:
    """Move whole images by N x Pose.DRAWS uniform draws, mirroring what comes into view."""
    height, width = images.shape[2:]
    draws = draws[:, None]
    centre = _centres(pose, draws, (height, width), (height, width))[..., None, None]
    y = torch.arange(height, device=images.device)[:, None] + 0.5 - centre[:, :, 0]
    x = torch.arange(width, device=images.device) + 0.5 - centre[:, :, 1]
    return _sample(images, pose, draws, x, y, "reflection")


def with_alpha(colours: Tensor, alpha: Tensor) -> Tensor:
    """Patches as `paste` takes them: colours times alpha, so that edges blend without a fringe."""
    return torch.cat([colours * alpha, alpha.expand_as(colours.narrow(-3, 0, 1))], -3)


def _centres(pose: Pose, draws: Tensor, size: tuple[int, ...], canvas: tuple[int, int]) -> Tensor:
    """N x K x (y, x), snapped so that an upright patch keeps its own pixels."""
    cells = math.ceil(math.sqrt(draws.shape[1])) if pose.grid else 1
    number, axes = torch.arange(draws.shape[1], device=draws.device), []
    for axis, cell in enumerate((number // cells % cells, number % cells)):
        patch, image = size[axis], canvas[axis]
        room = max(0, image / cells - patch) / 2 if pose.shift is None else pose.shift * image
        middle = (cell + 0.5) * image / cells + (2 * draws[..., axis] - 1) * room
        axes.append((middle - patch / 2).round() + patch / 2)
    return torch.stack(axes, -1)


def _sample(source: Tensor, pose: Pose, draws: Tensor, x: Tensor, y: Tensor, edge: str) -> Tensor:
    """Read `source` at the pixel offsets (x, y) from its posed centre."""
    turn, zoom, lean_x, lean_y = draws[..., 2:, None, None].unbind(2)
    angle = (2 * turn - 1) * math.radians(pose.rotation)
    scale = pose.scale[0] + zoom * (pose.scale[1] - pose.scale[0])
    cos, sin = angle.cos() / scale, angle.sin() / scale
    height, width = source.shape[2:]
    u, v = (x * cos + y * sin) * (2 / width), (y * cos - x * sin) * (2 / height)
    if pose.perspective:
        depth = (1 + pose.perspective * ((lean_x - 0.5) * u + (lean_y - 0.5) * v)).clamp_min(0.1)
        u, v = u / depth, v / depth
    grid = torch.stack([u, v], -1).flatten(0, 1).to(source.dtype)
    mode = "bilinear" if pose.bilinear else "nearest"
    return functional.grid_sample(source, grid, mode, edge, align_corners=False)
