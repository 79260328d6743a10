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


# Class 1 is "brighter than half", written so that interval bounds are loose.
BRIGHT = """
import torch

class Bright(torch.nn.Module):
    def forward(self, images):
        level = images.flatten(1).mean(1, keepdim=True).relu()
        margin = 3 * level - 2 * level - 0.5
        return torch.cat([-margin, margin], 1)

model = Bright()
gelu = torch.nn.Sequential(torch.nn.GELU(), model)
"""


@pytest.fixture
def greys(tmp_path):
    for label, level in [(0, 0), (0, 100), (0, 125), (1, 255)]:
        folder = tmp_path / "greys" / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (level,) * 3).save(folder / f"{level}.png")
    (tmp_path / "bright.py").write_text(BRIGHT)
    return "--data", tmp_path / "greys", "--model", f"{tmp_path}/bright.py:model"


@pytest.mark.parametrize(
    ("arguments", "certified", "verdicts"),
    [
        (["ibp"], [1, 0, 0, 1], None),
        (["exact"], [1, 1, 0, 1], ["verified", "verified", "counter-example", "verified"]),
        (
            ["exact", "--timeout", 0],
            [1, 0, 0, 1],
            ["verified", "time-out", "counter-example", "verified"],
        ),
        (["lipschitz"], [1, 1, 0, 1], None),
    ],
)
def test_certifies_within_a_norm(cli, greys, tmp_path, arguments, certified, verdicts):
    result = cli("certify", *arguments, *greys, "--eps", "8/255", "-o", tmp_path / "result.json")
    assert result.status == 0
    report = json.loads((tmp_path / "result.json").read_text())
    rows = sorted(report["images"], key=lambda row: row["name"])
    assert (report["method"], report["eps"]) == (arguments[0], 8 / 255)
    assert [row["certified"] for row in rows] == certified
    assert [row.get("verdict") for row in rows] == (verdicts or [None] * 4)
    share = sum(certified) / 4
    assert report["accuracy"]["certified"]["value"] == share
    assert result.out.splitlines()[2].split()[:3] == ["certified", "accuracy", f"{share:.1%}"]
    if arguments == ["lipschitz"]:
        assert report["overall"] == pytest.approx(5 * (2 / 12) ** 0.5)
        assert result.out.splitlines()[-1].startswith("overall")


@pytest.mark.parametrize(
    ("method", "usual"), [("ibp", 8 / 255), ("exact", 8 / 255), ("lipschitz", 0.5)]
)
def test_the_default_budget_is_that_of_training(cli, greys, tmp_path, method, usual):
    assert cli("certify", method, *greys, "-o", tmp_path / "result.json").status == 0
    assert json.loads((tmp_path / "result.json").read_text())["eps"] == usual


def test_a_budget_of_8_is_a_slip_and_one_of_0_is_not(cli, greys):
    slip = cli("certify", "ibp", *greys, "--eps", 8)
    assert (slip.status, slip.out) == (1, "") and "8/255" in slip.err
    certified = cli("certify", "ibp", *greys, "--eps", 0).out.splitlines()[2]
    assert certified.split()[:3] == ["certified", "accuracy", "100.0%"]


def test_names_an_unsupported_layer(cli, greys):
    result = cli("certify", "ibp", *greys[:-1], greys[-1].replace(":model", ":gelu"))
    assert (result.status, result.out) == (1, "")
    assert "gelu in net.0 is not supported" in result.err.splitlines()[-1]


# It notes each call, and Ctrl-C comes in the one that the environment names.
NOISY = """
import os
import torch
import patchwash as pw

class Bright(torch.nn.Module):
    calls = 0

    def forward(self, images):
        if len(images) >= 50:
            Bright.calls += 1
            print("drawing")
            if str(Bright.calls) == os.environ.get("STOP_AT"):
                raise KeyboardInterrupt
        margin = images.flatten(1).mean(1, keepdim=True) - 0.5
        return torch.cat([-margin, margin], 1)

model = pw.train.PixelDP(Bright(), std=0.1, draws=1)
"""


@pytest.mark.parametrize("change", [None, "settings", "code", "image"])
def test_a_stopped_run_resumes_unless_something_changed(cli, tmp_path, monkeypatch, change):
    for level in range(116, 140):
        (folder := tmp_path / "data" / str(int(level > 127))).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), level).save(folder / f"=1+1 <b>[red]{level}.png")
    (source := tmp_path / "noisy.py").write_text(NOISY)
    command = ["certify", "pixel-dp", "--model", f"{source}:model", "--data", tmp_path / "data"]
    output = tmp_path / "out" / "result.json"
    monkeypatch.setenv("STOP_AT", "3")
    assert cli(*command, "--draws", 50, "-o", output).status == 130 and not output.exists()
    monkeypatch.delenv("STOP_AT")
    if change == "code":
        source.write_text(NOISY.replace("- 0.5", "- 0.505"))
    for path in (tmp_path / "data").glob("*/*.png") if change == "image" else ():
        Image.new("L", (2, 2), 255 * int(path.parent.name)).save(path)
    command += ["--draws", 51 if change == "settings" else 50]
    assert cli(*command, "-o", output).err.count("drawing") == (3 if change else 1)
    assert cli(*command, "-o", tmp_path / "whole.json").status == 0
    assert output.read_text() == (tmp_path / "whole.json").read_text()
    assert list(output.parent.iterdir()) == [output]
    assert all("=1+1 <b>[red]" in row["name"] for row in json.loads(output.read_text())["images"])
