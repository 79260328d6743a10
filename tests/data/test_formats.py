"""Paint a known box into each format, and read the result with another decoder."""

import base64
import struct
import zlib
from io import BytesIO

import av
import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, GifImagePlugin, Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin

from patchwash.data.pictures import find_pictures, open_picture, read_rgb
from patchwash.errors import PatchwashError

BOX = np.s_[8:24, 16:32]
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def photo(seed=0):
    coarse = np.random.default_rng(seed).integers(130, 230, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((64, 48), Image.Resampling.BICUBIC)


def saved(image, format, **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def repaint(data, box=BOX, only=None):
    """The file with the upright box painted black."""
    picture = open_picture(data)
    frames = list(picture.frames())
    for number, frame in enumerate(frames):
        if only in (None, number):
            pixels = frame.pixels()
            mask = np.zeros(pixels.shape[:2], np.uint8)
            pixels[box], mask[box] = 0, 255
            frame.paint(pixels, mask)
    return picture.encode(frames)


def shown(data):
    """Every frame as Pillow displays it, in RGBA."""
    if data[4:8] == b"ftyp" and b"avi" not in data[8:12]:
        images = [image.to_pillow() for image in pillow_heif.open_heif(data)]
    else:
        images = [ImageOps.exif_transpose(i) for i in ImageSequence.Iterator(opened(data))]
    images = [Image.fromarray(np.array(i) >> 8) if "16" in i.mode else i for i in images]
    return [np.array(image.convert("RGBA")).astype(int) for image in images]


def opened(data):
    return Image.open(BytesIO(data))


def outside(array, box=BOX):
    keep = np.ones(array.shape[:2], bool)
    keep[box] = False
    return array[keep]


def check_painted(before, after, error=0.0, dark=True):
    for old, new in zip(shown(before), shown(after), strict=True):
        assert np.abs(outside(new - old)).mean() <= error
        assert np.abs(new - old)[:, :, 3].mean() <= error
        assert not dark or new[BOX][4:-4, 4:-4, :3].mean() < 12


def with_alpha(image):
    image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda v: max(0, v - 90)))
    return image


def with_black(image, colours):
    image.putpixel((0, 0), (0, 0, 0))
    palette = Image.new("P", (1, 1))
    palette.putpalette([0, 0, 0, *photo().quantize(colours - 1).getpalette()])
    return image.quantize(palette=palette)


LOSSLESS = {
    "png": lambda: saved(photo(), "PNG"),
    "png alpha": lambda: saved(with_alpha(photo()), "PNG"),
    "png grey alpha": lambda: saved(with_alpha(photo()).convert("LA"), "PNG"),
    "png 4-bit palette": lambda: saved(with_black(photo(), 16), "PNG"),
    "png 1-bit": lambda: saved(photo().convert("1"), "PNG"),
    "webp": lambda: saved(with_alpha(photo()), "WEBP", lossless=True, exact=True),
    "gif": lambda: saved(with_black(photo(), 200), "GIF"),
    "bmp": lambda: saved(photo().crop((0, 0, 61, 48)), "BMP"),
    "bmp 32-bit": lambda: saved(with_alpha(photo()), "BMP"),
    "bmp palette": lambda: saved(with_black(photo(), 200), "BMP"),
    "bmp grey": lambda: saved(photo().convert("L"), "BMP"),
    "bmp 1-bit": lambda: saved(photo().convert("1"), "BMP"),
    "tiff lzw": lambda: saved(with_alpha(photo()), "TIFF", compression="tiff_lzw"),
    "tiff packbits": lambda: saved(photo(), "TIFF", compression="packbits"),
    "tiff big": lambda: saved(photo(), "TIFF", big_tiff=True),
    "tiff cmyk": lambda: saved(photo().convert("CMYK"), "TIFF"),
    "tiff palette": lambda: saved(with_black(photo(), 200), "TIFF"),
    "tiff fax": lambda: saved(photo().convert("1"), "TIFF", compression="group4"),
    "tiff planar": lambda: tiff(np.array(photo().split()), planarconfig=2, photometric="rgb"),
    "tiff inverted": lambda: tiff(np.array(photo())[:, :, 0], photometric="miniswhite"),
}
LOSSY = {
    "jpeg": lambda: saved(photo(), "JPEG", quality=90),
    "jpeg grey": lambda: saved(photo().convert("L"), "JPEG"),
    "jpeg cmyk": lambda: saved(photo().convert("CMYK"), "JPEG", quality=90),
    "jpeg rgb": lambda: saved(photo(), "JPEG", keep_rgb=True),
    "webp": lambda: saved(with_alpha(photo()), "WEBP", exact=True),
    "avif": lambda: saved(with_alpha(photo()), "AVIF"),
    "avif grey": lambda: saved(photo().convert("L"), "AVIF"),
    "avif grey alpha": lambda: saved(with_alpha(photo()), "AVIF", subsampling="4:0:0"),
    "heif": lambda: heif(photo()),
    "tiff": lambda: saved(photo(), "TIFF", compression="jpeg", quality=90),
}


