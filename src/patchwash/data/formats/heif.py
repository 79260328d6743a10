"""HEIC and HEIF, through the optional pillow-heif."""

from collections.abc import Iterator
from io import BytesIO

import numpy as np
import pillow_heif

from patchwash.data.formats import metadata
from patchwash.data.formats.boxes import check_boxes, find_boxes
from patchwash.data.formats.picture import Picture
from patchwash.data.frame import Frame, as_stored, check_size
from patchwash.errors import PatchwashError

_TILE = 1024  # x265 needs gigabytes for a large picture in one piece


class Heif(Picture):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        check_boxes(BytesIO(data))
        if any(find_boxes(BytesIO(data), b"moov")):
            raise PatchwashError("HEIF image sequences are not supported")
        self.file = pillow_heif.open_heif(data, convert_hdr_to_8bit=False)
        for image in self.file:
            check_size(*image.size)
        self.order = sorted(range(len(self.file)), key=lambda i: i != self.file.primary_index)

    def frames(self) -> Iterator[Frame]:
        for index in self.order:
            # A file of its own lets go of the decoder's copy. It comes out upright, on 16 bits
            # if it is deep.
            image = pillow_heif.open_heif(self.data, convert_hdr_to_8bit=False)[index]
            frame = Frame(np.array(image)[:, : image.size[0]])
            del image
            yield frame

    def encode(self, frames: list[Frame]) -> bytes:
        file = pillow_heif.HeifFile()
        for index, original in enumerate(self.file):
            info = original.info | {"thumbnails": [], "depth_images": [], "tiling": None}
            info["exif"] = metadata.scrub_exif(info["exif"] or b"") or None
            info["xmp"] = metadata.scrub_xmp(info.get("xmp", b"")) or None
            info["metadata"] = [item for item in info["metadata"] if item["type"] == "iptc"]
            # The encoder records the orientation that the metadata names.
            orientation = pillow_heif.set_orientation(dict(info)) or 1
            samples = as_stored(frames[self.order.index(index)].samples, orientation)
            size = samples.shape[1::-1]
            file.add_frombytes(original.mode, size, samples.data.cast("B")).info = info
        nclx = self.file.info.get("nclx_profile") or {}
        output = BytesIO()
        file.save(
            output,
            # The identity matrix is what lossless files use.
            quality=-1 if nclx.get("matrix_coefficients") == 0 else self.lossy_quality(frames) - 15,
            chroma=max(image.info.get("chroma", 420) for image in self.file),
            tile_size=_TILE if max(self.file.size) > 2 * _TILE else 0,
            enc_params={"preset": "veryfast"},
        )
        return output.getvalue()
