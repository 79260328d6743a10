"""Every recipe as a command of a few steps on made-up data, for tests to load with runpy.

Under torchrun it runs the jobs of jobs.json, and writes what each process saw to seen-RANK.jsonl.
"""

import io
import json
import os
import signal
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from patchwash.cli.main import main
from patchwash.data.digest import digest
from patchwash.train import team
from patchwash.train.checkpoint import Checkpoint

MODELS = """
import os
from torch import nn

def plain():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(64, 2)
    net = nn.Sequential(*layers)
    for weight in net.parameters():
        weight.data = weight.new_tensor(range(weight.numel())).square().sin().view_as(weight) / 4
    return net

def unseeded():
    net = nn.Sequential(plain(), nn.BatchNorm1d(2))
    net[1].bias.data += int(os.environ.get("RANK", 0))
    net.register_parameter("unused", nn.Parameter(net[1].weight.detach().clone()))
    return net

def breaking():
    def check(net, images):
        assert not net.training or os.environ["RANK"] == "0", "a fault of its own"

    net = plain()
    net.register_forward_pre_hook(check)
    return net
"""
LABELLED = "--data classes --epochs 1 --batch-size 7"  # 4 batches, which 2 cannot share evenly
RUNS = {
    "classifier": f"classifier {LABELLED}",
    "ibp": f"ibp {LABELLED} --lipschitz 0.05",
    "adversarial": f"adversarial {LABELLED} --steps 2",
    "fgsm": f"adversarial {LABELLED} --method fgsm --norm l2 --eps 0.5",
    "patch": f"adversarial {LABELLED} --method patch --patch-size 2",
    "masked": f"masked {LABELLED} --patch-size 2",
    "pixel-dp": f"pixel-dp {LABELLED} --std 0.01 --first-layer parseval",
    "vae": f"vae {LABELLED}",
    "per-class": f"vae {LABELLED} --per-class",
    "own": f"classifier {LABELLED} --model own.py:unseeded",
    "flag": "flag --data classes --model own.py:plain --false-alarms 0.5 --epochs 2 --dynamic",
    "detector": "detector --data boxes --backbone none --size 64 --steps 2 --batch-size 3",
    "wgan": "cloth --data classes --steps 2 --batch-size 3",
    "cloth-vae": "cloth --data classes --steps 2 --batch-size 3 --method vae",
    "inpainter": "inpainter --data classes --features none --steps 2 --batch-size 3",
}


def write_data():
    """Into the current folder."""
    rng = np.random.default_rng(0)
    Path("own.py").write_text(MODELS)
    for index in range(28):
        (folder := Path("classes", str(index % 2))).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 156, (8, 8, 3), np.uint8) + 100 * (index % 2)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    Path("boxes").mkdir()
    Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save("boxes/0.png")
    labels = {
        "images": [{"id": 0, "file_name": "0.png", "width": 64, "height": 64}],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [8, 8, 30, 40]}],
        "categories": [{"id": 1, "name": "<b>[red]=box"}],
    }
    Path("boxes/annotations.json").write_text(json.dumps(labels))


def train(command, name, signal_number=0, bfloat16=False):
    """What came of the command. The last process gets the signal during its third step."""
    seen, out, err = {"losses": []}, io.StringIO(), io.StringIO()
    average, finish = team.average_gradients, Checkpoint.finish

    def averaging(*arguments):
        if signal_number and len(seen["losses"]) == 2 and team.rank() == team.size() - 1:
            signal.raise_signal(signal_number)
        loss = average(*arguments)
        seen["losses"].append(loss.item())
        seen["device"] = loss.device.type
        return loss

    def finishing(checkpoint, write):
        seen["state"] = digest(*checkpoint.networks.state_dict().values())
        finish(checkpoint, write)

    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(team, "average_gradients", averaging)
        patch.setattr(Checkpoint, "finish", finishing)
        for module in () if bfloat16 else ("quick_pass", "inpainter"):
            patch.setattr(f"patchwash.train.{module}.has_fast_bfloat16", lambda device: False)
        with pytest.raises(SystemExit) as stop:
            main(["train", *command.split(), "-o", f"{name}.safetensors"])
    return seen | {"status": stop.value.code, "out": out.getvalue(), "err": err.getvalue()}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for name, (command, signal_number) in json.loads(Path("jobs.json").read_text()).items():
        seen = train(command, name, signal_number)
        with Path(f"seen-{os.environ['RANK']}.jsonl").open("a") as file:
            print(json.dumps([name, seen]), file=file)