def tiff(array, **options):
    file = BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def heif(image, **options):
    file = BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=80, **options)
    return file.getvalue()


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_formats_change_only_the_box(name):
    before = LOSSLESS[name]()
    after = repaint(before)
    check_painted(before, after)
    old, new = opened(before), opened(after)
    assert (new.format, new.mode, new.getpalette()) == (old.format, old.mode, old.getpalette())
    assert np.array_equal(outside(np.array(new)), outside(np.array(old)))


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_formats_look_the_same_outside_the_box(name):
    before = LOSSY[name]()
    check_painted(before, repaint(before), error=1.5)


@pytest.mark.parametrize("name", [*LOSSLESS, *(f"lossy {name}" for name in LOSSY)])
def test_truncated_files_are_errors(name, tmp_path):
    data = (LOSSLESS.get(name) or LOSSY[name.removeprefix("lossy ")])()
    for length in (30, len(data) // 2, len(data) * 9 // 10):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(PatchwashError, match="cannot read"):
            read_rgb(tmp_path / "cut")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_and_kept(format, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if format == "HEIF":
        before = heif(photo(), exif=exif.tobytes())
    else:
        before = saved(photo(), format, exif=exif.tobytes())
    (tmp_path / "picture").write_bytes(before)
    assert np.abs(read_rgb(tmp_path / "picture") - shown(before)[0][:, :, :3]).max() <= 3
    after = repaint(before)
    check_painted(before, after, error=2)
    if format == "HEIF":
        exif.load(pillow_heif.open_heif(after).info["exif"])
    else:
        exif = opened(after).getexif()
    assert exif.get(ExifTags.Base.Orientation, 1) == orientation


def exif_with_previews(preview):
    """Make, then EXIF with a MakerNote and ISO, then a second directory with a thumbnail."""
    first = struct.pack("<HHHI4sHHIII", 2, 271, 2, 4, b"Cam\0", 34665, 4, 1, 38, 68)
    exif = struct.pack("<HHHIIHHIII", 2, 34855, 3, 1, 400, 37500, 7, len(preview), 98, 0)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 98, 514, 4, 1, len(preview), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first + exif + second + preview


PREVIEW = saved(photo(5).resize((16, 12)), "JPEG")
XMP = b"<x:xmpmeta><dc:title>Kept</dc:title><a:image>%s</a:image></x:xmpmeta>"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_metadata_stays_and_previews_go(format):
    xmp = XMP % base64.b64encode(PREVIEW)
    options = {"exif": exif_with_previews(PREVIEW), "icc_profile": PROFILE, "xmp": xmp}
    if format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", xmp.decode(), zip=True)
        options["pnginfo"].add(b"prVw", PREVIEW)
    if format == "TIFF":
        exif = Image.Exif()
        exif.load(options["exif"])
        exif[700], options["exif"] = xmp, exif
    if format == "HEIF":
        before = heif(photo(), thumbnails=[16], **options)
    else:
        before = saved(photo(), format, dpi=(300, 300), **options)
    assert PREVIEW in before
    after = repaint(before)
    assert PREVIEW[-100:] not in after
    if format == "HEIF":
        info, exif = pillow_heif.open_heif(after).info, Image.Exif()
        exif.load(info["exif"])
        assert pillow_heif.open_heif(before).info["thumbnails"] and not info["thumbnails"]
    else:
        image = opened(after)
        info, exif = image.info, image.getexif()
        assert info.get("dpi") == opened(before).info.get("dpi")
    assert (info["icc_profile"], info["xmp"]) == (PROFILE, XMP % b"")
    assert exif[271] == "Cam" and exif.get_ifd(ExifTags.IFD.Exif) == {34855: 400}


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_jpeg_keeps_its_coding_and_iptc_but_no_trailer(subsampling):
    resources = b"Photoshop 3.0\0"
    for number, body in ((1036, PREVIEW), (1028, b"\x1c\x02\x78\0\2Hi")):
        resources += b"8BIM" + struct.pack(">HHI", number, 0, len(body)) + body
        resources += bytes(len(body) % 2)
    extra = b"\xff\xed" + struct.pack(">H", len(resources) + 2) + resources
    options = {"quality": 61, "subsampling": subsampling, "progressive": bool(subsampling)}
    before = saved(photo(), "JPEG", extra=extra, comment=b"note", **options) + b"....ftypmp42"
    after = repaint(before)
    old, new = opened(before), opened(after)
    assert (new.quantization, new.layer) == (old.quantization, old.layer)
    assert new.info.pop("photoshop") == {1028: old.info.pop("photoshop")[1028]}
    assert new.info == old.info and after.endswith(b"\xff\xd9")


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_every_frame_is_painted_and_keeps_its_time(format):
    images = [photo(seed) for seed in range(3)]
    if format == "GIF":
        images = [with_black(image, 100) for image in images]
    options = {"duration": [40, 80, 120], "loop": 3, "lossless": True}
    before = saved(images[0], format, save_all=True, append_images=images[1:], **options)
    after = repaint(before)
    check_painted(before, after, error=2 if format in ("AVIF", "MPO") else 0)

    def timing(data):
        frames = ImageSequence.Iterator(opened(data))
        return [(f.load() and None, f.info.get("duration"), f.info.get("loop")) for f in frames]

    assert timing(after) == timing(before)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_a_moving_sprite_on_transparency_leaves_no_trail(format):
    images = [Image.new("RGBA", (64, 48)) for _ in range(3)]
    for number, image in enumerate(images):
        image.paste((200, 50 * number, 0, 255), (20 * number, 28, 20 * number + 10, 40))
    options = {"disposal": 2 if format == "GIF" else 1, "blend": 1, "lossless": True}
    before = saved(images[0], format, save_all=True, append_images=images[1:], **options)
    for old, new in zip(shown(before), shown(repaint(before, only=1)), strict=True):
        assert np.array_equal(new * new[:, :, 3:], old * old[:, :, 3:])


def test_a_gif_that_shows_more_than_256_colours_keeps_them():
    rng = np.random.default_rng(0)
    first, second = (rng.integers(0, 256, (48, 64, 3), np.uint8) for _ in range(2))
    first = Image.fromarray(first).quantize(250)
    second = Image.fromarray(second).quantize(250)
    second.paste(250, (0, 0, 32, 48))
    second.info["transparency"] = 250
    before = saved(first, "GIF")[:-1]
    before += (
        b"".join(GifImagePlugin.getdata(second, transparency=250, include_color_table=True)) + b";"
    )
    assert len(np.unique(shown(before)[1].reshape(-1, 4), axis=0)) > 256
    check_painted(before, repaint(before, only=0), dark=False)


def test_an_mpo_loses_its_preview():
    data = bytearray(saved(photo(), "MPO", save_all=True, append_images=[photo(1)]))
    entries = data.index(b"MPF\0") + 54
    struct.pack_into("<I", data, entries + 16, 0x010001)
    after = repaint(bytes(data))
    assert opened(after).format == "JPEG" and after.count(b"\xff\xd8") == 1


def test_an_imagej_stack_stays_readable_as_one():
    stack = np.array(photo().split())
    after = repaint(tiff(stack, imagej=True, metadata={"axes": "ZYX"}))
    stack[:, *BOX] = 0
    assert np.array_equal(tifffile.imread(BytesIO(after)), stack)


def test_tiff_loses_reduced_pages():
    file = BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(np.array(photo()), subifds=1)
        for _ in range(2):
            writer.write(np.array(photo())[::4, ::4], subfiletype=1)
    (page,) = tifffile.TiffFile(BytesIO(repaint(file.getvalue()))).pages
    assert page.shape == (48, 64, 3) and not page.subifds


@pytest.mark.parametrize("format", ["png", "<", ">"])
def test_16_bit_colour_stays_exact(format, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 65536, (48, 64, 3), np.uint16)
    if format == "png":
        before = cv2.imencode(".png", pixels[:, :, ::-1])[1].tobytes()
    else:
        before = tiff(pixels, byteorder=format)
    (tmp_path / "deep").write_bytes(before)
    assert np.array_equal(read_rgb(tmp_path / "deep"), pixels)
    after = repaint(before)
    pixels[BOX] = 0
    assert after[:4] == before[:4]
    assert np.array_equal(cv2.imdecode(np.frombuffer(after, np.uint8), -1)[:, :, ::-1], pixels)


@pytest.mark.parametrize("bits", [10, 12])
def test_deep_avif_and_heif_keep_depth_and_colour_space(bits):
    pixels = np.array(photo()).astype(np.uint16) << 8
    options = {"bitspersample": bits, "primaries": 9, "transfer": 16, "matrix": 9}
    before = bytes(imagecodecs.avif_encode(pixels >> 16 - bits, 80, speed=10, **options))
    after = repaint(before)
    check_painted(before, after, error=1.5)
    with av.open(BytesIO(after)) as container:
        frame = next(container.decode(video=0))
        assert (frame.format.name, frame.color_trc) == (f"yuv444p{bits}le", 16)

    file = BytesIO()
    options = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    pillow_heif.encode("RGB;16", (64, 48), pixels.tobytes(), file, bit_depth=bits, **options)
    after = repaint(file.getvalue())
    check_painted(file.getvalue(), after, error=1.5)
    old, new = (pillow_heif.open_heif(data).info for data in (file.getvalue(), after))
    assert new["bit_depth"] == bits and new["nclx_profile"] == old["nclx_profile"]


def test_a_rotated_avif_animation_is_stored_upright():
    first, second = (photo(seed) for seed in range(2))
    before = saved(first, "AVIF", save_all=True, append_images=[second], duration=[100, 300])
    picture = open_picture(before)
    # Pillow cannot write such a file, so this is what it reads from one.
    exif = Image.Exif()
    exif.update({274: 6, 271: "Maker"})
    picture.orientation, picture.image.info["exif"] = 6, exif.tobytes()
    after = picture.encode(list(picture.frames()))
    assert dict(opened(after).getexif()) == {271: "Maker"}
    for old, new in zip(shown(before), shown(after), strict=True):
        assert np.abs(np.rot90(old, -1) - new).mean() < 2


def noisy_jpeg(mode="RGB", **options):
    noise = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    return saved(Image.fromarray(noise).convert(mode), "JPEG", **options)


def with_stray_bytes(data):
    return data.replace(b"\xff\xdb", b"\0\1\2\xff\xdb", 1)


@pytest.mark.parametrize(
    "options",
    [{}, {"quality": 98}, {"progressive": True}, {"restart_marker_rows": 1}, {"mode": "CMYK"}],
)
def test_a_damaged_jpeg_scan_is_an_error_despite_its_end_marker(options):
    data = noisy_jpeg(**options)
    cut, zeroed = data[:900] + data[-2:], data[:900].ljust(len(data) - 2, b"\0") + data[-2:]
    for damaged in (cut, zeroed, with_stray_bytes(cut), data[:900] + data):
        with pytest.raises(PatchwashError, match="truncated"):
            repaint(damaged)


@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"progressive": True}])
def test_a_jpeg_with_a_cameras_quirks_is_read(options):
    data = noisy_jpeg(**options)
    padded = [data[:-2] + padding + data[-2:] for padding in (b"", bytes(4000), b"spare" * 9)]
    odd_scan = data.replace(b"\0\x3f\0", bytes(3), 1)
    for quirky in (*padded, odd_scan, with_stray_bytes(data)):
        samples = next(open_picture(quirky).frames()).samples
        assert np.array_equal(samples.squeeze(), opened(data))


