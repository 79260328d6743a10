"""Two CPU processes under torchrun. One launch runs every job, since starting costs the most."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

DRIVER = Path(__file__).with_name("tiny_runs.py")
TINY = runpy.run_path(str(DRIVER))
RUNS = {name: f"{command} --device cpu" for name, command in TINY["RUNS"].items()}
PLAIN, train = RUNS["classifier"], TINY["train"]
REFUSED = {
    "taken": (PLAIN, "taken.safetensors exists"),
    "tiny": (f"{PLAIN} --batch-size 1", "2 processes cannot share a batch of 1"),
    "one-gpu": (f"{PLAIN} --device cuda:0", "cannot share cuda:0"),
    "diverging": (f"{PLAIN} --learning-rate 1e30", "training diverged"),
    "breaking": (f"{PLAIN} --model own.py:breaking", "process 1: training failed: AssertionError"),
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each of the two processes, what came of each job."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as probe:
        patch.chdir(tmp_path_factory.mktemp("team"))
        TINY["write_data"]()
        Path("taken.safetensors").touch()
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        assert train(PLAIN, "begun-alone", signal.SIGINT)["status"] == 130
        signal.signal(signal.SIGINT, usual)
        jobs = {name: (command, 0) for name, command in RUNS.items()}
        jobs |= {name: (command, 0) for name, (command, _) in REFUSED.items()}
        jobs |= {"begun-alone": (PLAIN, 0), "interrupted": (PLAIN, signal.SIGINT)}
        Path("jobs.json").write_text(json.dumps(jobs | {"killed": (PLAIN, signal.SIGKILL)}))
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        run = subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *launch, DRIVER],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert run.returncode and "SIGKILL" in run.stderr, run.stderr
        files = (Path(f"seen-{rank}.jsonl").read_text() for rank in range(2))
        yield [dict(map(json.loads, each.splitlines())) for each in files]


@pytest.fixture(scope="module")
def alone(seen):
    return train(PLAIN, "alone")


def assert_same_weights(name, other):
    ours, theirs = load_file(f"{name}.safetensors"), load_file(f"{other}.safetensors")
    for key, weight in theirs.items():
        assert (ours[key] - weight).float().norm() <= 1e-3 * weight.float().norm(), key


@pytest.mark.parametrize("name", RUNS)
def test_both_end_with_the_same_weights_and_only_the_leader_speaks(seen, name):
    leader, other = seen[0][name], seen[1][name]
    assert leader["status"] == other["status"] == 0, leader["err"]
    assert (leader["state"], leader["losses"]) == (other["state"], other["losses"])
    assert leader["out"].endswith(f"{name}.safetensors\n") and other["out"] == other["err"] == ""
    assert list(Path().glob(f"{name}.safetensors*")) == [Path(f"{name}.safetensors")]


@pytest.mark.parametrize("name", ["classifier", "ibp", "cloth-vae", "inpainter"])
def test_two_processes_learn_what_one_does(seen, name):
    losses = train(RUNS[name], f"{name}-alone")["losses"]
    assert seen[0][name]["losses"] == pytest.approx(losses, rel=1e-4)
    assert_same_weights(name, f"{name}-alone")


def test_a_weight_that_no_process_uses_stays_as_it_is(seen):
    assert torch.equal(load_file("own.safetensors")["unused"], torch.ones(2))


@pytest.mark.parametrize("name", REFUSED)
def test_an_error_in_any_process_ends_all_with_one_line(seen, name):
    leader, other = seen[0][name], seen[1][name]
    assert leader["status"] == other["status"] == 1 and other["err"] == ""
    assert leader["err"].count("error:") == 1 and REFUSED[name][1] in leader["err"].splitlines()[-1]
    assert name == "taken" or not Path(f"{name}.safetensors").exists()


def test_two_processes_resume_what_one_began(seen, alone):
    assert seen[0]["begun-alone"]["losses"] == pytest.approx(alone["losses"][3:], rel=1e-4)
    assert_same_weights("begun-alone", "alone")


@pytest.mark.parametrize(("name", "saved"), [("interrupted", 3), ("killed", 1)])
def test_one_process_resumes_what_two_began(seen, alone, name, saved):
    assert seen[0]["interrupted"]["status"] == seen[1]["interrupted"]["status"] == 130
    assert train(PLAIN, name)["losses"] == pytest.approx(alone["losses"][saved:], rel=1e-4)
    assert_same_weights(name, "alone")
