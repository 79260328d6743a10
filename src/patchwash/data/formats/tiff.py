"""TIFF: tifffile codes the pages, and each gets its original's tags back."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from patchwash.data.formats.directories import Layout
from patchwash.data.formats.metadata import scrub_tags
from patchwash.data.formats.picture import Picture
from patchwash.data.frame import TRUNCATED, Frame, check_size
from patchwash.errors import PatchwashError

_COLOURS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "YCBCR": 3, "SEPARATED": 4}
_LOSSLESS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD")
# The tags that say how the samples are coded, which come from the new page.
_CODING = {256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 288, 289, 292, 293, 317, 339, 347}
_CODING |= {*range(322, 326), *range(512, 522), 400, 529, 530, 531, 532}
_DNG, _LAYERS = 50706, 37724
_MOST_BANDS = 8  # colour, with alpha or spot channels


class Tiff(Picture):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.source = BytesIO(data)
        self.file = tifffile.TiffFile(self.source, is_lsm=False, is_ndpi=False, is_scanimage=False)
        pages: list[Any] = list(self.file.pages)
        self.layout = Layout(data)
        # tifffile only logs a chain of pages that leads out of the file.
        link = self.file.pages.next_page_offset
        if (
            not pages
            or not link
            or data[link:][: self.layout.offset.size] != self.layout.offset.pack(0)
        ):
            raise PatchwashError(TRUNCATED)
        if self.file.is_imagej and self.file.series[0].is_truncated:
            raise PatchwashError("TIFF stacks that list only their first page are not supported")
        self.pages = [page for page in pages if not page.is_reduced] or pages
        for page in pages:
            ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
            if max(ends, default=len(data) + 1) > len(data):
                raise PatchwashError(TRUNCATED)
            if _DNG in page.tags:
                raise PatchwashError("camera raw files are not supported: develop it first")
        for page in self.pages:
            check_size(page.imagewidth, page.imagelength)
            check_size(page.tilewidth, page.tilelength * page.tiledepth)
            _check_supported(page)

    def frames(self) -> Iterator[Frame]:
        for page in self.pages:
            # Planes x depth x H x W x samples, with the samples on either the first or last axis.
            stored = page.asarray(squeeze=False, maxworkers=1).reshape(page.shaped)[:, 0]
            samples = stored[0] if len(stored) == 1 else np.moveaxis(stored[..., 0], 0, 2)
            palette = None
            if page.photometric == PHOTOMETRIC.PALETTE:
                colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
                palette = np.pad(colours, ((0, 0), (0, 1))).astype(np.uint8)
            yield Frame(
                samples.view(np.uint8) if samples.dtype == bool else samples,
                orientation=int(page.tags.valueof(274, 1)),
                colours=_COLOURS[page.photometric.name],
                bits=page.bitspersample,
                palette=palette,
                inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            )

    def encode(self, frames: list[Frame]) -> bytes:
        if any(_LAYERS in page.tags for page in self.pages):
            raise PatchwashError("its Photoshop layers would keep the patch: flatten it first")
        originals = [scrub_tags(self.layout.read(self.data, page.offset)) for page in self.pages]
        colormaps = [page.colormap for page in self.pages]
        # Uncompressed, the old file is as large as the samples and as the new file.
        self.source.close()
        del self.data
        output, order = BytesIO(), self.file.byteorder
        with tifffile.TiffWriter(output, byteorder=order, bigtiff=self.file.is_bigtiff) as writer:
            for page, frame, colormap in zip(self.pages, frames, colormaps, strict=True):
                _write_page(writer, page, frame, colormap)
        output.seek(0)
        offsets = [page.offset for page in tifffile.TiffFile(output).pages]
        codings = [self.layout.read(output.getvalue(), offset) for offset in offsets]
        link = self.layout.first_link
        for tags, coding in zip(originals, codings, strict=True):
            tags = {tag: entry for tag, entry in tags.items() if tag not in _CODING}
            tags |= {tag: entry for tag, entry in coding.items() if tag in _CODING}
            _, link = self.layout.append(output, tags, link)
        return output.getvalue()


def _check_supported(page: Any) -> None:
    model = getattr(page.photometric, "name", str(page.photometric))
    if page.sampleformat != 1 or page.bitspersample not in range(1, 17):
        raise PatchwashError("only TIFF of unsigned samples of up to 16 bits is supported")
    # Only the JPEG decoder turns YCbCr into RGB.
    if model not in _COLOURS or (model == "YCBCR" and page.compression not in (6, 7)):
        raise PatchwashError(f"TIFF in the colour model {model} is not supported")
    if page.imagedepth > 1 or not 0 <= page.samplesperpixel - _COLOURS[model] <= 1 + len(
        page.extrasamples
    ):
        raise PatchwashError("TIFF volumes and TIFF of unnamed channels are not supported")
    if page.samplesperpixel > (2 if _COLOURS[model] == 1 else _MOST_BANDS):
        raise PatchwashError(f"TIFF of {page.samplesperpixel} separate bands is not supported")


def _write_page(writer: tifffile.TiffWriter, page: Any, frame: Frame, colormap: Any) -> None:
    samples, bits = frame.samples, page.bitspersample
    channels = samples.shape[2]
    options: dict[str, Any] = {"compression": COMPRESSION.ADOBE_DEFLATE}
    if bits not in (1, 8, 16):
        options = {"bitspersample": bits}  # tifffile cannot compress these
    elif page.compression.name in _LOSSLESS:
        options = {"compression": page.compression, "predictor": page.predictor == 2}
    elif page.compression == COMPRESSION.JPEG and bits == 8 and channels in (1, 3):
        options = {"compression": page.compression, "compressionargs": {"level": 95}}
        if channels == 3:
            options["subsampling"] = page.subsampling or (1, 1)
    samples = samples if channels > 1 else samples[:, :, 0]
    writer.write(
        samples.view(bool) if bits == 1 else samples,
        photometric="rgb" if page.photometric == PHOTOMETRIC.YCBCR else page.photometric,
        planarconfig="contig" if channels > 1 else None,
        extrasamples=[0] * (channels - frame.colours),
        colormap=colormap if frame.palette is not None else None,
        metadata=None,
        # ImageJ's readers expect an uncompressed stack's pixels in one run.
        contiguous=page.parent.is_imagej and page.compression == COMPRESSION.NONE,
        maxworkers=1,
        **options,
    )
