"""All on one real cluster of two workers. The oracle is the same command in one process."""

import json
import os
import runpy
import socket
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from patchwash.audit.presets import DETECTOR_PRESETS, GARMENT_PRESETS, PRESETS
from patchwash.cluster.connect import connected
from patchwash.cluster.crew import Brief, crew_at
from patchwash.data.journal import Journal
from patchwash.errors import PatchwashError
from patchwash.images import to_picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MODELS = Path(__file__).with_name("models.py")
TOY = Path(__file__).parents[1] / "audit/toy_detector.py"
BLUE_BLIND = Path(__file__).parents[1] / "attacks/blue_blind.py"


def runs(process):
    try:
        return bool(Path(f"/proc/{process.pid}/cmdline").read_bytes())  # a zombie's is empty
    except OSError:
        return False


@pytest.fixture(scope="module")
def processes():
    """Starts the cluster, and lists its processes. In the end, none of them may be left."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with connected("local", 2):
        import psutil  # Ray brings it

        yield psutil.Process().children
        started = [p for p in psutil.Process().children(True) if "ray" in " ".join(p.cmdline())]
    torch.set_num_threads(threads)
    deadline = time.monotonic() + 30
    while any(map(runs, started)) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert started and not any(map(runs, started))
    for presets in (PRESETS, DETECTOR_PRESETS, GARMENT_PRESETS):
        presets.pop("tiny", None)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tree(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_clean_equals_one_process_although_a_worker_is_killed(cli, processes):
    Path("in").mkdir()
    pixels = np.full((64, 96, 3), 120, np.uint8)
    for number in range(12):
        pixels[8:24, 16:32] = np.random.default_rng(number).integers(0, 256, (16, 16, 3))
        Image.fromarray(pixels).save(f"in/{number:02}.png")
    Path("in/broken.png").write_bytes(Path("in/00.png").read_bytes()[:-40])
    with av.open("in/01.avi", "w") as container:  # AVI, as Matroska holds random identifiers
        stream = container.add_stream("ffv1", 25, width=96, height=64, pix_fmt="bgr0")
        for _ in range(100):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    command = ("clean", "in", "-o", "out", "--method", "tvr", "--json")
    alone = cli(*command, "--workers", 1)
    Path("out").rename("alone")
    killed, over = [], threading.Event()

    def kill_the_videos_writer():
        while not (killed or over.wait(0.05)):
            for process in processes(True) if Path("out/00.png").exists() else ():
                for link in Path(f"/proc/{process.pid}/fd").glob("*"):
                    if not killed and os.path.realpath(link).endswith("in/01.avi"):
                        killed.append(process.pid)
                        process.kill()

    threading.Thread(target=kill_the_videos_writer).start()
    try:
        spread = cli(*command, "--ray", "local", "--workers", 2)
    finally:
        over.set()
    assert killed and spread.status == alone.status == 1
    assert sorted(spread.out.splitlines()) == sorted(alone.out.splitlines())
    assert tree("out") == tree("alone") and len(tree("out")) == 13


def audit_both_ways(cli, monkeypatch, *options, before_ray=lambda: None):
    """The two reports, and how many pieces the workers left for the command itself to compute."""
    runpy.run_path(str(MODELS))
    command = ("audit", "--data", "data", "--preset", "tiny", *options)
    assert cli(*command, "-o", "alone").status == 0
    before_ray()
    left = []
    for name in ("value", "tensors"):

        def counted(self, key, compute, original=getattr(Journal, name)):  # noqa: B008
            return original(self, key, lambda: left.append(key) or compute())

        monkeypatch.setattr(Journal, name, counted)
    result = cli(*command, "-o", "spread", "--ray", "local")
    assert result.status == 0, result.err
    assert set(tree("spread")) == {"report.json", "report.html"}
    reports = [json.loads(tree(name)["report.json"]) for name in ("alone", "spread")]
    for report in reports:
        for defense in report["defenses"].values():
            defense.pop("seconds_per_image", None)
    return *reports, len(left)


@pytest.mark.parametrize("threat", ["patch", "linf"])
def test_audit_equals_one_process(cli, processes, monkeypatch, threat):
    model = runpy.run_path(str(MODELS))["linear"]()
    images = torch.randint(112, 144, (32, 3, 16, 16), generator=torch.manual_seed(0)) / 255
    for number, (image, label) in enumerate(zip(images, model(images).argmax(1), strict=True)):
        (folder := Path("data", model.class_names[label])).mkdir(parents=True, exist_ok=True)
        to_picture(image).save(folder / f"{number}.png")
    options = ("--model", f"{MODELS}:linear", "--defense", f"{MODELS}:Noisy", "--threat", threat)
    # So weak an attack leaves survivors, and the sanity checks run over into the second chunk.
    options += ("--patch-size", 2) if threat == "patch" else ("--eps", "1/255")

    forget = Path("loads").unlink
    alone, spread, left = audit_both_ways(cli, monkeypatch, *options, before_ray=forget)
    assert spread == alone and left == 0
    loads = Counter(Path("loads").read_text().split())
    # Each process loads as the command itself does, however many parts it gets.
    assert set(loads.values()) == {loads[str(os.getpid())]} and len(loads) > 1


def test_a_detectors_audit_equals_one_process(cli, processes, monkeypatch):
    Path("data").mkdir()
    for number, image in enumerate(runpy.run_path(str(TOY))["scenes"](8)[0]):
        to_picture(image).save(f"data/{number}.png")
    # The second defence is there for the preset that its file brings.
    options = ("--model", f"{TOY}:Toy", "--defense", f"{TOY}:Wary,{MODELS}:Noisy")
    alone, spread, left = audit_both_ways(cli, monkeypatch, *options)
    assert spread == alone
    assert left == len(alone["settings"]["training_images"])  # a look at each, for its labels


def test_a_garment_audit_equals_one_process(cli, processes, monkeypatch):
    Path("data").mkdir()
    for number in range(2):
        Image.new("RGB", (32, 32), (0, 255 - number, 0)).save(f"data/{number}.png")
    options = ("--model", f"{BLUE_BLIND}:keen", "--defense", f"{MODELS}:Noisy")
    alone, spread, left = audit_both_ways(cli, monkeypatch, *options, "--threat", "garment")
    assert spread == alone and left == 0


def test_a_worker_that_cannot_see_the_output_says_so(processes):
    with crew_at("local", Brief(lambda: str, Path("marker")), 1) as crew:
        assert list(crew.map([[1, 2]])) == [(1, "1"), (2, "2")]
    with (
        crew_at("local", Brief(lambda: str, Path("marker")), 1) as crew,
        pytest.raises(PatchwashError, match="worker cannot see"),
    ):
        Path("marker").unlink()
        list(crew.map([[1]]))


def test_an_item_that_always_fails_its_task_costs_only_itself(processes):
    def build():
        # A result that cannot be sent fails the task as a crash does, without a slow new process.
        return lambda number: threading.Lock() if number == 2 else number * number

    with crew_at("local", Brief(build, Path("marker")), 1) as crew:
        assert sorted(crew.map([[1, 2, 3], [4]])) == [(1, 1), (2, None), (3, 9), (4, 16)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a cluster without a GPU")
@pytest.mark.parametrize(("device", "cause"), [("cuda", "has no GPU"), ("cuda:1", "choose from")])
def test_a_gpu_that_ray_cannot_give_is_refused(cli, processes, device, cause):
    Image.new("RGB", (8, 8)).save("a.png")
    result = cli("clean", "a.png", "-o", "out", "--ray", "local", "--device", device)
    assert result.status == 1 and cause in result.err


def test_the_cluster_keeps_to_loopback_and_runs_no_api_server(processes):
    ours = processes(True)
    assert not [p for p in ours if "dashboard.py" in " ".join(p.cmdline())]
    sockets = [each for process in ours for each in process.net_connections()]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts and hosts <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("command", ["clean in", "audit --model m --data d"])
def test_a_bad_address_or_a_missing_extra_gets_one_line(cli, monkeypatch, command):
    def refusal(address):
        result = cli(*command.split(), "-o", "out", "--ray", address)
        assert result.status == 1 and result.err.count("\n") == 1 and not tree(".")
        return result.err

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "no Ray answers" in refusal(f"127.0.0.1:{closed.getsockname()[1]}")
    for address in ("", "lokal", "ray://127.0.0.1:1", "127.0.0.1:port"):
        assert "HOST:PORT" in refusal(address)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "patchwash[ray]" in refusal("local")
