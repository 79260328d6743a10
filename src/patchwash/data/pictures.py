"""Find picture files, and read them as a model should see them."""

import logging
import os
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchwash.data.formats.picture import Picture
from patchwash.data.kinds import HEAD_BYTES, PICTURES, kind_of_content
from patchwash.errors import PatchwashError, check_extra, lack_of_memory
from patchwash.images import as_float

PICTURE_ENDINGS = {ending for endings in PICTURES.values() for ending in endings}

# Decoders' remarks on odd files name no file, and what matters comes back as an error.
for _decoder in ("imagecodecs", "tifffile"):
    logging.getLogger(_decoder).addHandler(logging.NullHandler())


def find_pictures(folder: Path) -> list[Path]:
    """Every picture under `folder`, sorted, without hidden files and folders."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in PICTURE_ENDINGS)


def open_picture(data: bytes) -> Picture:
    kind = kind_of_content(data[:HEAD_BYTES])
    if kind not in PICTURES:
        raise PatchwashError("not a supported picture")
    if kind == "heif":
        check_extra("heif", "HEIC")
    # Codecs are slow to import, and one is optional, so each loads when its first file comes.
    return getattr(import_module(f"patchwash.data.formats.{kind}"), kind.title())(data)


def read_rgb(path: Path) -> np.ndarray:
    """The first frame, upright, as H x W x 3 of uint8, or uint16 for deeper files."""
    try:
        pixels = next(open_picture(Path(path).read_bytes()).frames()).pixels()
    except Exception as error:  # each decoder has errors of its own
        raise PatchwashError(f"cannot read {path}: {describe_failure(error)}") from error
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def read_image(path: Path) -> Tensor:
    """Any picture as 3 x H x W."""
    return as_float(torch.from_numpy(read_rgb(path).transpose(2, 0, 1).copy()))


def describe_failure(error: Exception) -> str:
    """The cause, in one line, of whatever a damaged file made a decoder raise."""
    if lack := lack_of_memory(error):
        return lack
    cause = " ".join(str(getattr(error, "strerror", None) or error).split())
    if isinstance(error, PatchwashError | OSError):
        return cause
    return f"damaged or unsupported data ({cause or type(error).__name__})"
