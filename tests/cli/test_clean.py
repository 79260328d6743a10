import errno
import gc
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from patchwash.clean import files, workers
from patchwash.clean.receipts import receipt_path

PATCH = {"frame": 0, "left": 16, "top": 8, "right": 32, "bottom": 24}
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers must inherit a mock")


def scene(patched=True):
    """Flat, so that TVR finds the noise and nothing else."""
    pixels = np.full((64, 96, 3), 120, np.uint8)
    if patched:
        pixels[8:24, 16:32] = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
    return pixels


def write(path, patched=True, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene(patched)).save(path, **options)
    return path


def write_video(path, patched):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 25, width=96, height=64, pix_fmt="bgr0")
        for each in patched:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(each), "rgb24")))
        container.mux(stream.encode(None))
    return path


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def clean(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = cli("clean", "--method", "tvr", "--json", *arguments)
        lines = [json.loads(line) for line in result.out.splitlines()]
        return result.status, {line["input"]: line for line in lines}, result.err

    return run


@pytest.mark.parametrize("count", [1, 2])
def test_a_folder_is_mirrored(clean, count):
    write(Path("in/deep/été 1.PNG"))
    write(Path("in/plain.jpg"), patched=False)
    write(Path("in/no ending"), format="BMP")
    Path("in/labels.csv").write_text("BMW,1\n")
    Path("in/broken.jpg").write_bytes(Path("in/plain.jpg").read_bytes()[:-40])
    Path("in/layers.psd").write_bytes(b"8BPS")
    Path("in/loop").symlink_to(".")
    status, lines, err = clean("in", "-o", "out", "--masks", "--workers", count)
    assert status == 1 and len(lines) == 5
    assert "in/broken.jpg: the file is truncated" in err and "in/layers.psd: .psd files" in err
    assert "neither picture nor video: 1 file" in err
    names = {"deep/été 1.PNG", "plain.jpg", "no ending"}
    assert set(tree(Path("out"))) == names | {f"{name}.mask.png" for name in names}
    assert Path("out/plain.jpg").read_bytes() == Path("in/plain.jpg").read_bytes()
    assert lines["in/plain.jpg"]["regions"] == [] and lines["in/broken.jpg"]["output"] is None
    line = lines["in/deep/été 1.PNG"]
    assert (line["regions"], line["error"]) == ([PATCH], None)
    assert line["share_masked"] == pytest.approx(16 * 16 / (64 * 96))
    assert np.array_equal(Image.open(line["output"]), scene(patched=False))
    assert np.array_equal(np.array(Image.open(line["mask"])) > 0, (scene() != 120).any(2))


def test_content_counts_for_more_than_a_raw_or_sound_ending(clean):
    write(Path("in/a.raw"), format="JPEG"), write(Path("in/a.ogg"), format="JPEG")
    write(Path("in/a.nef"), format="TIFF")
    Path("in/a.m4a").write_bytes(b"\0\0\0\x10ftypM4A \0\0\0\0")
    _, lines, _ = clean("in", "-o", "out", "--workers", 1)
    assert set(tree(Path("out"))) == {"a.raw", "a.ogg"}
    assert "camera raw" in lines["in/a.nef"]["error"] and "in/a.m4a" not in lines


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o700], ids=oct)
def test_a_private_input_gives_private_outputs(clean, mode):
    write(Path("in/a.png")).chmod(mode)
    write_video(Path("in/a.mkv"), [True]).chmod(mode)
    clean("in", "-o", "out", "--masks", "--workers", 1)
    assert [path.stat().st_mode & 0o777 for path in Path("out").iterdir()] == [0o600] * 4


def test_a_rotated_file_gives_the_upright_regions(clean):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(scene())).save("turned.png", exif=exif)
    status, lines, _ = clean("turned.png", "-o", "named.png")
    assert status == 0 and lines["turned.png"]["regions"] == [PATCH]
    assert np.array_equal(Image.open("named.png"), np.rot90(scene(patched=False)))


def test_a_later_page_is_examined(clean):
    write(Path("a.tif"), False, save_all=True, append_images=[Image.fromarray(scene())])
    _, lines, _ = clean("a.tif", "-o", "out", "--masks")
    assert lines["a.tif"]["regions"] == [PATCH | {"frame": 1}]
    masks = ImageSequence.Iterator(Image.open("out/a.tif.mask.png"))
    assert [np.count_nonzero(mask) for mask in masks] == [0, 256]


