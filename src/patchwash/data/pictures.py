"""Find picture files, and read them as a model should see them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from patchwash.errors import PatchwashError

PICTURE_ENDINGS = {
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
}


def find_pictures(folder: Path) -> list[Path]:
    """Every picture under `folder`, sorted, without hidden files."""
    return sorted(p for p in folder.rglob("[!.]*") if p.suffix.lower() in PICTURE_ENDINGS)


def read_rgb(path: Path) -> np.ndarray:
    """The first frame, upright, as H x W x 3 of uint8, or uint16 for deeper files."""
    try:
        with Image.open(path) as image:
            return np.array(ImageOps.exif_transpose(image).convert("RGB"))
    except OSError as error:
        raise PatchwashError(f"cannot read {path}: {error}") from error
