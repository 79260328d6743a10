"""Write a video like its original, or a video of masks."""

import os
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from patchwash.errors import PatchwashError

os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder otherwise prints a page per file

# Quick presets, at a quality where one more generation does not show.
_VPX = {"deadline": "realtime", "cpu-used": "6"}
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "crf": "17"}),
    "hevc": ("libx265", {"preset": "ultrafast", "crf": "17", "x265-params": "log-level=none"}),
    "vp8": ("libvpx", _VPX | {"crf": "6", "qmax": "16", "b": "100M"}),
    "vp9": ("libvpx-vp9", _VPX | {"crf": "18", "b": "0", "row-mt": "1"}),
    "av1": ("libsvtav1", {"preset": "10", "crf": "20"}),
}
_FIXED_QUANTISER = {"qmin": "2", "qmax": "2"}
_FRAMED_SOUND = ("aac", "ac3", "eac3", "dts", "mp2", "mp3")
_PRORES_PROFILES = {"apco": "0", "apcs": "1", "apcn": "2", "apch": "3", "ap4h": "4", "ap4x": "5"}


def display_matrix(frame: av.VideoFrame) -> list[int] | None:
    matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    return None if matrix is None else np.frombuffer(matrix, np.int32).tolist()


class VideoWriter:
    """Encodes frames in place of one stream, and copies the sound and subtitles beside it."""

    def __init__(self, path: Path, kind: str, original: Any, first: av.VideoFrame) -> None:
        if original.metadata.get("alpha_mode", original.metadata.get("ALPHA_MODE")) == "1":
            raise PatchwashError("the alpha of VP8 and VP9 video cannot be written back")
        self.kind, self.original, self.layout = kind, original, _layout(first)
        self.durations: dict[int, int] = {}
        self.origin, self.last = 0, -1  # the encoder counts its own ticks from the first frame
        self.streams: dict[int, Any] = {}
        options = {"mpegts_copyts": "1"} if kind == "mpegts" else {}
        if kind == "mov":  # or a phone's place and camera would be lost
            options["movflags"] = "use_metadata_tags"
        self.container = av.open(f"file:{path}", "w", format=kind, container_options=options)
        source = original.container
        self.container.metadata.update(source.metadata)
        self.container.set_chapters(source.chapters())
        for old in source.streams:
            if old is original:
                new = self._add_video(first)
            elif old.type in ("audio", "subtitle", "attachment"):
                new = self._add_copy(old)
            else:  # cover art would show the patch, and muxers refuse makers' data tracks
                continue
            new.metadata.update(old.metadata)
            new.disposition = old.disposition
            self.streams[old.index] = new

    def _add_copy(self, old: Any) -> Any:
        new = self.container.add_stream_from_template(old)
        context = new.cctx
        if self.kind == "avi" and context and context.codec.canonical_name in _FRAMED_SOUND:
            # Given a block size, the muxer times sound by its bytes and not by its packets.
            context.options = {"block_align": "0"}
            context.open()
        return new

    def _add_video(self, first: av.VideoFrame) -> Any:
        old = self.original
        codec = old.cctx.codec.canonical_name
        name, options = ENCODERS.get(codec, (codec, _FIXED_QUANTISER))
        try:
            av.Codec(name, "w")
        except ValueError:
            if self.kind == "ogg":
                raise PatchwashError(f"there is no encoder for {codec}: convert it") from None
            name, options = ENCODERS["h264"]
        if name == "libx264" and first.format.is_rgb:
            name = "libx264rgb"
        elif name == "prores":
            options = {"profile": _PRORES_PROFILES.get(old.cctx.codec_tag, "3")}
        if self.kind == "avi":  # it cannot say that frames are stored out of order
            options = options | {"bf": "0"}
        if first.interlaced_frame and name in ("libx264", "mpeg2video"):
            options = options | {"flags": "+ildct+ilme"}
        rate = old.guessed_rate or Fraction(25)
        new: Any = self.container.add_stream(name, rate, dict(options))
        context = new.cctx
        context.width, context.height = first.width, first.height
        context.pix_fmt = "bgr0" if name == "libx264rgb" else first.format.name
        if (formats := context.codec.video_formats) and context.pix_fmt not in (
            format.name for format in formats
        ):
            raise PatchwashError(f"the {codec} encoder cannot write its {first.format.name} pixels")
        new.time_base = context.time_base = old.time_base
        if codec == "mpeg4" and old.time_base.denominator > 65535:  # the most it can state
            context.time_base = Fraction(1, 60000)
        elif codec in ("mpeg1video", "mpeg2video"):  # these count in frames
            context.time_base = 1 / rate
        self.tick, self.scale = context.time_base, old.time_base / context.time_base
        for field in ("color_range", "colorspace", "color_primaries", "color_trc"):
            setattr(context, field, getattr(first, field))
        context.field_order = old.cctx.field_order
        if old.sample_aspect_ratio:
            context.sample_aspect_ratio = old.sample_aspect_ratio
        if old.cctx.codec_tag == "hvc1":  # Apple's players take no other tag
            context.codec_tag = old.cctx.codec_tag
        context.thread_type = "AUTO"
        new.set_display_matrix(display_matrix(first))
        return new

    def copy(self, packet: av.Packet) -> None:
        """Pass on a packet of another stream."""
        if packet.stream is not None and packet.stream.index in self.streams:
            packet.stream = self.streams[packet.stream.index]
            self.container.mux(packet)

    def write(self, frame: av.VideoFrame) -> None:
        if _layout(frame) != self.layout:
            raise PatchwashError("its frames change size or depth midway")
        frame.pict_type = PictureType.NONE  # the encoder chooses its own key frames
        if self.last < 0:
            self.origin = frame.pts or 0
        ticks = round(((frame.pts or 0) - self.origin) * self.scale)
        frame.pts = self.last = max(ticks, self.last + 1)
        frame.time_base = self.tick
        self.durations[self.last] = frame.duration
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self.streams[self.original.index].encode(frame):
            # Encoders forget durations, and the last frame's decides the video's length.
            packet.duration = self.durations.pop(packet.pts, 0)
            packet.pts = self.origin + round(packet.pts / self.scale)
            packet.dts = self.origin + round(packet.dts / self.scale)
            packet.time_base = self.original.time_base
            self.container.mux(packet)

    def finish(self) -> None:
        self._encode(None)
        self.container.close()

    def close(self) -> None:
        with suppress(av.FFmpegError):  # an earlier error is the one to report
            self.container.close()


class MaskWriter:
    """Lossless grey video in Matroska, timed like the video that the masks belong to."""

    def __init__(self, path: Path) -> None:
        self.container = av.open(f"file:{path}", "w", format="matroska")
        self.stream: Any = None
        self.last = -1

    def write(self, mask: np.ndarray, seconds: float) -> None:
        if self.stream is None:
            self.stream = self.container.add_stream("ffv1")
            self.stream.cctx.height, self.stream.cctx.width = mask.shape
            self.stream.cctx.pix_fmt, self.stream.cctx.time_base = "gray", Fraction(1, 1000)
        frame = av.VideoFrame.from_ndarray(mask, "gray")
        frame.pts = self.last = max(round(seconds * 1000), self.last + 1)
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        if self.stream is not None:
            self.container.mux(self.stream.encode(None))
        self.container.close()


def _layout(frame: av.VideoFrame) -> tuple[int, int, int]:
    return frame.width, frame.height, frame.format.components[0].bits
