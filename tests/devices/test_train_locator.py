from PIL import Image
from skimage import data

from patchwash.clean.learned import KIND
from patchwash.data.tensor_file import load_tensors
from patchwash.train import evaders, locator_fit

MODEL = """
from torch import nn
def make():
    return nn.Sequential(nn.Conv2d(3, 4, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softplus())
"""


def test_the_locator_trains_in_rounds(cli, device, tmp_path, monkeypatch):
    monkeypatch.setattr(evaders, "_PATIENCE", (1, 1))
    monkeypatch.setattr(evaders, "_HARMFUL", -1)
    monkeypatch.setattr(evaders, "_HIDDEN", 2)
    monkeypatch.setattr(locator_fit, "_MINE_EVERY", 3)
    monkeypatch.setattr(locator_fit, "_MINED_PHOTOS", 1)
    (tmp_path / "net.py").write_text(MODEL)
    Image.fromarray(data.coffee()[::2, ::2]).save(tmp_path / "coffee.png")
    output = tmp_path / "own.safetensors"
    result = cli(
        *("train", "locator", "--fine-tune", "--data", tmp_path, "-o", output, "--pool", 2),
        *("--steps", 4, "--rounds", 2, "--evaders", 1, "--batch-size", 2),
        *("--model", f"{tmp_path}/net.py:make", "--device", device.type),
    )
    assert result.status == 0, result.err
    assert [each["winners"] for each in load_tensors(output, KIND)[1]["attacks"]] == [1, 1]