def test_hidden_pictures_and_folders_named_like_one_are_not_found(tmp_path):
    root = tmp_path / ".cache"
    for name in (".trash/x.jpg", ".y.jpg", "trip.jpg/a.PNG", "notes.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    assert find_pictures(root) == [root / "trip.jpg/a.PNG"]


def test_a_fill_never_turns_into_the_transparent_colour():
    image = photo()
    image.putpixel((20, 10), (0, 0, 0))
    before = saved(image, "PNG", transparency=(0, 0, 0))
    check_painted(before, repaint(before))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP", "GIF"])
def test_huge_pictures_are_refused_from_the_header(format, tmp_path):
    data = bytearray(saved(photo(), format))
    if format == "PNG":
        struct.pack_into(">II", data, 16, 11000, 11000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        start = data.find(b"\xff\xc0") + 5
        layout, at = {"JPEG": (">HH", start), "BMP": ("<II", 18), "GIF": ("<HH", 6)}[format]
        struct.pack_into(layout, data, at, 11000, 11000)
    (tmp_path / "huge").write_bytes(data)
    with pytest.raises(PatchwashError, match="120 megapixels"):
        read_rgb(tmp_path / "huge")


def test_float_tiff_is_refused_with_its_cause():
    with pytest.raises(PatchwashError, match="up to 16 bits"):
        open_picture(tiff(np.zeros((8, 8), np.float32)))


def opencv_png(data):
    """RGBA in [0, 1], at full depth."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    code = cv2.COLOR_GRAY2RGBA if pixels.ndim == 2 else cv2.COLOR_BGRA2RGBA
    return cv2.cvtColor(pixels, code) / np.iinfo(pixels.dtype).max


def test_pngsuite_survives_a_painted_box(shared_data):
    paths = sorted((shared_data / "formats/pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        before, box = path.read_bytes(), np.s_[:9, :9]
        after = repaint(before, box)
        old, new = opencv_png(before), opencv_png(after)
        assert after[16:26] == before[16:26], path
        assert np.array_equal(outside(new, box), outside(old, box)), path
        assert np.array_equal(new[:, :, 3], old[:, :, 3]), path
        assert new[box].sum() <= old[box].sum() or after[25] == 3, path
        pixels = read_rgb(path)
        assert np.array_equal(pixels / np.iinfo(pixels.dtype).max, old[:, :, :3]), path


@pytest.mark.parametrize("folder", ["exif", "heif", "mixed"])
def test_real_files_survive_a_painted_box(shared_data, folder):
    paths = sorted((shared_data / "formats" / folder).iterdir())
    assert paths
    for path in paths:
        before = path.read_bytes()
        exact = path.suffix in (".png", ".bmp", ".gif", ".tif", ".tiff")
        check_painted(before, repaint(before), 0 if exact else 2.5, dark=path.suffix != ".gif")
