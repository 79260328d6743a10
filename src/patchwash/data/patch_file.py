"""A patch as a PNG that carries its recipe, and as a PDF to print."""

import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from patchwash.data.atomic import atomic_path, write_atomically
from patchwash.data.pictures import describe_failure, find_pictures, read_rgb
from patchwash.data.stamp import damaged, parse_stamp
from patchwash.errors import PatchwashError
from patchwash.images import as_float, to_picture

FORMAT_VERSION = 1
_MM_PER_INCH = 25.4
_MARGIN_MM = 10


@dataclass(frozen=True)
class StoredPatch:
    name: str
    colours: Tensor  #: 3 x h x w
    outline: Tensor  #: h x w
    recipe: dict[str, Any]

    @property
    def target(self) -> int | None:
        return self.recipe.get("target")


def save_patch(path: Path, colours: Tensor, outline: Tensor, recipe: dict[str, Any]) -> None:
    text = PngInfo()
    text.add_itxt("patchwash", json.dumps({"format_version": FORMAT_VERSION, **recipe}))
    with atomic_path(path) as partial:
        _with_outline(colours, outline).save(partial, "PNG", pnginfo=text)


def load_patch(path: Path) -> StoredPatch:
    """Any picture. Its alpha is its shape; a name such as `954_banana.png` gives its target."""
    colours = as_float(torch.from_numpy(np.ascontiguousarray(read_rgb(path))).permute(2, 0, 1))
    outline, named = torch.ones(colours.shape[1:]), re.match(r"(\d+)_[^\W\d]", path.stem)
    recipe = {"target": int(named[1])} if named else {}
    try:
        with Image.open(path) as picture:
            stamp = picture.info.get("patchwash")
            if picture.has_transparency_data:
                alpha = ImageOps.exif_transpose(picture).convert("RGBA").getchannel("A")
                outline = torch.from_numpy(np.array(alpha)) / 255
    except Exception as error:  # each decoder has errors of its own
        raise PatchwashError(f"cannot read {path}: {describe_failure(error)}") from error
    if stamp is not None:
        recipe = parse_stamp(stamp, path, FORMAT_VERSION)
    if not isinstance(recipe.get("target"), int | None):
        raise damaged(path)
    if not outline.any():
        raise PatchwashError(f"{path} is wholly transparent")
    return StoredPatch(path.stem, colours, outline, recipe)


def load_patches(path: Path) -> list[StoredPatch]:
    """One picture, or those in a folder. An attack's example images there are not patches."""
    paths = [path]
    if path.is_dir():
        examples = {each.with_name("images") for each in path.rglob("results.json")}
        paths = [each for each in find_pictures(path) if each.parent not in examples]
    if not paths:
        raise PatchwashError(f"found no patches in {path}")
    return [load_patch(each) for each in paths]


def save_printable(path: Path, patches: Tensor, outline: Tensor, size_mm: float) -> None:
    """One page for each of K x C x h x w patches, whose long side prints at `size_mm`."""
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    height, width = (size_mm * side / max(outline.shape) for side in outline.shape)
    page_width, page_height = max(width, 80) + 2 * _MARGIN_MM, height + 3 * _MARGIN_MM
    file = io.BytesIO()
    with PdfPages(file) as pages:
        for colours in patches:
            page = Figure((page_width / _MM_PER_INCH, page_height / _MM_PER_INCH))
            left, bottom = _MARGIN_MM / page_width, 2 * _MARGIN_MM / page_height
            axes = page.add_axes((left, bottom, width / page_width, height / page_height))
            axes.imshow(_with_outline(colours, outline), interpolation="none", aspect="auto")
            axes.set_axis_off()
            note = f"{width:g} x {height:g} mm. Print at 100%, not fitted to the page."
            page.text(left, bottom / 2, note, size=8)
            pages.savefig(page)
    write_atomically(path, file.getvalue())


def _with_outline(colours: Tensor, outline: Tensor) -> Image.Image:
    picture = to_picture(colours.expand(3, -1, -1))
    if not outline.eq(1).all():
        picture.putalpha(to_picture(outline[None]))
    return picture
