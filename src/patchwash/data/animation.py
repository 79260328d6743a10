"""Write new frames as a looping picture or a video."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageOps

from patchwash.data.atomic import atomic_path
from patchwash.data.kinds import KIND_OF_ENDING, PICTURES
from patchwash.data.video_writer import ENCODERS

_BT601 = 6  # the matrix that FFmpeg converts by, which players assume only of small videos


def save_animation(path: Path, frames: Iterator[Image.Image], rate: int) -> None:
    """The ending chooses the format. `rate` is in frames a second."""
    kind = KIND_OF_ENDING[path.suffix.lower()]
    with atomic_path(path) as partial:
        if kind in PICTURES:
            first, *rest = frames
            timing = {"duration": round(1000 / rate), "loop": 0}
            first.save(partial, kind, save_all=True, append_images=rest, quality=90, **timing)
        else:
            _save_video(partial, kind, frames, rate)


def _save_video(path: Path, kind: str, frames: Iterator[Image.Image], rate: int) -> None:
    name, options = ENCODERS["vp9" if kind == "webm" else "h264"]
    with av.open(f"file:{path}", "w", format=kind) as container:
        stream: Any = container.add_stream(name, rate, dict(options))
        stream.cctx.colorspace = _BT601
        for number, frame in enumerate(frames):
            even = ImageOps.fit(
                frame, (frame.width + frame.width % 2, frame.height + frame.height % 2)
            )
            if number == 0:  # halved colour planes need even sides
                stream.cctx.width, stream.cctx.height = even.size
            container.mux(stream.encode(av.VideoFrame.from_image(even)))
        container.mux(stream.encode(None))
