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

DRIVER = Path(__file__).parents[1] / "train" / "tiny_runs.py"
TINY = runpy.run_path(str(DRIVER))
RUNS, train = TINY["RUNS"], TINY["train"]


@pytest.fixture(autouse=True)
def workplace(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TINY["write_data"]()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def near(losses):
    """After a few steps of Adam in TF32 or bfloat16."""
    return pytest.approx(losses, rel=0.1, abs=0.03)


@pytest.mark.parametrize("name", RUNS)
def test_a_recipe_learns_as_on_the_cpu(device, name):
    here = train(f"{RUNS[name]} --device cpu", "here")
    there = train(f"{RUNS[name]} --device {device}", "there", bfloat16=True)
    assert there["status"] == 0, there["err"]
    assert there["device"] == device.type and there["losses"] == near(here["losses"])
    files = load_file("here.safetensors"), load_file("there.safetensors")
    layouts = [{key: (each.shape, each.dtype) for key, each in file.items()} for file in files]
    assert layouts[0] == layouts[1] and all(each.isfinite().all() for each in files[1].values())


@pytest.mark.parametrize("command", [RUNS["classifier"], f"{RUNS['wgan']} --steps 4"])
def test_a_checkpoint_moves_between_devices(device, command):
    whole = train(f"{command} --device cpu", "whole")["losses"]
    for name, first, second in (("up", "cpu", device), ("down", device, "cpu")):
        begun = train(f"{command} --device {first}", name, signal.SIGINT)
        resumed = train(f"{command} --device {second}", name)
        assert (begun["status"], resumed["status"]) == (130, 0), begun["err"] + resumed["err"]
        assert begun["losses"] + resumed["losses"] == near(whole)


@pytest.mark.parametrize("method", ["density", "uncertainty", "combined", "pca", "blur"])
def test_a_flag_without_training_is_fitted_there(device, method):
    train(f"{RUNS['classifier']} --epochs 4 --device cpu", "net")
    command = f"flag --data classes --model net.safetensors --false-alarms 0.5 --method {method}"
    command += " --eps 0.4" * (method == "combined")
    for name, place in (("here", "cpu"), ("there", device)):
        result = train(f"{command} --device {place}", name)
        assert result["status"] == 0, result["err"]
    here, there = load_file("here.safetensors"), load_file("there.safetensors")
    assert here.keys() == there.keys() and there["threshold"].isfinite()


def test_large_data_is_read_ahead(device, monkeypatch):
    held = train(f"{RUNS['classifier']} --device cpu", "held")
    monkeypatch.setattr("patchwash.train.batches._MOST_BYTES_HELD", 0)
    read = train(f"{RUNS['classifier']} --device {device}", "read")
    assert read["losses"] == near(held["losses"])


def test_a_pretrained_model_follows_to_the_device(device, monkeypatch):
    import timm

    create = timm.create_model

    def untrained(name, **settings):
        return create(name, **settings | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", untrained)
    for command in (f"{RUNS['inpainter']} --features", f"{RUNS['detector']} --backbone"):
        command += " test_resnet --steps 1 --overwrite --device"
        here, there = train(f"{command} cpu", "net"), train(f"{command} {device}", "net")
        assert there["status"] == 0 and there["losses"] == near(here["losses"]), there["err"]


def test_gradients_travel_by_nccl(device):
    """With a process for each GPU, even if there is only one."""
    if device.type != "cuda":
        pytest.skip("needs a real GPU")
    Path("jobs.json").write_text(json.dumps({name: (RUNS[name], 0) for name in ("ibp", "own")}))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    count = min(2, torch.cuda.device_count())
    launch = f"--nproc-per-node {count} --master-addr 127.0.0.1 --master-port {port}".split()
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, DRIVER],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=180,
    )
    seen = dict(map(json.loads, Path("seen-0.jsonl").read_text().splitlines()))
    assert [(each["status"], each.get("device")) for each in seen.values()] == [(0, "cuda")] * 2
    assert seen["ibp"]["losses"] == near(train(f"{RUNS['ibp']} --device cpu", "here")["losses"])
