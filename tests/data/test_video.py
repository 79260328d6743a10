from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest

from patchwash.data.kinds import kind_of_file
from patchwash.data.video import edit_video
from patchwash.errors import PatchwashError

BOX = np.s_[16:48, 32:64]
UNEVEN = [0, 40, 80, 200, 240, 400, 440, 480]
EVEN = [40 * number for number in range(8)]
COLOUR = (200, 90, 40)


def make_video(path, codec="libx264", times=EVEN, sound="aac", pix_fmt="yuv420p", prepare=None):
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        container.metadata["title"] = "Kept"
        video = container.add_stream(codec, 25)
        video.cctx.width, video.cctx.height, video.cctx.pix_fmt = 128, 96, pix_fmt
        if times is not EVEN:
            video.cctx.time_base = Fraction(1, 1000)
        if prepare:
            prepare(video)
        audio = container.add_stream(sound, 48000, layout="mono") if sound else None
        for time in times:
            pixels = np.full((96, 128, 3), COLOUR, np.uint8)
            pixels[64:, time // 8 :] = 220
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            wave = np.sin(np.arange(19200, dtype=np.float32) / 9)[None] / 2
            frame = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
    return path


def paint(source, frames=range(3, 6), colour=(20, 160, 220)):
    target, seen = source.with_stem("painted"), []

    def edit(frame, moment):
        pixels = frame.pixels()
        if len(seen) in frames:
            mask = np.zeros(pixels.shape[:2], np.uint8)
            pixels[BOX], mask[BOX] = np.array(colour) * (np.iinfo(pixels.dtype).max // 255), 255
            frame.paint(pixels, mask)
        seen.append(pixels.shape)

    edit_video(source, kind_of_file(source), target, edit)
    return target, seen


def decode(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def describe(path):
    with av.open(path) as container:
        video = container.streams.video[0]
        facts = [container.format.name, container.metadata.get("title"), video.cctx.pix_fmt]
        facts += [video.cctx.codec.canonical_name, video.sample_aspect_ratio]
        packets = [p for p in container.demux() if p.size and p.stream is not video]
        return facts + [(p.pts * p.time_base, bytes(p)) for p in packets]


@pytest.mark.parametrize(
    ("name", "codec", "times", "sound", "pix_fmt"),
    [
        ("a.mp4", "libx264", UNEVEN, "aac", "yuv420p"),
        ("a.mp4", "libx265", EVEN, None, "yuv420p10le"),
        ("a.mp4", "libsvtav1", EVEN, None, "yuv420p"),
        ("a.mp4", "mpeg4", UNEVEN, None, "yuv420p"),
        ("a.mov", "prores", EVEN, "pcm_s16le", "yuv422p10le"),
        ("a.mov", "qtrle", EVEN, None, "argb"),
        ("a.mkv", "libx264", UNEVEN, "aac", "yuv444p"),
        ("a.mkv", "ffv1", UNEVEN, "flac", "gray"),
        ("a.webm", "libvpx-vp9", UNEVEN, "libopus", "yuv420p"),
        ("a.webm", "libvpx", EVEN, None, "yuv420p"),
        ("a.avi", "mjpeg", EVEN, "pcm_s16le", "yuvj420p"),
        ("a.avi", "mpeg4", EVEN, None, "yuv420p"),
        *(("a.avi", "mpeg4", EVEN, sound, "yuv420p") for sound in ("ac3", "aac", "mp3", "mp2")),
        ("a.ts", "libx264", EVEN, "aac", "yuv420p"),
        ("a.mpg", "mpeg2video", EVEN, None, "yuv420p"),
        ("a.flv", "libx264", EVEN, None, "yuv420p"),
        ("a.3gp", "h263", EVEN, None, "yuv420p"),
        ("a.wmv", "wmv2", EVEN, None, "yuv420p"),
    ],
)
def test_only_the_painted_box_changes(tmp_path, name, codec, times, sound, pix_fmt):
    source = make_video(tmp_path / name, codec, times, sound, pix_fmt)
    target, seen = paint(source, colour=(90, 90, 90) if pix_fmt == "gray" else (20, 160, 220))
    assert len(seen) == len(times)
    assert describe(target) == describe(source)
    for number, (old, new) in enumerate(zip(decode(source), decode(target), strict=True)):
        assert new.time == pytest.approx(old.time, abs=1e-4)
        expected = old.to_ndarray(format="rgb24").astype(int)
        if 3 <= number < 6:
            expected[BOX] = 90 if pix_fmt == "gray" else (20, 160, 220)
        error = np.abs(new.to_ndarray(format="rgb24") - expected)
        assert error.mean() < 2.5 and error[BOX][4:-4, 4:-4].mean() < 3


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "nv12", "yuyv422", "uyvy422"])
def test_untouched_samples_skip_the_trip_through_rgb(tmp_path, pix_fmt):
    source = make_video(tmp_path / "a.avi", "rawvideo", sound=None, pix_fmt=pix_fmt)
    for old, new in zip(decode(source), decode(paint(source)[0]), strict=True):
        assert new.format.name == pix_fmt
        old, new = (frame.to_ndarray(format="yuv444p") for frame in (old, new))
        new[:, 8:56, 24:72] = old[:, 8:56, 24:72]  # the box, and the reach of its chroma
        assert np.array_equal(new, old)


def test_rotation_aspect_colour_and_length_stay(tmp_path):
    def prepare(video):
        video.set_display_rotation(-90)
        context = video.cctx
        context.sample_aspect_ratio = Fraction(4, 3)
        context.colorspace = context.color_primaries = context.color_trc = 1
        context.color_range = 2

    source = make_video(tmp_path / "a.mp4", sound=None, prepare=prepare)
    target, seen = paint(source)
    assert seen[0] == (128, 96, 3) and describe(target) == describe(source)
    frame = decode(target)[4]
    assert (frame.rotation, frame.colorspace, frame.color_trc, frame.color_range) == (-90, 1, 1, 2)
    displayed = np.rot90(frame.to_ndarray(format="rgb24"), -1)
    assert displayed[BOX][4:-4, 4:-4].mean((0, 1)) == pytest.approx((20, 160, 220), abs=3)
    with av.open(source) as old, av.open(target) as new:
        assert new.duration == old.duration


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_interlaced_video_stays_interlaced(tmp_path, codec):
    def prepare(video):
        video.cctx.options = {"flags": "+ildct+ilme"}

    source = make_video(tmp_path / "a.ts", codec, sound=None, prepare=prepare)
    frames = decode(paint(source)[0])
    assert all(frame.interlaced_frame for frame in decode(source) + frames)
    assert frames[4].to_ndarray(format="rgb24")[32, 48] == pytest.approx((20, 160, 220), abs=4)


def test_subtitles_stay_and_cover_art_goes(tmp_path):
    plain = make_video(tmp_path / "plain.mkv", sound=None)
    (tmp_path / "a.srt").write_text("1\n00:00:00,040 --> 00:00:00,200\nHello\n")
    cover = decode(plain)[0]
    cover.save(tmp_path / "cover.png")
    with (
        av.open(plain) as video,
        av.open(tmp_path / "a.srt") as text,
        av.open(tmp_path / "a.mkv", "w") as both,
    ):
        streams = [both.add_stream_from_template(part.streams[0]) for part in (video, text)]
        both.add_attachment("cover.png", "image/png", (tmp_path / "cover.png").read_bytes())
        for part, stream in zip((video, text), streams, strict=True):
            for packet in part.demux():
                if packet.size:
                    packet.stream = stream
                    both.mux(packet)
    target, _ = paint(tmp_path / "a.mkv")
    assert describe(target)[5:] == [(Fraction(1, 25), b"Hello")]
    assert b"PNG" in (tmp_path / "a.mkv").read_bytes() and b"PNG" not in target.read_bytes()


def test_nothing_painted_is_a_copy(tmp_path):
    source = make_video(tmp_path / "a.mp4")
    assert paint(source, frames=())[0].read_bytes() == source.read_bytes()


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.avi", "a.ts", "a.flv", "a.wmv"])
def test_truncated_video_is_an_error(tmp_path, name):
    source = make_video(tmp_path / name)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4 | 1])
    with pytest.raises(PatchwashError, match="truncated"):
        paint(source, frames=())


