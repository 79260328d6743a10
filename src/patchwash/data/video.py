"""Edit a video's frames in constant memory, and keep everything else about it."""

import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from patchwash.data.frame import MAX_MOVING_PIXELS, Frame, as_stored, check_size
from patchwash.data.video_damage import check_whole
from patchwash.data.video_writer import VideoWriter, display_matrix
from patchwash.errors import PatchwashError

_DEMUXERS = {"webm": "matroska", "vob": "mpeg"}
# Layouts that interleave their samples, and those that hold the same ones in planes.
_PLANAR = dict.fromkeys(("nv12", "nv21"), "yuv420p")
_PLANAR |= dict.fromkeys(("yuyv422", "uyvy422", "yvyu422"), "yuv422p")
# The signs of a display matrix's four rotating entries, as an EXIF orientation.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Moment(NamedTuple):
    seconds: float  #: when the frame is shown
    progress: float  #: the share of the file that has been read
    seen: Any  #: what `look` gave for the frame


def edit_video(
    source: Path,
    kind: str,
    target: Path,
    edit: Callable[[Frame, Moment], None],
    look: Callable[[Frame], Any] = lambda frame: None,
    lookers: int = 1,
) -> None:
    """Call `edit` once for each frame, in order. If it paints none, the file is copied.

    `look` must change nothing: it runs some frames ahead, in `lookers` other threads.
    """
    editor = _Editor(edit, look, lookers)
    with _open(source, kind) as reader, closing(editor.run(reader.read(), reader)) as pairs:
        for number, (decoded, edited) in enumerate(pairs):
            if edited is not decoded:
                first = number
                break
        else:
            shutil.copyfile(source, target)
            return
    with (
        _open(source, kind) as reader,
        closing(VideoWriter(target, kind, reader.stream, decoded)) as writer,
    ):
        frames = reader.read(writer.copy)
        for number, decoded in enumerate(islice(frames, first + 1)):
            writer.write(edited if number == first else decoded)
        with closing(editor.run(frames, reader)) as pairs:
            for _, edited in pairs:
                writer.write(edited)
        writer.finish()


@contextmanager
def _open(path: Path, kind: str) -> Iterator["_Reader"]:
    with path.open("rb") as file:
        check_whole(file, kind)
    # A named demuxer and no protocol: FFmpeg can follow no playlist, link or address.
    options = {"protocol_whitelist": "none"}
    with _Source(path) as source:
        try:
            container = av.open(source, "r", _DEMUXERS.get(kind, kind), container_options=options)
        except MemoryError as error:
            raise PatchwashError("its header is damaged: it states impossible sizes") from error
        with container:
            yield _Reader(container, path.stat().st_size, kind)


