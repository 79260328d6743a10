"""Where the figure's garments lie in their texture: flat, upright and all at one scale."""

import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo
from scipy import ndimage
from torch import Tensor

from patchwash.data.atomic import atomic_path, write_atomically
from patchwash.data.patch_file import FORMAT_VERSION
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.images import check_images, to_picture
from patchwash.scene.figure_file import stored_figure
from patchwash.scene.textures import check_shape, pick

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Point = tuple[float, float]
_MM_PER_INCH = 25.4
_MARGIN_MM = 20
_RULER_MM = 100


@dataclass(frozen=True)
class Panel:
    """One piece of cloth. Points are (u, v), with v up; left and right are the wearer's."""

    name: str
    garment: str  #: "shirt" or "trousers"
    centre: Point  #: where a logo goes: on the chest, the upper back, a thigh or mid-sleeve
    outline: tuple[Point, ...]

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Left, bottom, right and top. No two panels' boxes overlap."""
        u, v = zip(*self.outline, strict=True)
        return min(u), min(v), max(u), max(v)


def side_metres() -> float:
    """The length of cloth that the texture's side stands for."""
    return stored_figure()[1]["side"]


def panels(names: str | Iterable[str] | None = None) -> list[Panel]:
    """All the panels, or those with one of these names or garments."""
    if names is None:
        return list(_all_panels())
    wanted = {names} if isinstance(names, str) else set(names)
    known = sorted({name for panel in _all_panels() for name in (panel.name, panel.garment)})
    for name in wanted:
        check_choice("panel", name, known)
    return [panel for panel in _all_panels() if wanted & {panel.name, panel.garment}]


def panel_mask(resolution: int, names: str | Iterable[str] | None = None, bleed: int = 2) -> Tensor:
    """H x W: the texels of these panels, and `bleed` more all round, which filtering reads."""
    check_at_least(1, resolution=resolution)
    check_at_least(0, bleed=bleed)
    picture = Image.new("1", (resolution, resolution))
    for panel in panels(names):
        corners = [(u * resolution, (1 - v) * resolution) for u, v in panel.outline]
        ImageDraw.Draw(picture).polygon(corners, fill=1)
    return torch.from_numpy(ndimage.maximum_filter(np.array(picture) != 0, 2 * bleed + 1))


def plain_texture(
    resolution: int,
    shirt: Sequence[float] | Tensor = (0.62, 0.2, 0.18),
    trousers: Sequence[float] | Tensor = (0.2, 0.27, 0.42),
) -> Tensor:
    """3 x H x W in two RGB colours, which fill the gaps too, or seams would show from afar."""
    check_at_least(2, resolution=resolution)
    colours = [torch.as_tensor(colour, dtype=torch.float32) for colour in (shirt, trousers)]
    if any(each.shape != (3,) or not each.clamp(0, 1).equal(each) for each in colours):
        raise PatchwashError(f"colours must be 3 numbers from 0 to 1, not {shirt} and {trousers}")
    hem = min(panel.box[1] for panel in panels("shirt"))
    waist = max(panel.box[3] for panel in panels("trousers"))
    shirt_rows = torch.arange(resolution) < round(resolution * (1 - (hem + waist) / 2))
    device = next((each.device for each in colours if not each.is_cpu), shirt_rows.device)
    upper, lower = (each.to(device)[:, None] for each in colours)
    rows = torch.where(shirt_rows.to(device), upper, lower)
    return rows[:, :, None].repeat(1, 1, resolution)


def fill_gaps(textures: Tensor) -> Tensor:
    """... x H x H, with each texel between the panels copied from the nearest one in a panel."""
    sources = _nearest_in_a_panel(textures.shape[-1]).to(textures.device)
    return pick(textures.reshape(-1, sources.numel()), sources).view(textures.shape)


def nearest_marked(marked: Tensor) -> Tensor:
    """For each texel of an H x W mask, the flat index of the nearest that is set."""
    places = ndimage.distance_transform_edt(~marked.cpu().numpy(), None, False, return_indices=True)
    return torch.from_numpy(np.ravel_multi_index(tuple(places), marked.shape)).to(marked.device)


