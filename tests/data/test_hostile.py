"""Bombs and seeded mutations: a small file is read, or refused with a PatchwashError."""

import os
import struct
import tracemalloc
import zlib
from contextlib import suppress
from io import BytesIO

import av
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from patchwash import Cleaner
from patchwash.clean import files
from patchwash.clean.learned import KIND
from patchwash.clean.locator_net import LocatorNet
from patchwash.clean.plan import Job
from patchwash.clean.receipts import read_receipt, receipt_path, write_receipt
from patchwash.clean.weights_file import save_weights
from patchwash.data.formats.metadata import scrub_exif, scrub_xmp
from patchwash.data.kinds import KIND_OF_ENDING
from patchwash.data.patch_file import load_patch, save_patch
from patchwash.data.pictures import open_picture, read_rgb
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError

ROUNDS = int(os.environ.get("PATCHWASH_FUZZ_ROUNDS", 16))
HUGE = (b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4), b"\0\0\x40\0")


def mutations(data, count=ROUNDS):
    random = np.random.default_rng(zlib.crc32(data[:16]))
    for number in range(count):
        at = int(random.integers(min(len(data), 400) if number % 8 < 4 else len(data)))
        other = int(random.integers(len(data)))
        yield (
            data[:at] + bytes([data[at] ^ 1 << number // 4 % 8]) + data[at + 1 :],
            data[:at] + HUGE[number % 5] + data[at + 4 :],
            data[:at] + data[other : other + 40] + data[at:],
            data[:at] + data[other:] if number % 3 else data[:at],
        )[number % 4]


def saved(format, frames=1, **options):
    pixels = np.full((48, 64, 3), 120, np.uint8)
    pixels[8:24, 16:32] = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
    image, file, exif = Image.fromarray(pixels), BytesIO(), Image.Exif()
    exif[274] = 6
    if frames > 1:
        options |= {"save_all": True, "append_images": [image.rotate(180)] * (frames - 1)}
    if format == "HEIF":
        pillow_heif.from_pillow(image).save(file)
    else:
        image.save(file, format, exif=exif.tobytes(), **options)
    return file.getvalue()


def video(ending, codec, size=None):
    file = BytesIO()
    with av.open(file, "w", format=KIND_OF_ENDING[ending]) as container:
        image = Image.open(BytesIO(saved("PNG")))
        width, height = size or image.size
        stream = container.add_stream(codec, 25, width=width, height=height)
        stream.cctx.pix_fmt = "rgb24" if size else "yuv420p"
        if size:  # the header alone states it
            packet = av.Packet(saved("PNG"))
            packet.stream, packet.pts, packet.dts = stream, 0, 0
            container.mux(packet)
        for frame in () if size else [*(av.VideoFrame.from_image(image) for _ in range(3)), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


@pytest.fixture
def clean(tmp_path):
    cleaner = files.FileCleaner({"method": "tvr", "filler": "black"})

    def run(data, kind="png"):
        (source := tmp_path / "in").write_bytes(data)
        report = cleaner(Job(source, output := tmp_path / "out", kind))
        assert output.exists() != bool(report.error) and not list(tmp_path.glob("*.partial"))
        output.unlink(missing_ok=True)
        return report

    return run


STILL = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP")
MOVING = ("MPO", "PNG", "GIF", "WEBP", "AVIF", "TIFF")
CODECS = {".mp4": "mpeg4", ".mkv": "ffv1", ".avi": "mpeg4", ".ts": "mpeg2video", ".flv": "flv"}
CODECS |= {".wmv": "wmv2", ".mpg": "mpeg2video"}


@pytest.mark.parametrize("sample", [*((f, 1) for f in STILL), *((f, 2) for f in MOVING), *CODECS])
def test_a_mutated_file_is_written_whole_or_refused_in_a_line(clean, capfd, sample):
    data = video(sample, CODECS[sample]) if sample in CODECS else saved(*sample)
    kind = KIND_OF_ENDING.get(sample, "png")
    assert clean(data, kind).frames_cleaned
    capfd.readouterr()
    errors = [clean(each, kind).error or "" for each in mutations(data)]
    assert any(errors) and not any("\n" in each or "memory" in each for each in errors)
    assert capfd.readouterr() == ("", "")


def test_a_changed_tensor_file_never_loads_as_something_else(tmp_path):
    tensors, info = {"a": torch.arange(300.0), "b": torch.ones(1, 2)[:, 0]}, {"threshold": 1.5}
    save_tensors(path := tmp_path / "file", "things", tensors, info)
    assert load_tensors(path, "things")[1] == info
    for data in mutations(path.read_bytes(), 20 * ROUNDS):
        path.unlink(), path.write_bytes(data)
        with suppress(PatchwashError):
            torch.testing.assert_close(load_tensors(path, "things"), (tensors, info))


def test_a_changed_receipt_is_no_receipt(tmp_path):
    write_receipt(output := tmp_path / "a.png", "key", ["hash"], {"frames": 12})
    whole = read_receipt(output, "key")
    assert whole["figures"] == {"frames": 12} and not read_receipt(output, "other")
    for data in [*mutations(receipt_path(output).read_bytes(), 10 * ROUNDS), b"[" * 9999, b"[1]"]:
        receipt_path(output).write_bytes(data)
        assert read_receipt(output, "key") in (None, whole)


def test_a_damaged_patch_is_refused(tmp_path):
    save_patch(path := tmp_path / "a.png", torch.rand(3, 8, 8), torch.eye(8), {"target": 3})
    for data in mutations(path.read_bytes(), 4 * ROUNDS):
        path.write_bytes(data)
        with suppress(PatchwashError):
            assert load_patch(path).target == 3
    for recipe in ("[]", "[" * 9999, '{"format_version": 1, "target": "x"}', " " * (2 << 20)):
        (text := PngImagePlugin.PngInfo()).add_itxt("patchwash", recipe, zip=True)
        path.write_bytes(saved("PNG", pnginfo=text))
        with pytest.raises(PatchwashError, match=r"a\.png"):
            load_patch(path)


@pytest.mark.parametrize("fault", ["threshold", "running_var"])
def test_a_locator_that_could_find_nothing_is_refused(tmp_path, fault):
    net = LocatorNet()
    net.stem[1].running_var.fill_(-1 if fault == "running_var" else 1)
    save_weights(net, tmp_path / "net", KIND, {"threshold": np.nan if fault == "threshold" else 1})
    with pytest.raises(PatchwashError, match="NaN"):
        Cleaner(weights=tmp_path / "net")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_frame_with_a_pixel_that_is_no_number_is_refused(value):
    frame = np.zeros((8, 8, 3), np.float32)
    frame[3, 3, 1] = value
    with pytest.raises(PatchwashError, match="NaN or infinite"):
        next(Cleaner("tvr").stream([frame]))


def directory(tags):
    entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    return b"II*\0\x08\0\0\0" + len(tags).to_bytes(2, "little") + entries + bytes(4)


def test_tags_that_overlap_or_nest_cost_no_more_than_their_file():
    overlapping = directory([(1000 + tag, 7, 36000, 8) for tag in range(3000)])
    nesting = directory([(tag, 4, 1, 8) for tag in (34665, 34853, 40965) * 300])
    tracemalloc.start()
    assert scrub_exif(overlapping) == b"" and len(scrub_exif(nesting)) < len(nesting)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_xmp_that_never_closes_is_read_once():
    endless = b"<xmp:Thumbnails>" * 100_000  # a search from each to the end would take minutes
    assert scrub_xmp(endless + b"<a>b</a></xmp:Thumbnails>") == endless[:-16]


def test_bombs_are_refused(clean, monkeypatch):
    monkeypatch.setattr("patchwash.data.formats.png._MAX_TEXT", 1 << 20)
    text = PngImagePlugin.PngInfo()
    for _ in range(3):
        text.add_itxt("XML:com.adobe.xmp", "a" * 500_000, zip=True)
    assert "text unpacks" in clean(saved("PNG", pnginfo=text)).error

    jpeg = saved("JPEG", progressive=True)
    assert (
        "500 scans"
        in clean(jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 500 + jpeg[-2:]).error
    )

    mpo = bytearray(saved("MPO", 5))
    entries, first_end = mpo.index(b"MPF\0") + 54, mpo.index(b"\xff\xd9\xff\xd8") + 2
    mpo[entries + 32 : entries + 80] = mpo[entries + 16 : entries + 32] * 3
    assert "many times" in clean(bytes(mpo[: mpo.index(b"\xff\xd9", first_end) + 2])).error

    tifffile.imwrite(file := BytesIO(), np.zeros((16, 16), np.uint8), tile=(16, 16))
    tiles = file.getvalue()
    for tag in (322, 323):
        tiles = tiles.replace(*(struct.pack("<HHII", tag, 4, 1, side) for side in (16, 1 << 16)))
    assert "120 megapixels" in clean(tiles).error
    tifffile.imwrite(
        file := BytesIO(), np.zeros((4, 4, 99), np.uint8), photometric=2, planarconfig=1
    )
    assert "99 separate bands" in clean(file.getvalue()).error

    webp = bytearray(saved("WEBP"))
    webp[24:30] = (16000).to_bytes(3, "little") * 2
    assert "120 megapixels" in clean(bytes(webp)).error
    for format in ("AVIF", "HEIF"):
        data = bytearray(saved(format))
        struct.pack_into(">II", data, data.index(b"ispe") + 8, 12000, 12000)
        assert clean(bytes(data)).error
    assert "40 megapixels" in clean(video(".avi", "rawvideo", (8000, 6000)), "avi").error

    gif, apng, webp = (bytearray(saved(format, 2)) for format in ("GIF", "PNG", "WEBP"))
    struct.pack_into("<HH", gif, 6, 8000, 6000)
    struct.pack_into(">II", apng, 16, 8000, 6000)
    struct.pack_into(">I", apng, 29, zlib.crc32(apng[12:29]))
    webp[24:30] = (7000).to_bytes(3, "little") * 2
    assert all("40 megapixels" in clean(bytes(each)).error for each in (gif, apng, webp))

    monkeypatch.setattr(files, "MAX_BYTES_HELD", 30_000)
    assert not clean(saved("TIFF", 2)).error and "frames together" in clean(saved("TIFF", 3)).error


def photo_as_jpeg(**options):
    from skimage import data

    Image.fromarray(data.chelsea()).save(file := BytesIO(), "JPEG", quality=90, **options)
    return file.getvalue()


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_a_hole_in_a_jpeg_is_an_error_wherever_it_lies(options):
    data = photo_as_jpeg(**options)
    for at in range(1000, len(data) - 1000, 700):
        with pytest.raises(PatchwashError, match="damaged"):
            next(open_picture(data[:at] + bytes(512) + data[at + 512 :]).frames())


def test_picture_data_that_the_decoder_leaves_over_is_an_error():
    data = photo_as_jpeg()
    with pytest.raises(PatchwashError, match="damaged"):
        next(open_picture(data[:9000] + data[8000:]).frames())


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_the_zeros_of_a_flat_jpeg_are_no_hole(tmp_path, mode, options):
    page = Image.new(mode, (900, 900), "white")
    page.paste("black", (400, 700, 450, 730))
    page.save(path := tmp_path / "page.jpg", optimize=True, **options)
    assert bytes(256) in path.read_bytes()
    assert np.array_equal(read_rgb(path), Image.open(path).convert("RGB"))


def test_an_interlaced_png_is_read_in_silence(tmp_path, caplog):
    header = struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 1)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"\0\7"), b"IEND")
    body = b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert read_rgb(tmp_path / "a.png").tolist() == [[[7] * 3]] and not caplog.records