@pytest.mark.parametrize("until", [0.8, 1], ids=["hole", "tail"])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mjpeg")]
)
def test_a_stopped_download_is_an_error(tmp_path, name, codec, until):
    pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    source = make_video(tmp_path / name, codec, range(0, 4000, 40), None, pix_fmt)
    data = np.fromfile(source, np.uint8)
    data[len(data) // 2 : int(len(data) * until)] = 0
    data.tofile(source)
    with pytest.raises(PatchwashError, match="stopped download"):
        paint(source, frames=())


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", ["matroska", "avi"])
def test_dropped_frames_long_sound_padding_and_no_length_are_no_damage(tmp_path, kind, live):
    source = make_video(tmp_path / "a.mkv", "mpeg4", [0, 40, 200], "mp3")
    with (tmp_path / "b").open("wb") as file:
        sink = SimpleNamespace(write=file.write) if live else file  # a pipe cannot seek back
        with av.open(source) as old, av.open(sink, "w", format=kind) as new:
            streams = [new.add_stream_from_template(stream) for stream in old.streams]
            for packet in old.demux():
                if packet.size:
                    packet.stream = streams[packet.stream.index]
                    new.mux(packet)
        file.write(bytes(0 if live else 512))
    assert len(paint(tmp_path / "b", frames=())[1]) == 3


@pytest.mark.parametrize(("name", "other"), [("a.ts", 192), ("a.m2ts", 188)])
def test_a_transport_stream_is_measured_in_its_own_packets(tmp_path, name, other):
    source = make_video(tmp_path / name)
    assert len(paint(source, frames=())[1]) == len(EVEN)
    source.write_bytes(source.read_bytes()[: 20 * other])
    with pytest.raises(PatchwashError, match="file is truncated"):
        paint(source, frames=())


def test_a_playlist_named_like_a_video_is_not_followed(tmp_path):
    make_video(tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(PatchwashError, match="not a supported"):
        kind_of_file(tmp_path / "list.mp4")