def test_video_with_masks_and_a_bounded_report(clean, monkeypatch):
    monkeypatch.setattr(files, "MAX_REGIONS", 2)
    write_video(Path("a.mkv"), [False, True, True, False, False, True])
    status, lines, _ = clean("a.mkv", "-o", "out", "--masks")
    line = lines["a.mkv"]
    assert (status, line["frames"], line["frames_cleaned"], line["regions_omitted"]) == (0, 6, 4, 2)
    assert line["regions"] == [PATCH | {"frame": 1}, PATCH | {"frame": 2}]
    with av.open("out/a.mkv") as video, av.open("out/a.mkv.mask.mkv") as masks:
        assert all((f.to_ndarray(format="rgb24") == 120).all() for f in video.decode())
        counts = [np.count_nonzero(f.to_ndarray()) for f in masks.decode()]
    assert counts == [0, 256, 256, 256, 0, 256]  # held for one frame after two sightings


@pytest.mark.parametrize(
    "arguments",
    [
        ("in", "-o", "in"),
        ("in", "-o", "alias"),
        ("in", "-o", "in/sub"),
        ("in", "-o", "soft"),
        ("in", "-o", "hard"),
        ("in/a.png", "-o", "in"),
        ("in/a.png", "-o", "in/a.png"),
        ("in/sub/a.png", "in/a.png", "-o", "in"),
    ],
)
def test_no_input_is_overwritten(clean, arguments):
    write(Path("in/a.png")), write(Path("in/sub/a.png"), compress_level=1)
    Path("alias").symlink_to("in")
    Path("soft").mkdir(), Path("soft/a.png").symlink_to("../in/a.png")
    Path("hard").mkdir(), Path("hard/a.png").hardlink_to("in/a.png")
    before = tree(Path("in"))
    status, _, err = clean(*arguments, "--overwrite")
    assert status == 1 and "never overwritten" in err
    assert tree(Path("in")) == before


def test_outputs_are_replaced_only_on_request(clean):
    write(Path("a.png"))
    Path("b.png").write_bytes(b"old")
    status, _, err = clean("a.png", "-o", "b.png")
    assert status == 1 and "--overwrite" in err and Path("b.png").read_bytes() == b"old"
    assert clean("a.png", "-o", "b.png", "--overwrite")[0] == 0
    assert Image.open("b.png").size == (96, 64)


@pytest.mark.parametrize("second", ["é.png", "É.PNG", "e\u0301.png", "é.png.mask.png"])
def test_two_inputs_never_share_a_name(clean, second):
    write(Path("one/é.png"), patched=False), write(Path("two") / second)
    status, lines, _ = clean("one", "two", "-o", "out", "--masks", "--overwrite")
    assert status == 1 and "clash" in lines[f"two/{second}"]["error"]
    assert set(tree(Path("out"))) == {"é.png", "é.png.mask.png"}
    assert Path("out/é.png").read_bytes() == Path("one/é.png").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("empty", "-o", "out"), "no pictures or video"),
        (("missing.jpg", "-o", "out"), "missing.jpg: No such file"),
        (("notes.txt", "-o", "out"), "not a picture or video"),
        (("a.png", "-o", "b.jpg"), "keeps its format"),
        (("a.png", "-o", "b.ppm"), "keeps its format"),
        (("a.png", "-o", "notes.txt/b.png"), "notes.txt is not a folder"),
        (("a.png", "-o", "notes.txt"), "name a folder"),
        ((".", "-o", "b.png"), "name a folder"),
        (("a.png", "-o", "out", "--filler", "paint"), "unknown filler"),
    ],
)
def test_bad_input_writes_nothing(clean, arguments, cause):
    write(Path("a.png")), Path("empty").mkdir(), Path("notes.txt").write_text("x")
    status, _, err = clean(*arguments)
    assert status == 1 and cause in err
    assert set(tree(Path())) == {"a.png", "notes.txt"}


def in_mid_video(monkeypatch, action):
    original = files.FileCleaner.__call__

    def call(self, job, on_progress):
        def progress(share):
            assert list(job.output.parent.glob(".*.partial"))
            action(job)

        return original(self, job, progress)

    monkeypatch.setattr(files.FileCleaner, "__call__", call)


