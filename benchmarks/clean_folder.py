"""`patchwash clean` against its targets: folders, 50 megapixels, `--help` and 720p video.

    PATCHWASH_DATA=DATA python benchmarks/clean_folder.py [help] [small] [large] [memory] [video]

Every picture gets a patch, since a file with nothing found is only copied.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import av
import imagecodecs
import numpy as np
import pillow_heif
import tifffile
from common import data, with_grain
from PIL import Image

# The command itself, which reports its time from the end of its imports. Its peak memory is
# Linux's own figure: that of getrusage would include this script's.
COMMAND = """
import json, os, re, sys, time
import patchwash.clean.workers, patchwash.data.formats.jpeg, rich.progress
from patchwash.cli.main import main
start, before = time.perf_counter(), sum(os.times()[:4])
try:
    main(sys.argv[1:])
finally:
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    print(json.dumps([time.perf_counter() - start, sum(os.times()[:4]) - before, peak]))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def clean(source: Path, method: str) -> Cost:
    with tempfile.TemporaryDirectory() as output:
        arguments = ["clean", source, "-o", output, "--method", method]
        run = subprocess.run([sys.executable, "-c", COMMAND, *arguments], capture_output=True)
    if run.returncode or run.stdout.startswith(b"0 cleaned"):
        sys.exit(f"{source.name} was not cleaned: {run.stderr.decode()}")
    return Cost(*json.loads(run.stdout.splitlines()[-1]))


def with_patch(image: Image.Image) -> Image.Image:
    side = min(image.size) // 5
    patch = Image.open(min(data("patches/imagenet-patch").glob("*.png"))).convert("RGB")
    image.paste(patch.resize((side, side), Image.Resampling.NEAREST), (side, side))
    return image


def photos() -> list[Path]:
    return sorted(p for p in data("photos-eval").iterdir() if p.suffix != ".csv")


def large_photo(path: Path, size: tuple[int, int]) -> Image.Image:
    return with_grain(with_patch(Image.open(path).convert("RGB").resize(size)))


def compare(label: str, folder: Path, method: str) -> None:
    paths = sorted(folder.iterdir())
    with tempfile.TemporaryDirectory() as output:
        start, before = time.perf_counter(), time.process_time()
        for path in paths:
            with Image.open(path) as image:
                image.save(Path(output) / path.name, quality="keep")
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - before
    cost = clean(folder, method)
    print(
        f"{len(paths)} {label}: {cost.seconds:.2f} s against {seconds:.2f} s, "
        f"{cost.seconds / seconds:.2f}x (target 1.3x); {cost.cpu_seconds / cost.seconds:.2f} cores "
        f"busy; {cost.cpu_seconds / cpu_seconds:.2f}x the CPU time"
    )


def small(folder: Path, method: str) -> None:
    for path in photos():
        image = with_patch(Image.open(path).convert("RGB"))
        for copy in range(3):
            image.save(folder / f"{path.stem}-{copy}.jpg", quality=90)
    compare("photos of 299 px", folder, method)


def large(folder: Path, method: str) -> None:
    """Every third one is stored on its side, as a phone held upright does."""
    for number, path in enumerate(photos()[:12]):
        exif = Image.Exif()
        exif[274] = 1 if number % 3 else 6
        large_photo(path, (4000, 3000)).save(folder / f"{path.stem}.jpg", quality=90, exif=exif)
    compare("photos of 12 MP", folder, method)


def memory(folder: Path, method: str) -> None:
    image = large_photo(photos()[0], (8660, 5774))
    deep = np.array(image) * np.uint16(257)
    turned = Image.Exif()
    turned[274] = 6
    quick = {"tile_size": 512, "enc_params": {"preset": "ultrafast"}}
    writers = {
        "turned.jpg": lambda path: image.save(path, quality=90, exif=turned),
        "progressive.jpg": lambda path: image.save(path, subsampling=0, progressive=True),
        "8-bit.png": lambda path: image.save(path, compress_level=1),
        "16-bit.png": lambda path: path.write_bytes(imagecodecs.png_encode(deep, 1)),
        "16-bit.tif": lambda path: tifffile.imwrite(path, deep),
        "plain.bmp": image.save,
        "lossy.webp": lambda path: image.save(path, method=0),
        "lossless.webp": lambda path: image.save(path, lossless=True, method=0, quality=0),
        "plain.avif": lambda path: image.save(path, speed=10),
        "tiled.heic": lambda path: pillow_heif.from_pillow(image).save(path, **quick),
    }
    for name, write in writers.items():
        write(folder / name)
        cost = clean(folder / name, method)
        (folder / name).unlink()
        print(f"50 MP {name}: {cost.peak_bytes / 1e9:.2f} GB (target 2), {cost.seconds:.1f} s")


def video(folder: Path, method: str, count: int = 240) -> None:
    path = folder / "720p.mp4"
    with av.open(data("video/people.mp4")) as source, av.open(path, "w") as target:
        stream = target.add_stream("libx264", 30, {"preset": "veryfast"}, width=1280, height=720)
        for frame in itertools.islice(source.decode(video=0), count):
            image = with_patch(frame.to_image(width=1280, height=720))
            target.mux(stream.encode(av.VideoFrame.from_image(image)))
        target.mux(stream.encode(None))
    cost = clean(path, method)
    print(
        f"720p H.264: {count / cost.seconds:.0f} frames/s, "
        f"{1000 * cost.cpu_seconds / count:.1f} ms of CPU a frame, {cost.peak_bytes / 1e9:.2f} GB"
    )


def show_help(folder: Path, method: str) -> None:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "patchwash", "--help"], check=True, capture_output=True
        )
        times.append(time.perf_counter() - start)
    print(f"--help: {statistics.median(times):.2f} s (target 0.3)")


PARTS = {"help": show_help, "small": small, "large": large, "memory": memory, "video": video}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--method", default="tvr")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch), arguments.method)
