"""Clean one picture file or video."""

import ctypes
import logging
import platform
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import torch

from patchwash.clean.cleaner import Cleaner, VideoCleaner
from patchwash.clean.outputs import begin, finished_figures, partials_of, publish, writing
from patchwash.clean.plan import Job
from patchwash.clean.receipts import hash_of
from patchwash.clean.regions import Finding
from patchwash.data.digest import digest
from patchwash.data.frame import Frame
from patchwash.data.kinds import VIDEOS
from patchwash.data.pictures import describe_failure, open_picture
from patchwash.errors import PatchwashError

MAX_REGIONS = 10_000  # a long video would list millions
MAX_PIXELS_IN_ALL_FRAMES = 1_000_000_000  # a picture's frames are held together
_LARGE = 16_000_000  # pixels, past which encoding sets the peak of memory

# Decoders' remarks on odd files name no file, and what matters comes back as an error.
for _decoder in ("imagecodecs", "tifffile"):
    logging.getLogger(_decoder).addHandler(logging.NullHandler())

#: Told, while a video runs, the share that is done.
OnProgress = Callable[[float], None]


@dataclass
class Report:
    input: str
    output: str | None = None
    mask: str | None = None
    frames: int = 0
    frames_cleaned: int = 0
    regions: list[dict[str, int]] = field(default_factory=list)
    regions_omitted: int = 0
    share_masked: float = 0.0  #: the mean over the frames
    error: str | None = None

    def add(self, finding: Finding) -> None:
        listed = finding.regions[: MAX_REGIONS - len(self.regions)]
        self.regions += [{"frame": self.frames, **region._asdict()} for region in listed]
        self.regions_omitted += len(finding.regions) - len(listed)
        self.frames += 1
        self.frames_cleaned += bool(finding.regions)
        self.share_masked += (finding.share - self.share_masked) / self.frames


class FileCleaner:
    """A cleaner, built from its settings, that skips what a stopped run had finished."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.cleaner = Cleaner(**settings)
        plain = {name: value for name, value in settings.items() if not isinstance(value, Path)}
        self.key = digest(version("patchwash"), self.cleaner, plain)

    def __call__(self, job: Job, on_progress: OnProgress = lambda _: None) -> Report:
        """Write the job's outputs, or none of them and report why."""
        report = Report(str(job.source), str(job.output), str(job.mask) if job.mask else None)
        try:
            key = digest(self.key, hash_of(job.source), len(job.targets))
            if figures := finished_figures(job, key):
                return replace(report, **figures)
            with partials_of(job) as partials, warnings.catch_warnings(action="ignore"):
                if job.kind in VIDEOS:
                    _clean_video(job, partials, self.cleaner, report, on_progress)
                else:
                    _clean_picture(job, partials, self.cleaner, report)
                publish(job, partials, key, vars(report))
        except Exception as error:  # each decoder has errors of its own
            return Report(str(job.source), error=describe_failure(error))
        return report


def _clean_frame(frame: Frame, clean: Callable[[np.ndarray], Finding], report: Report) -> Finding:
    pixels = frame.pixels()
    finding = clean(pixels)
    if finding.regions:
        frame.paint(pixels, finding.mask)
    report.add(finding)
    return finding


def _clean_picture(job: Job, partials: list[Path], cleaner: Cleaner, report: Report) -> None:
    data = job.source.read_bytes()
    picture = open_picture(data)
    frames, masks, pixels = [], [], 0
    for frame in picture.frames():
        if (pixels := pixels + frame.samples[:, :, 0].size) > MAX_PIXELS_IN_ALL_FRAMES:
            limit = MAX_PIXELS_IN_ALL_FRAMES // 10**6
            raise PatchwashError(f"its frames together are past the limit of {limit} megapixels")
        masks.append(_clean_frame(frame, cleaner.clean_pixels, report).mask)
        frames.append(frame)
    if report.frames_cleaned:
        del data  # so that a format can let go of the original before it codes the new file
        if pixels > _LARGE and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # it still holds the locator's freed tensors
        data = picture.encode(frames)
    begin(job, partials)
    with writing(job):
        partials[0].write_bytes(data)
        if job.mask:
            partials[1].write_bytes(_encode_masks(masks))


def _encode_masks(masks: list[np.ndarray]) -> bytes | bytearray:
    if len(masks) == 1:
        return imagecodecs.png_encode(masks[0], 1, filter=imagecodecs.PNG.FILTER.UP)
    stack = np.zeros((len(masks), *np.max([mask.shape for mask in masks], 0), 1), np.uint8)
    for canvas, mask in zip(stack, masks, strict=True):
        canvas[: mask.shape[0], : mask.shape[1], 0] = mask
    return imagecodecs.apng_encode(stack, 1)


def _clean_video(
    job: Job, partials: list[Path], cleaner: Cleaner, report: Report, on_progress: OnProgress
) -> None:
    from patchwash.data.video import Moment, edit_video
    from patchwash.data.video_writer import MaskWriter

    clean = VideoCleaner(cleaner)
    begin(job, partials)
    with ExitStack() as stack:
        masks = stack.enter_context(closing(MaskWriter(partials[1]))) if job.mask else None

        def edit(frame: Frame, moment: Moment) -> None:
            finding = _clean_frame(frame, partial(clean, seen=moment.seen), report)
            if masks:
                masks.write(finding.mask, moment.seconds)
            on_progress(moment.progress)

        def look(frame: Frame) -> torch.Tensor:
            return clean.look(frame.pixels())

        # Two frames at once keep the cores busier than one frame's many small operations do.
        threads = torch.get_num_threads()
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(max(1, threads // 2))
        edit_video(job.source, job.kind, partials[0], edit, look, min(2, threads))
