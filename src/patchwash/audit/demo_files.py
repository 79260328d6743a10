"""The demo's pictures carry a mark, so that a later demo may replace them and nothing else."""

import hashlib
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from patchwash.data.atomic import atomic_path

_KEY = "patchwash demo"
_LONGEST_SIDE = 4096  # no picture of ours is longer, so such a one is not decoded


def save_marked(picture: Image.Image, path: Path) -> None:
    text = PngInfo()
    text.add_text(_KEY, _mark(picture))
    with atomic_path(path) as partial:
        picture.save(partial, "PNG", pnginfo=text)


def is_marked(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with PngImageFile(path) as picture:
            small = max(picture.size) <= _LONGEST_SIDE
            return small and _KEY in picture.info and picture.info[_KEY] == _mark(picture)
    except (OSError, SyntaxError, ValueError):  # Pillow's ways to say that it is no whole PNG
        return False


def _mark(picture: Image.Image) -> str:
    """Of the pixels, because an editor may keep the text of a picture that a user has changed."""
    return hashlib.sha256(picture.tobytes()).hexdigest()
