"""Metadata without the previews in it, which would still show the patch."""

import re
import struct
from io import BytesIO

from patchwash.data.formats.directories import Directory, Entry, Layout
from patchwash.errors import PatchwashError

EXIF_PREFIX = b"Exif\0\0"
# Offsets of old-style JPEG previews, SubIFDs, MakerNote, DNG's private data and Photoshop's layers.
_PREVIEW_TAGS = {513, 514, 330, 37500, 50740, 37724}
_PREVIEW_RESOURCES = {1033, 1036, 1058, 1059}  # Photoshop's thumbnails and its copies of EXIF
_XMP_PREVIEWS = re.compile(
    rb"<((?:xmp|xap):Thumbnails|Container:Directory)\b(?:[^<]++|<(?!/?\1\b))*+</\1>"
    rb"""|(?<=[>"'])\s*(?:/9j/|iVBORw0K)[^<"']*"""  # JPEG or PNG as base64
    # These announce a video, a gain map or more XMP, all of which are dropped.
    rb"""|\s(?:G?Camera:M(?:otionPhoto|icroVideo)|hdrgm:|xmpNote:HasExtendedXMP)\w*="[^"]*\""""
)


def read_orientation(exif: bytes | None, xmp: bytes | None = None) -> int:
    """EXIF's orientation, or else XMP's, as Pillow has it. Damaged EXIF has none."""
    if exif:
        exif = exif.removeprefix(EXIF_PREFIX)
        try:
            layout = Layout(exif)
            type, value = layout.read(exif, nested=set())[274]
            assert isinstance(value, bytes)
            return struct.unpack_from(layout.order + ("I" if type == 4 else "H"), value)[0]
        except (PatchwashError, struct.error, KeyError):
            pass
    found = re.search(rb'tiff:Orientation(?:="|>)(\d)', xmp or b"")
    return int(found[1]) if found else 1


def scrub_exif(exif: bytes) -> bytes:
    """Only the first directory and those under it. The second one is the thumbnail."""
    tags = exif.removeprefix(EXIF_PREFIX)
    try:
        layout = Layout(tags)
        directory = layout.read(tags)
    except (PatchwashError, struct.error):
        return b""  # nobody can read it, and it may hold a thumbnail
    file = BytesIO(tags[: 2 * layout.first_link])
    layout.append(file, scrub_tags(directory), layout.first_link)
    return exif[: len(exif) - len(tags)] + file.getvalue()


def scrub_tags(directory: Directory) -> Directory:
    kept = {}
    for tag, (type, value) in directory.items():
        if isinstance(value, dict):
            value = scrub_tags(value)
        elif tag in (700, 34377):
            value = scrub_xmp(value) if tag == 700 else scrub_photoshop(value)
        elif value.startswith(b"\xff\xd8\xff"):  # a maker's own preview tag
            continue
        if value and tag not in _PREVIEW_TAGS:
            kept[tag] = Entry(type, value)
    return kept


def scrub_xmp(xmp: bytes) -> bytes:
    return _XMP_PREVIEWS.sub(b"", xmp)


def scrub_photoshop(resources: bytes) -> bytes:
    """Photoshop's image resources, which is where IPTC lives."""
    kept, start = [], 0
    while resources.startswith(b"8BIM", start) and start + 12 <= len(resources):
        number, name_length = struct.unpack_from(">HB", resources, start + 4)
        body = start + 12 + name_length // 2 * 2
        size = int.from_bytes(resources[body - 4 : body])
        content = resources[body : body + size]
        if number not in _PREVIEW_RESOURCES:
            content = scrub_xmp(content) if number == 1060 else content
            head = resources[start : body - 4] + len(content).to_bytes(4)
            kept.append(head + content + bytes(len(content) % 2))
        start = body + size + size % 2
    return b"".join(kept)