@pytest.mark.parametrize("runner", ["threads", pytest.param("processes", marks=needs_fork)])
def test_large_pictures_take_turns_and_small_ones_do_not(clean, monkeypatch, runner):
    for number, side in enumerate([90, 20, 20, 20, 120, 70, 70, 70, 20, 90]):
        Image.new("RGB", (side, side)).save(f"{number}-{side}.{('png', 'jpg', 'tif')[number % 3]}")
    Path("9-0.png").write_bytes(Path("0-90.png").read_bytes()[:20])

    def noted(self, job, on_progress):
        for sign in "+-":
            with Path("log").open("a") as log:
                log.write(f"{sign}{int(job.source.stem[2:]) ** 2}\n")
            time.sleep(0.1 * (sign == "+"))
        return files.Report(str(job.source))

    monkeypatch.setattr(files.FileCleaner, "__call__", noted)
    monkeypatch.setattr(workers, "count_cores", lambda: 4)
    monkeypatch.setattr(workers, "PIXELS_AT_ONCE", 10_000)
    if runner == "threads":
        monkeypatch.setattr(workers, "device_of", lambda _: SimpleNamespace(type="cuda"))
    assert len(clean(".", "-o", "out")[1]) == 11
    changes = np.loadtxt("log")
    assert {total for total in changes.cumsum() if total > 10_000} == {120**2}
    assert np.sign(changes).cumsum().max() > 1


@needs_fork
def test_a_crashed_worker_loses_only_its_file(clean, monkeypatch):
    for number in range(30):
        write(Path(f"in/{number:02}.png"))
    write_video(Path("in/01.mkv"), [True] * 3)

    in_mid_video(monkeypatch, lambda job: os.kill(os.getpid(), signal.SIGKILL))
    status, lines, _ = clean("in", "-o", "out", "--workers", 2)
    assert status == 1 and "worker died" in lines["in/01.mkv"]["error"]
    assert set(tree(Path("out"))) == {f"{number:02}.png" for number in range(30)}