@lru_cache(4)
@torch.inference_mode(False)
def _nearest_in_a_panel(resolution: int) -> Tensor:
    return nearest_marked(panel_mask(resolution, bleed=0))


def save_texture(path: Path, texture: Tensor, recipe: dict[str, Any] | None = None) -> None:
    """A PNG whose stated resolution makes it print at true size. `load_patch` reads the recipe."""
    picture, inches, text = _picture(texture), 1000 * side_metres() / _MM_PER_INCH, PngInfo()
    text.add_itxt("patchwash", json.dumps({"format_version": FORMAT_VERSION, **(recipe or {})}))
    with atomic_path(path) as partial:
        dpi = picture.width / inches, picture.height / inches
        picture.save(partial, "PNG", dpi=dpi, pnginfo=text)


def save_panels(path: Path, texture: Tensor, allowance_mm: float = 15) -> None:
    """A PDF with a page for each panel, at its true size, with a seam allowance and a cut line."""
    from matplotlib.backends.backend_pdf import PdfPages

    check_at_least(0, allowance_mm=allowance_mm)
    picture, file = _picture(texture), io.BytesIO()
    with PdfPages(file) as pages:
        for panel in panels():
            pages.savefig(_page(panel, picture, allowance_mm))
    write_atomically(path, file.getvalue())


def _picture(texture: Tensor) -> Image.Image:
    check_shape("a garment texture", texture, 3, "H", "W")
    check_images(texture[None])
    return to_picture(texture)


def _page(panel: Panel, picture: Image.Image, allowance: float) -> "Figure":
    """All lengths are millimetres, from the page's bottom left corner."""
    from matplotlib.figure import Figure

    side, border = 1000 * side_metres(), allowance + _MARGIN_MM
    origin = side * np.array(panel.box[:2]) - border
    seam = side * np.array(panel.outline) - origin
    width, height = np.ceil(seam.max(0) + border)
    density = max(1, max(picture.size) / side)
    size = round(width * density), round(height * density)
    left, top = origin[0], side - origin[1] - height
    x_scale, y_scale = picture.width / side, picture.height / side
    window = left * x_scale, top * y_scale, (left + width) * x_scale, (top + height) * y_scale
    cloth = np.array(
        picture.transform(size, Image.Transform.EXTENT, window, Image.Resampling.BILINEAR)
    )

    # Nobody sees or trains the texels outside a panel, so its own edge runs on into the allowance.
    outside = Image.new("1", size, 1)
    ImageDraw.Draw(outside).polygon(
        [(x * density, (height - y) * density) for x, y in seam], fill=0
    )
    distance, nearest = ndimage.distance_transform_edt(outside, 1 / density, return_indices=True)
    cloth = cloth[tuple(nearest)]
    cloth[distance > allowance + 3] = 255  # ink goes a little past the cut

    page = Figure((width / _MM_PER_INCH, height / _MM_PER_INCH))
    axes, extent = page.add_axes((0, 0, 1, 1)), (0, width, 0, height)
    axes.imshow(cloth, extent=extent, interpolation="none", aspect="auto")
    for colour, style in ("white", "solid"), ("black", "dashed"):  # shows on any cloth
        line: dict[str, Any] = {"colors": colour, "linestyles": style, "linewidths": 1}
        axes.contour(distance, [allowance + 0.01], extent=extent, origin="upper", **line)
    axes.plot([_MARGIN_MM, _MARGIN_MM + _RULER_MM], [12, 12], "k|-", solid_capstyle="butt")
    note = (
        f"The bar is {_RULER_MM} mm: print at 100%. Cut on the dashes; sew {allowance:g} mm inside."
    )
    axes.text(_MARGIN_MM, 5, note, size=11)
    axes.text(_MARGIN_MM, height - 12, panel.name, size=18)
    axes.set(xlim=(0, width), ylim=(0, height))
    axes.set_axis_off()
    return page


@cache
def _all_panels() -> tuple[Panel, ...]:
    tensors, info = stored_figure()
    return tuple(
        Panel(
            each["name"],
            each["garment"],
            tuple(each["centre"]),
            tuple(map(tuple, tensors["uvs"][each["outline"]].tolist())),
        )
        for each in info["panels"]
    )
