"""MNIST-style IDX files."""

import gzip
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchwash.data.listing import Listing
from patchwash.errors import PatchwashError

_NAME = re.compile(r"(.*)(images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class IdxListing(Listing):
    images: np.ndarray  #: N x H x W bytes


def is_idx(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name)) and not path.name.startswith(".") and path.is_file()


def list_idx(chosen: list[Path], training: bool = False) -> IdxListing:
    """The test split of these files, or else their only one. `training` avoids the test split."""
    splits = sorted({(path.parent, _parts(path)[0]) for path in chosen})
    tests = [split for split in splits if re.search("t10k|test", split[1])]
    if training and tests == splits:
        raise PatchwashError(
            f"{splits[0][0]} holds only a test split: name its images file to train on it anyway"
        )
    splits = [split for split in splits if split not in tests] if training else tests or splits
    if len(splits) > 1:
        found = ", ".join(f"{folder / prefix}images" for folder, prefix in splits[:4])
        raise PatchwashError(f"found several sets of IDX files ({found}): name one file")
    folder, prefix = splits[0]
    images_path, labels_path = (_find(folder, prefix, kind) for kind in ("images", "labels"))
    images, labels = _read(images_path, 3), _read(labels_path, 1)
    if len(images) != len(labels) or not images.size:
        raise PatchwashError(
            f"{images_path} holds {len(images)} images and {labels_path.name} holds "
            f"{len(labels)} labels: they are empty, or from different splits"
        )
    return IdxListing(
        names=[f"{prefix}{index:05}" for index in range(len(labels))],
        labels=[str(label) for label in labels.tolist()],
        read=lambda index: np.stack([images[index]] * 3, -1),
        where=lambda index: f"{labels_path}, item {index}",
        channels=1,
        images=images,
    )


def _parts(path: Path) -> list[str]:
    return _NAME.split(path.name.lower())[1:3]


def _find(folder: Path, prefix: str, kind: str) -> Path:
    # Sorting puts a plain file before its .gz twin.
    for path in sorted(folder.iterdir()):
        if is_idx(path) and _parts(path) == [prefix, kind]:
            return path
    raise PatchwashError(f"{folder} has no {prefix}{kind} file: IDX files come in pairs")


def _read(path: Path, dimensions: int) -> np.ndarray:
    try:
        if path.suffix.lower() == ".gz":
            raw = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
        else:
            raw = np.memmap(path, np.uint8, "r")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise PatchwashError(f"cannot read {path}: {error}") from error
    start = 4 + 4 * dimensions
    if len(raw) < start or raw[:4].tolist() != [0, 0, 8, dimensions]:
        raise PatchwashError(f"{path} is not a {dimensions}-dimensional IDX file of bytes")
    shape = raw[4:start].view(">u4").tolist()
    if len(raw) - start != math.prod(shape):
        raise PatchwashError(
            f"{path} should hold {math.prod(shape)} values but holds {len(raw) - start}: "
            "the download may be incomplete"
        )
    return raw[start:].reshape(shape)
