"""Clean one picture file or video."""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import torch

from patchwash.allocator import release_freed_memory
from patchwash.clean.cleaner import Cleaner, VideoCleaner
from patchwash.clean.outputs import failed_write, finished_figures, publishing
from patchwash.clean.plan import Job
from patchwash.clean.regions import Finding
from patchwash.data.digest import digest, hash_of
from patchwash.data.frame import Frame
from patchwash.data.kinds import VIDEOS
from patchwash.data.pictures import describe_failure, open_picture
from patchwash.errors import PatchwashError, is_disk_full
from patchwash.models.hardware import device_of, pick_device
from patchwash.version import __version__

MAX_REGIONS = 10_000  # a long video would list millions
MAX_BYTES_HELD = 2_000_000_000  # a picture's frames and masks are held together
_LARGE = 64_000_000  # bytes, past which encoding sets the peak of memory

#: Told, while a video runs, the share that is done.
OnProgress = Callable[[float], None]
Publish = Callable[[], AbstractContextManager[list[Path]]]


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

    def __init__(self, settings: dict[str, Any], device: str = "cpu") -> None:
        self.cleaner, self._turn = Cleaner(**settings), threading.Lock()
        plain = {name: value for name, value in settings.items() if not isinstance(value, Path)}
        self.key = digest(__version__, self.cleaner, plain)
        self.cleaner.to(pick_device(device))

    def __call__(self, job: Job, on_progress: OnProgress = lambda _: None) -> Report:
        """Write the job's outputs, or none of them and report why. Only a full disk raises."""
        report = Report(str(job.source), str(job.output), str(job.mask) if job.mask else None)
        try:
            key = digest(self.key, hash_of(job.source), len(job.targets))
            if figures := finished_figures(job, key):
                return replace(report, **figures)
            publish = partial(publishing, job, key, vars(report))
            with warnings.catch_warnings(action="ignore"):
                if job.kind in VIDEOS:
                    _clean_video(job, publish, self.cleaner, report, on_progress)
                else:
                    _clean_picture(job, publish, self._clean_in_turn, report)
        except Exception as error:  # each decoder has errors of its own
            cause = failed_write(job, error) or describe_failure(error)
            if is_disk_full(error):  # the rest would fail too, and a stopped run can resume
                raise PatchwashError(f"{cause}: make room, then repeat the command") from error
            return Report(str(job.source), error=cause)
        return report

    def _clean_in_turn(self, pixels: np.ndarray) -> Finding:
        with self._turn:  # threads share a GPU, whose memory may hold only one large picture
            return self.cleaner.clean_pixels(pixels)


def _take_over(frame: Frame, pixels: np.ndarray, finding: Finding, report: Report) -> None:
    if finding.regions:
        frame.paint(pixels, finding.mask)
    report.add(finding)


def _clean_picture(
    job: Job, publish: Publish, clean: Callable[[np.ndarray], Finding], report: Report
) -> None:
    data = job.source.read_bytes()
    picture = open_picture(data)
    frames, masks, held = [], [], 0
    for frame in picture.frames():
        if (held := held + frame.samples.nbytes + frame.samples[:, :, 0].size) > MAX_BYTES_HELD:
            limit = MAX_BYTES_HELD // 10**9
            raise PatchwashError(f"its frames together are past the limit of {limit} GB, decoded")
        pixels = frame.pixels()
        _take_over(frame, pixels, finding := clean(pixels), report)
        del pixels  # it may be a second copy
        masks.append(finding.mask)
        frames.append(frame)
    if report.frames_cleaned:
        del data  # so that a format can let go of the original before it codes the new file
        if held > _LARGE:
            release_freed_memory()  # the allocator still holds the locator's freed tensors
        data = picture.encode(frames)
    with publish() as partials:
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
    job: Job, publish: Publish, cleaner: Cleaner, report: Report, on_progress: OnProgress
) -> None:
    from patchwash.data.video import Moment, edit_video
    from patchwash.data.video_writer import MaskWriter

    clean = VideoCleaner(cleaner)
    with publish() as partials, ExitStack() as stack:
        masks = stack.enter_context(closing(MaskWriter(partials[1]))) if job.mask else None

        def look(frame: Frame) -> tuple[np.ndarray, torch.Tensor]:
            pixels = frame.pixels()
            return pixels, clean.look(pixels)

        def edit(frame: Frame, moment: Moment) -> None:
            pixels, seen = moment.seen
            _take_over(frame, pixels, finding := clean(pixels, seen), report)
            if masks:
                masks.write(finding.mask, moment.seconds)
            on_progress(moment.progress)

        # Two frames at once keep the cores busier than one frame's many small operations do.
        threads = torch.get_num_threads()
        if device_of(cleaner).type == "cpu":
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(max(1, threads // 2))
        edit_video(job.source, job.kind, partials[0], edit, look, min(2, threads))
