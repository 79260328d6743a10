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
# EMNIST's largest file has 700,000 images, in 550 MB.
_MOST_UNPACKED, _MOST_PACKED_IMAGES = 2**30, 2**22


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
    if len(images) != len(labels):
        raise PatchwashError(
            f"{images_path} holds {len(images)} images and {labels_path.name} holds "
            f"{len(labels)} labels: they may be from different splits"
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
    packed, start = path.suffix.lower() == ".gz", 4 + 4 * dimensions
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            head = file.read(start)
            if len(head) < start or head[:4] != bytes([0, 0, 8, dimensions]):
                raise PatchwashError(f"{path} is not a {dimensions}-dimensional IDX file of bytes")
            shape = np.frombuffer(head[4:], ">u4").tolist()
            if not (count := math.prod(shape)):
                raise PatchwashError(f"{path} is empty")
            if packed and (count > _MOST_UNPACKED or shape[0] > _MOST_PACKED_IMAGES):
                raise PatchwashError(
                    f"{path} declares {count} values, too many to unpack in memory: gunzip it"
                )
            if packed:  # one more than declared shows a surplus, without unpacking it all
                values = np.frombuffer(file.read(count + 1), np.uint8)
            else:
                values = np.memmap(path, np.uint8, "r")[start:]
    except (OSError, EOFError, zlib.error) as error:
        raise PatchwashError(f"cannot read {path}: {error}") from error
    if len(values) != count:
        found = "more" if len(values) > count else f"{len(values)}: the download may be incomplete"
        raise PatchwashError(f"{path} should hold {count} values but holds {found}")
    return values.reshape(shape)
