"""Colour what a batch of views see, and lay it over backgrounds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchwash.errors import PatchwashError, check_choice
from patchwash.images import check_images
from patchwash.scene.light import SHADINGS, Light
from patchwash.scene.textures import Texture, colours_at, joined
from patchwash.scene.visibility import Visibility

Textures = Mapping[int, Texture]
WHITE = (1.0, 1.0, 1.0)


class Rendering(NamedTuple):
    images: Tensor  #: N x 3 x H x W
    masks: Tensor  #: N x meshes x H x W: the share of each pixel that shows each mesh
    boxes: Tensor  #: N x 4: x1, y1, x2, y2 of all the meshes' visible parts, or zeros


def shade(
    seen: Sequence[Visibility],
    textures: Textures | Sequence[Textures] | None = None,
    light: Light | Sequence[Light] | None = None,
    background: Tensor | tuple[float, float, float] = WHITE,
    shading: str = "phong",
) -> Rendering:
    """Render views of one size, which may come from different scenes.

    Args:
        seen: from `Scene.rasterise`.
        textures: replacements by the index of the mesh, for all views or for each. Those that
            hold the same tensor of colours share one mip pyramid.
        light: for all views or for each.
        background: a colour, or photos of the views' size: one, or one for each.
        shading: "phong" or "gouraud".
    """
    check_choice("shading", shading, SHADINGS)
    sizes = {each.view.size for each in seen}
    if len(sizes) != 1:
        raise PatchwashError(f"a batch needs views of one size, not of {sorted(sizes)}")
    (height, width), count = sizes.pop(), len(seen)
    lights = _for_each("lights", light or Light(), count)
    chosen = zip(seen, _for_each("textures", textures or {}, count), strict=True)
    worn = [_worn(each, replaced) for each, replaced in chosen]
    places = [(number, index) for number, each in enumerate(seen) for index in each.parts]
    colours = colours_at([(worn[n][i], seen[n].taps(i, worn[n][i])) for n, i in places])

    boxes = torch.stack([each.box for each in seen])
    masks = boxes.new_zeros(count, max(map(len, worn)), height * width)
    channels = torch.arange(3, device=boxes.device)[:, None] * (height * width)
    targets, paints = [], []
    for (number, index), colour in zip(places, colours, strict=True):
        part = seen[number].parts[index]
        gain, glare = SHADINGS[shading](lights[number], seen[number], index)
        paints.append(torch.addcmul(glare, colour, gain).clamp(0, 1) * part.coverage)
        pixel = part.pixel.long()
        targets.append(pixel + (channels + number * 3 * height * width))
        masks[number, index].scatter_add_(0, pixel, part.coverage)

    behind = _behind(background, (count, 3, height, width), boxes)
    paint = joined(paints).flatten() if paints else boxes.new_empty(0)
    # Filled in place, and flat, because a change to a view would cost three more copies.
    images = paint.new_empty(count * 3 * height * width)
    covered = masks.sum(1, keepdim=True).clamp_max_(1)
    torch.addcmul(behind, behind, covered, value=-1, out=images.view(count, 3, -1))
    if paints:
        images.scatter_add_(0, joined(targets).flatten(), paint)
    return Rendering(
        images.view(count, 3, height, width), masks.unflatten(2, (height, width)), boxes
    )


def _for_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise PatchwashError(f"got {len(given)} {name} for {count} views")
    return given


def _worn(seen: Visibility, replaced: Textures) -> list[Texture]:
    textures = [mesh.texture for mesh in seen.meshes]
    for index, texture in replaced.items():
        if not 0 <= index < len(textures):
            raise PatchwashError(f"got a texture for mesh {index}, of 0 to {len(textures) - 1}")
        if not isinstance(texture, Texture):
            raise PatchwashError("textures must be UVTexture, AtlasTexture or VertexTexture")
        texture.check_fits(len(seen.meshes[index].vertices), len(seen.meshes[index].faces))
        textures[index] = texture
    return textures


def _behind(background: Tensor | Sequence[float], shape: tuple[int, ...], like: Tensor) -> Tensor:
    """N x 3 x pixels, or what broadcasts to it."""
    photos = background if isinstance(background, Tensor) else like.new_tensor(background)
    if photos.ndim < 2:
        photos = photos.view(-1, 1, 1)
    photos = photos[None] if photos.ndim == 3 else photos
    check_images(photos)
    if photos.shape[2:] not in (shape[2:], (1, 1)) or len(photos) not in (1, shape[0]):
        raise PatchwashError(
            f"backgrounds must be {shape} like the views, not {tuple(photos.shape)}"
        )
    return photos.detach().to(like.device).flatten(2).expand(-1, 3, -1)
