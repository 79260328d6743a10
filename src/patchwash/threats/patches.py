"""One or several patches, pasted at random poses and perhaps photographed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.images import clip, round_to_8_bits, to_grey
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose, paste, with_alpha
from patchwash.scene.printing import PRINTABLE_COLOURS, non_printability, total_variation
from patchwash.threats.threat import Attacked, Threat

DEFAULT_SIZE = 50
_LONGEST = 8192  # an outline is made before any image is seen


def make_outline(shape: str | Tensor, patch_size: int | None, count: int = 1) -> Tensor:
    """One patch's alpha, h x w. Its box has the long side `patch_size`, shared among `count`."""
    if patch_size is None:
        patch_size = max(shape.shape) if isinstance(shape, Tensor) else DEFAULT_SIZE
    check_at_least(0, patch_size=patch_size)
    check_at_least(1, patch_count=count)
    if patch_size > _LONGEST:
        raise PatchwashError(f"patch_size must be at most {_LONGEST}, not {patch_size}")
    side = math.isqrt(patch_size * patch_size // count)
    if patch_size == 0:
        return torch.zeros(1, 1)
    if side == 0:
        raise PatchwashError(f"{count} patches cannot share {patch_size} x {patch_size} pixels")
    if isinstance(shape, Tensor):
        if shape.ndim != 2 or not shape.any():
            raise PatchwashError("a free shape must be an H x W mask that is not empty")
        size = [max(1, round(each * side / max(shape.shape))) for each in shape.shape]
        scaled = functional.interpolate(shape.bool().float().cpu()[None, None], size, mode="area")
        return (scaled[0, 0] >= 0.5).float()
    check_choice("shape", shape, ("square", "round"))
    offsets = torch.arange(side) - (side - 1) / 2
    inside = offsets[:, None].hypot(offsets) <= (side / 2 if shape == "round" else math.inf)
    return inside.float()


@dataclass(frozen=True)
class Patches(Threat):
    """Parameters are rows x count x C x h x w colours, on a grid `smooth` pixels apart."""

    outline: Tensor
    count: int = 1
    pose: Pose = Pose()  # noqa: RUF009
    camera: Camera | None = None
    smooth: float = 1.0
    tv_weight: float = 0.0
    print_weight: float = 0.0
    palette: tuple[tuple[float, ...], ...] = PRINTABLE_COLOURS

    @property
    def draw_size(self) -> int:  # type: ignore[override]
        return self.count * Pose.DRAWS + Camera.DRAWS

    def check_fit(self, images: Tensor) -> None:
        height, width = images.shape[2:]
        if self.outline.shape[0] > height or self.outline.shape[1] > width:
            raise PatchwashError(
                f"a patch of {' x '.join(map(str, self.outline.shape))} px does not fit "
                f"images of {height} x {width}: choose a smaller patch size"
            )

    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        self.check_fit(images)
        grid = [math.ceil(side / self.smooth) for side in self.outline.shape]
        noise = torch.rand(len(images), self.count, images.shape[1], *grid, generator=generator)
        return (0.45 + 0.1 * noise).to(images)

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        return parameters.clamp(0, 1)

    def colours(self, parameters: Tensor) -> Tensor:
        """The patches at their full size."""
        if parameters.shape[-2:] == self.outline.shape:
            return parameters
        flat = functional.interpolate(parameters.flatten(0, 1), self.outline.shape, mode="bicubic")
        return clip(flat).unflatten(0, parameters.shape[:2])

    def finish(self, parameters: Tensor, images: Tensor) -> Tensor:
        return round_to_8_bits(self.colours(parameters))

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        colours = self.colours(parameters).expand(len(images), -1, -1, -1, -1)
        alpha = self.outline.to(colours)[None]
        return paste_patches(images, colours, alpha, self.pose, self.camera, draws)

    def penalty(self, parameters: Tensor, images: Tensor, draws: Tensor) -> Tensor | float:
        loss: Tensor | float = 0.0
        if self.tv_weight:
            loss = loss + self.tv_weight * total_variation(self.colours(parameters))
        if self.print_weight:
            palette = parameters.new_tensor(self.palette)
            loss = loss + self.print_weight * non_printability(self.colours(parameters), palette)
        return loss


def paste_patches(
    images: Tensor, colours: Tensor, alpha: Tensor, pose: Pose, camera: Camera | None, draws: Tensor
) -> Attacked:
    """Paste N x K x C x h x w colours, by N x (K Pose.DRAWS + Camera.DRAWS) uniform draws."""
    poses, conditions = draws[:, : -Camera.DRAWS], draws[:, -Camera.DRAWS :]
    if images.shape[1] == 1:
        colours = to_grey(colours)
    colours = colours.expand(-1, -1, images.shape[1], -1, -1)
    if camera:
        colours = camera.light(colours, conditions)
    poses = poses.unflatten(1, (-1, Pose.DRAWS))
    pasted, mask = paste(images, with_alpha(colours, alpha).to(images.dtype), pose, poses)
    if camera and alpha.any():
        pasted = camera.photograph(pasted, conditions)
    return Attacked(clip(pasted) if pose.bilinear else pasted, mask)
