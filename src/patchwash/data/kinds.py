"""Tell what a file holds from its first bytes. Endings only say what it was meant to hold."""

import re
from pathlib import Path

from patchwash.errors import PatchwashError

HEAD_BYTES = 400
PICTURES = {
    "jpeg": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "png": (".png", ".apng"),
    "webp": (".webp",),
    "avif": (".avif",),
    "heif": (".heic", ".heif", ".hif"),
    "tiff": (".tif", ".tiff"),
    "bmp": (".bmp",),
    "gif": (".gif",),
}
# Named as FFmpeg's muxers are.
VIDEOS = {
    "mp4": (".mp4", ".m4v"),
    "3gp": (".3gp",),
    "mov": (".mov",),
    "webm": (".webm",),
    "matroska": (".mkv",),
    "avi": (".avi",),
    "mpegts": (".ts", ".mts", ".m2ts"),
    "vob": (".mpg", ".mpeg", ".vob"),
    "flv": (".flv",),
    "asf": (".wmv", ".asf"),
    "ogg": (".ogv",),
}
KIND_OF_ENDING = {e: kind for kind, endings in (PICTURES | VIDEOS).items() for e in endings}

# Camera raw files look like TIFF or MP4 inside, and sound files like video.
_RAW = re.compile(r"\.(3fr|arw|cr[23w]|dng|erf|iiq|mrw|nef|nrw|orf|pef|raf|raw|rw2|sr[2fw]|x3f)")
_SOUND = re.compile(r"\.(m4[abpr]|mka|og[ag]|opus|weba|wma)")
_UNSUPPORTED = re.compile(
    r"\.(dcm|dds|exr|hdr|ico|j2[ck]|jp[2fx]|jx[lr]|p[abfgnp]m|pcx|ps[bd]|qoi|tga|xcf"
    r"|dv|h?26[45]|hevc|ivf|m2v|m3u8|mjpe?g|mpd|mxf|rm(vb)?|y4m)"
)
_SIGNATURES = {
    kind: re.compile(pattern, re.DOTALL)
    for kind, pattern in {
        "jpeg": rb"\xff\xd8\xff",
        "png": rb"\x89PNG\r\n\x1a\n",
        "webp": rb"RIFF....WEBP",
        "avif": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
        "heif": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
        "tiff": rb"II[*+]\0|MM\0[*+]",
        "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        "gif": rb"GIF8[79]a",
        "mov": rb"....ftypqt  |\0...(moov|mdat|wide|free)",
        "3gp": rb"....ftyp3g",
        "mp4": rb"....ftyp",
        "webm": rb"\x1a\x45\xdf\xa3.{,40}webm",
        "matroska": rb"\x1a\x45\xdf\xa3",
        "avi": rb"RIFF....AVI ",
        "mpegts": rb"G[\0-\x1f\x40][\0-\x1f].{185}G.{187}G|....G[\0\x40][\0-\x1f].{189}G.{191}G",
        "vob": rb"\0\0\x01\xba",
        "flv": rb"FLV\x01",
        "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        "ogg": rb"OggS.*theora",
    }.items()
}


def kind_of_content(head: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if start.match(head)), None)


def kind_of_name(path: Path) -> str | None:
    """The format that an ending promises. For one that is not supported, the ending itself."""
    ending = path.suffix.lower()
    if _RAW.fullmatch(ending) or _UNSUPPORTED.fullmatch(ending):
        return ending
    return KIND_OF_ENDING.get(ending)


def kind_of_file(path: Path) -> str | None:
    """A key of PICTURES or VIDEOS, or None for a file that is not meant to be either."""
    ending = path.suffix.lower()
    # macOS leaves a `._name` file of attributes beside each file on a foreign disk.
    if path.name.startswith("._"):
        return None
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    kind = kind_of_content(head)
    if _RAW.fullmatch(ending) and kind in (None, "tiff", "mp4"):
        raise PatchwashError("camera raw files are not supported: develop it first")
    if _SOUND.fullmatch(ending) and kind in ("mp4", "3gp", "matroska", "webm", "asf"):
        return None
    if kind:
        return kind
    if _UNSUPPORTED.fullmatch(ending):
        raise PatchwashError(f"{ending} files are not supported: convert it first")
    if ending in KIND_OF_ENDING and ending not in (".ts", ".mts"):  # TypeScript has these too
        raise PatchwashError("not a supported picture or video" if head else "the file is empty")
    return None