@needs_fork
def test_a_file_whose_worker_died_once_is_tried_again(clean, monkeypatch):
    write(Path("in/a.png")), write_video(Path("in/b.mkv"), [True])

    def die_once(job):
        if not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    in_mid_video(monkeypatch, die_once)
    assert clean("in", "-o", "out", "--workers", 2)[0] == 0 and Path("died").exists()
    assert set(tree(Path("out"))) == {"a.png", "b.mkv"}


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=needs_fork)])
def test_a_full_disk_stops_the_run_so_that_it_can_resume(clean, monkeypatch, count):
    for name in "abcd":
        write(Path(f"in/{name}.png"))
    rename = os.replace

    def fill_up(partial, target):
        if target.stem == "c":
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fill_up)
        status, lines, err = clean("in", "-o", "out", "--workers", count)
    assert status == 1 and err.count("error:") == 1 and "write out/c.png: No space" in err
    assert lines and not list(Path("out").glob(".*.partial"))
    assert clean("in", "-o", "out", "--workers", 1)[0] == 0
    assert set(tree(Path("out"))) == {f"{name}.png" for name in "abcd"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_with_markup_stay_text(clean):
    names = ["=SUM(A1)", "[red]<script>", "$(x) %03d", "\x1b[2J\nerror: fake", "\udcff", "-a:b"]
    for name in names:
        write(Path("in", name, f"{name}.png"))
        write_video(Path("a.mkv"), [True]).rename(f"in/{name}/{name}.mkv")
        Path("in", f"{name}.jpg").touch()
    status, lines, err = clean("in", "-o", "out", "--masks", "--workers", 1)
    assert status == 1 and "\x1b" not in err and "in/[red]<script>.jpg: the file is empty" in err
    assert sum(line.startswith("error:") for line in err.splitlines()) == len(names)
    written = [
        Path(line[key]) for line in lines.values() for key in ("output", "mask") if line[key]
    ]
    assert len(written) == 4 * len(names) and all(path.exists() for path in written)


@needs_fork
def test_ctrl_c_leaves_no_partial_file(clean, monkeypatch, request):
    # A shell starts its background jobs with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    Path("in").mkdir()
    for name in "ab":
        write_video(Path(f"in/{name}.mkv"), [True] * 3)

    def interrupt(job):
        if job.source.stem == "a":
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(30)

    in_mid_video(monkeypatch, interrupt)
    assert clean("in", "-o", "out", "--workers", 2)[0] == 130
    assert tree(Path("out")) == {}


@pytest.fixture
def stopped(clean, monkeypatch, capfd):
    """Hard-kill a run over a, b and c at its nth rename. Gives the files that are cleaned later."""
    for level, name in enumerate("abc"):
        write(Path(f"in/{name}.png"), compress_level=level)
    original, cleaned = files._clean_picture, []

    def stop(renames):
        gc.collect()  # freeing a dead ONNX session in the child would wait for its threads
        if not (child := os.fork()):
            left, rename = iter(range(renames - 1, -1, -1)), os.replace
            os.replace = lambda *paths: rename(*paths) if next(left) else os._exit(9)
            try:
                clean(*RESUMED)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        capfd.readouterr()
        monkeypatch.setattr(
            files,
            "_clean_picture",
            lambda job, *rest: cleaned.append(job.source.stem) or original(job, *rest),
        )
        return cleaned

    return stop


RESUMED = ("in", "-o", "out", "--masks", "--workers", 1)


@needs_fork
@pytest.mark.parametrize(("renames", "left"), [(1, "abc"), (2, "abc"), (3, "bc"), (6, "c")])
def test_a_killed_run_resumes(clean, stopped, renames, left):
    _, whole, _ = clean(*RESUMED)
    Path("out").rename("whole")
    cleaned = stopped(renames)
    assert list(Path("out").glob(".*.partial"))
    status, lines, err = clean(*RESUMED)
    assert (status, "".join(cleaned), lines) == (0, left, whole) and "resuming" in err
    assert tree(Path("out")) == tree(Path("whole"))
    assert "--overwrite" in clean(*RESUMED)[2]  # a run that ended is not resumed


def flip_a_byte(path):
    """Size and time stay, and the picture still opens."""
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@needs_fork
@pytest.mark.parametrize("changed", ["in/a.png", "out/a.png", "out/a.png.mask.png", "receipt", ""])
def test_a_stale_or_foreign_file_is_not_taken_for_finished(clean, stopped, changed):
    cleaned, other = stopped(5), () if changed else ("--block", 4)
    if changed:
        flip_a_byte(receipt_path(Path("out/a.png")) if changed == "receipt" else Path(changed))
    before = Path("out/a.png").read_bytes(), Path("out/a.png.mask.png").read_bytes()
    status, lines, _ = clean(*RESUMED, *other)
    assert status == 1 and "--overwrite" in lines["in/a.png"]["error"]
    assert bool(lines["in/b.png"]["error"]) == bool(other) and cleaned == ["c"]
    assert before == (Path("out/a.png").read_bytes(), Path("out/a.png.mask.png").read_bytes())
    clean(*RESUMED, *other, "--overwrite")
    assert "a" in cleaned


@needs_fork
def test_what_a_killed_run_left_is_no_input_and_no_other_run_removes_it(clean, stopped):
    stopped(3)
    left = set(Path("out").glob(".*"))
    assert set(clean("out", "-o", "again", "--workers", 1)[1]) == {
        "out/a.png",
        "out/a.png.mask.png",
    }
    assert clean(write(Path("d.png")), "-o", "out")[0] == 0
    assert set(Path("out").glob(".*")) == left


def test_help_and_clean_load_only_what_they_need(tmp_path):
    script = """
import contextlib, sys
from patchwash.cli.main import main
for arguments, unwanted in (
    (["clean", "--help"], {"torch", "numpy", "PIL", "av"}),
    (["clean", "a.png", "-o", "out"], {"timm", "transformers", "ray"}),
):
    with contextlib.suppress(SystemExit):
        main(arguments)
    assert not unwanted & set(sys.modules)
"""
    write(tmp_path / "a.png")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "out/a.png").exists()


def test_every_sample_format_goes_through(clean, shared_data):
    status, lines, err = clean(
        shared_data / "formats/mixed", shared_data / "formats/heif", "-o", "out"
    )
    assert status == 0, err
    assert len(lines) == len(tree(Path("out"))) > 40