class _Source(FileIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except OSError:  # a damaged index leads anywhere, and PyAV would print each exception
            return -1


class _Reader:
    def __init__(self, container: Any, size: int, kind: str) -> None:
        videos = [
            s for s in container.streams.video if not s.disposition & Disposition.attached_pic
        ]
        if len(videos) != 1:
            raise PatchwashError(f"it has {len(videos)} video streams, and must have one")
        self.container, self.stream, self.kind = container, videos[0], kind
        if (decoder := self.stream.cctx) is None:
            raise PatchwashError("there is no decoder for its video")
        check_size(decoder.width, decoder.height, MAX_MOVING_PIXELS)
        decoder.thread_type = "AUTO"
        self.size, self.position = size, 0

    def progress(self) -> float:
        return self.position / self.size

    def read(self, other: Callable[[av.Packet], None] | None = None) -> Iterator[av.VideoFrame]:
        """The frames in order, each with its time. Other streams' packets go to `other`."""
        step = max(1, round(1 / ((self.stream.guessed_rate or 25) * self.stream.time_base)))
        slots: deque[int] = deque()  # AVI stores no times but the order of its slots
        last = None
        for packet in self.container.demux():
            if packet.stream is not self.stream:
                if other and packet.size:
                    other(packet)
                continue
            self.position = packet.pos or self.position
            if self.kind == "avi" and packet.size:
                slots.append(packet.dts)
            for frame in packet.decode():
                if packet.is_corrupt or frame.is_corrupt:
                    raise PatchwashError("its video is damaged or truncated")
                pts = slots.popleft() if slots else frame.pts
                if pts is None:
                    pts = 0 if last is None else last + step
                frame.pts = last = pts
                frame.time_base = self.stream.time_base
                yield frame
        if last is None:
            raise PatchwashError("no frame of its video can be decoded")


class _Editor:
    """Shows `edit` each frame as RGB."""

    def __init__(
        self, edit: Callable[[Frame, Moment], None], look: Callable[[Frame], Any], lookers: int
    ) -> None:
        self.edit, self.look, self.lookers = edit, look, lookers
        self.to_rgb, self.from_rgb = VideoReformatter(), VideoReformatter()

    def run(
        self, frames: Iterator[av.VideoFrame], reader: _Reader
    ) -> Generator[tuple[av.VideoFrame, av.VideoFrame], None, None]:
        """Each decoded frame with its edited one, which is the same unless it was painted."""
        with ThreadPoolExecutor(self.lookers) as pool:
            shown = ((decoded, *self._shown(decoded)) for decoded in frames)
            begun = ((*each, pool.submit(self.look, each[1])) for each in shown)
            ahead = deque(islice(begun, self.lookers))
            while ahead:
                ahead.extend(islice(begun, 1))
                decoded, frame, layout, seen = ahead.popleft()
                self.edit(frame, Moment(decoded.time or 0, reader.progress(), seen.result()))
                yield decoded, self._stored(decoded, frame, layout)

    def _shown(self, decoded: av.VideoFrame) -> tuple[Frame, str]:
        check_size(decoded.width, decoded.height, MAX_MOVING_PIXELS)
        components = decoded.format.components
        deep, alpha = components[0].bits > 8, any(c.is_alpha for c in components)
        layout = (("rgb24", "rgba"), ("rgb48le", "rgba64le"))[deep][alpha]
        rgb = self.to_rgb.reformat(decoded, format=layout, threads=1)
        # The decoder predicts later frames from its own, which must stay as they are.
        samples: Any = np.array(rgb.to_ndarray(), copy=rgb is decoded or None, order="C")
        matrix = display_matrix(decoded) or (1, 0, 0, 0, 1)
        signs = tuple(int(np.sign(matrix[i])) for i in (0, 1, 3, 4))
        return Frame(samples, _ORIENTATIONS.get(signs, 1)), layout

    def _stored(self, decoded: av.VideoFrame, frame: Frame, layout: str) -> av.VideoFrame:
        if frame.painted is None:
            return decoded
        rgb = av.VideoFrame.from_numpy_buffer(cast(Any, frame.samples), layout)
        rgb.colorspace, rgb.color_range = decoded.colorspace, decoded.color_range
        planar = decoded.reformat(format=_PLANAR.get(decoded.format.name))
        edited = self.from_rgb.reformat(rgb, format=planar.format.name, threads=1)
        if len(planar.planes) == len(decoded.format.components):
            _restore_outside(as_stored(frame.painted, frame.orientation), planar, edited)
        edited = edited.reformat(format=decoded.format.name)
        for name in ("pts", "time_base", "duration", "color_primaries", "color_trc"):
            setattr(edited, name, getattr(decoded, name))
        return edited


def _restore_outside(mask: np.ndarray, decoded: av.VideoFrame, edited: av.VideoFrame) -> None:
    """Undo the trip through RGB wherever nothing was painted."""
    dtype = np.uint16 if decoded.format.components[0].bits > 8 else np.uint8
    painted = np.flatnonzero(mask.any(1))
    outside: dict[tuple[int, int], np.ndarray] = {}
    for old, new in zip(decoded.planes, edited.planes, strict=True):
        shape = old.height, old.width
        down, across = (-(-full // side) for full, side in zip(mask.shape, shape, strict=True))
        top, bottom = (painted[0] // down, painted[-1] // down + 1) if len(painted) else (0, 0)
        if shape not in outside:
            # A chroma sample is painted if any of its pixels is.
            touched = np.zeros((bottom - top, old.width), np.uint8)
            for row, column in np.ndindex(down, across):
                part = mask[top * down + row : bottom * down : down, column::across]
                touched[: part.shape[0], : part.shape[1]] |= part
            outside[shape] = touched == 0
        source, target = (
            np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)[:, : plane.width]
            for plane in (old, new)
        )
        target[:top], target[bottom:] = source[:top], source[bottom:]
        np.copyto(target[top:bottom], source[top:bottom], where=outside[shape])
