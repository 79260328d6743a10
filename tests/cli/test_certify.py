import json

import pytest
from PIL import Image
from scipy.stats import binomtest

# Class 1 is "has a white pixel".
MODEL = """
import torch

class Spot(torch.nn.Module):
    def forward(self, images):
        brightest = images.flatten(1).amax(1)
        return torch.stack([0.9 - brightest, brightest - 0.9], 1)

model = Spot()
"""


@pytest.fixture
def inputs(tmp_path):
    """One mask hides the centre, a pair hides two corners, and no pair hides all four."""
    for name, label, white in [
        ("dark", 0, []),
        ("centre", 1, [(6, 6)]),
        ("corners", 1, [(0, 0), (11, 11)]),
        ("all_corners", 1, [(0, 0), (0, 11), (11, 0), (11, 11)]),
    ]:
        picture = Image.new("RGB", (12, 12))
        for pixel in white:
            picture.putpixel(pixel, (255, 255, 255))
        folder = tmp_path / "data" / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{name}.png")
    (tmp_path / "spot.py").write_text(MODEL)
    return "--model", f"{tmp_path}/spot.py:model", "--data", tmp_path / "data"


@pytest.mark.parametrize("method", ["patch-cleanser", "patchcleanser", "patch_cleanser"])
def test_reports_three_accuracies(cli, inputs, tmp_path, method):
    output = tmp_path / "result.json"
    result = cli("certify", method, *inputs, "--patch-size", 3, "--masks-per-side", 2, "-o", output)
    assert result.status == 0
    report = json.loads(output.read_text())
    assert report["format_version"] == 1
    certified = {row["name"] for row in report["images"] if row["certified"]}
    assert certified == {"0/dark.png", "1/all_corners.png"}
    expected = [("clean", 4), ("defended", 3), ("certified", 2)]
    for line, (name, hits) in zip(result.out.splitlines()[1:], expected, strict=True):
        interval = binomtest(hits, 4).proportion_ci(method="wilson")
        assert line.split()[:3] == [name, "accuracy", f"{hits / 4:.1%}"]
        assert report["accuracy"][name]["interval"] == pytest.approx(interval)


def test_refuses_in_one_line(cli, inputs, tmp_path):
    for extra, message in [
        (["--masks-per-side", 99], "use fewer masks"),
        (["-o", tmp_path / "spot.py"], "--overwrite"),
        (["--patch-size", 999], "does not fit"),
    ]:
        result = cli("certify", "patch-cleanser", *inputs, *extra)
        assert (result.status, result.out) == (1, "")
        assert message in result.err.splitlines()[-1]
