"""The manual: its examples run, its links and names lead somewhere, and it lists every method.

A page's blocks run in order, in a scratch folder of made-up data. They differ from what a reader
types only by STAND_INS, SHORTER and `shorten`. Commands that match PARSED_ONLY are not run, but the
command line must accept them. test_recipes.py runs deploy.md's recipes for other libraries.
"""

import inspect
import pkgutil
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from typer.core import TyperCommand

import patchwash as pw
from patchwash.audit import presets
from patchwash.audit.demo import PATCH
from patchwash.clean.choices import FILLERS, METHODS
from patchwash.cli.attack_routes import ROUTES
from patchwash.cli.attack_table import ATTACKS
from patchwash.flag.files import KINDS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)
CALL = re.compile(r"(?:\w+=\S+ )*(?:patchwash|torchrun .*-m patchwash|\./run(?= demo)) (.*)")

STAND_INS = {
    "timm/resnet18.tv_in1k": "stand_ins.py:classifier",
    "facebook/detr-resnet-50": "stand_ins.py:detector",
    "masked.safetensors --data": "stand_ins.py:classifier+masked.safetensors --data",
    "size=256": "size=32",
    "steps=300": "steps=2, warm_up=0, size=32, test_azimuths=2",
    "azimuths=8": "azimuths=2, size=32",
    "steps=100": "steps=2",
    "steps=40": "steps=5",
    'harmony="analogous"': 'harmony="analogous", steps=2, warm_up=0, size=32',
}
#: What is added to the commands that begin like this.
SHORTER = {
    "attack (pgd|universal-patch)": "--steps 2",
    "attack (thys|tca)": "--steps 2 --warm-up 0 --size 32",
    "attack (garment|logo-3d)": "--steps 2 --warm-up 0 --size 32 --test-azimuths 4",
    "attack eot-3d": "--steps 2 --test-views 2",
    "certify": "--limit 2",
    "render": "--size 32 --frames 2",
    "train cloth": "--steps 2",
    "train detector": "--steps 2 --backbone none --size 64 --no-figure",
    "train locator": "--steps 2 --pool 0",
    "train masked": "--epochs 1",
}
#: These need a download, a cluster or the real data, or would replace shipped files.
PARSED_ONLY = r"run demo|--ray |torchrun|--data (photos-train|people-train|FM)| src/patchwash/"

MODELS = """
import torch
from torch import nn
from blue_blind import BlueBlind

def classifier():  # names the strongest colour
    model = nn.Sequential(nn.Conv2d(3, 3, 4, 4, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.eye(3).view(3, 3, 1, 1).repeat(1, 1, 4, 4)
    model.input_size, model.class_names = 64, ["rifle", "banana", "toaster"]
    return model

def detector():  # boxes whatever is not a green screen
    model = BlueBlind(0.6)
    model.size = 32
    return model
"""


@pytest.fixture(scope="module")
def made_up_data(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)

    def save(name, pixels):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(pixels).astype(np.uint8)).save(folder / name)

    (folder / "stand_ins.py").write_text(MODELS)
    shutil.copy(ROOT / "tests" / "attacks" / "blue_blind.py", folder)
    save("patches/patch.png", Image.open(PATCH))
    for n in range(12):
        colours = random.integers(100, 110, (64, 64, 3)) + 30 * np.eye(3)[n % 3]
        for name in ("labelled", "test"):
            save(f"{name}/{('rifle', 'banana', 'toaster')[n % 3]}/{n}.png", colours)
    for n in range(256):
        strokes = random.integers(0, 40, (8, 8)) + 200 * (np.arange(8) % 2 == n % 2)
        save(f"{'digits' if n < 128 else 'test-digits'}/{n % 2}/{n}.png", strokes)
    for n in range(4):
        street = np.full((64, 64, 3), (0, 255 - 10 * n, 0))
        save(f"backgrounds/{n}.png", street)
        street[12:52, 26:38] = 120, 60, 40
        for name in ("street", "people", "my-camera", "clothing"):
            save(f"{name}/{n}.png", street)
        (folder / "people" / f"{n}.txt").write_text("0 0.5 0.5 0.19 0.62")
    photo = np.full((96, 96, 3), (150, 110, 60), np.uint8)
    photo[20:70, 20:70] = Image.open(PATCH).convert("RGB")
    for name in ("photo.png", "photos/photo.png"):
        save(name, photo)
    with av.open(folder / "door.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=96, height=96)
        for frame in [*(av.VideoFrame.from_ndarray(photo) for _ in range(2)), None]:
            video.mux(stream.encode(frame))
    trimesh.creation.box().export(folder / "turtle.obj")
    return folder


@pytest.fixture
def shorten(monkeypatch):
    quick = replace(presets.PRESETS["quick"], images=5, steps=2, universal_steps=2, queries=4)
    monkeypatch.setitem(presets.PRESETS, "quick", replace(quick, probes=2, norm_queries=10))
    patches = presets.DetectorPreset(2, 2, 2, 0, 1, 32, thorough=False)
    monkeypatch.setitem(presets.DETECTOR_PRESETS, "quick", patches)
    garments = presets.GarmentPreset(2, 1, (3.5, 5.0), 1, 2, 2, 0, 1, 32, thorough=False)
    monkeypatch.setitem(presets.GARMENT_PRESETS, "quick", garments)


def commands(block, variables):
    """Each line that calls patchwash, and its arguments."""
    for line in block.replace("\\\n", " ").splitlines():
        line = re.sub(r"\$(\w+)", lambda name: variables[name[1]], line)
        if setting := re.fullmatch(r'(\w+)="(.*)"', line):
            variables[setting[1]] = setting[2]
        elif call := CALL.match(line):
            yield line, call[1]
        else:
            assert re.match("./run test|pip |python (tools|benchmarks)/", line), f"untested: {line}"


def with_stand_ins(text):
    for real, stand_in in STAND_INS.items():
        text = text.replace(real, stand_in)
    return text


def run(cli, line, arguments):
    if re.search(PARSED_ONLY, line):
        with mock.patch.object(TyperCommand, "invoke", return_value=None):
            return cli(*shlex.split(arguments, comments=True))
    more = " ".join(words for start, words in SHORTER.items() if re.match(start, arguments))
    return cli(*shlex.split(with_stand_ins(arguments), comments=True), *more.split())


@pytest.mark.usefixtures("shorten")
@pytest.mark.parametrize("name", sorted(n for n in PAGES if BLOCK.search(PAGES[n].read_text())))
def test_examples_run(name, made_up_data, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(made_up_data, tmp_path / "scratch"))
    names, variables = {}, {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for language, code in BLOCK.findall(PAGES[name].read_text()):
            assert language in ("sh", "python")
            if language == "sh":
                for line, arguments in commands(code, variables):
                    result = run(cli, line, arguments)
                    assert result.status == 0, f"{line}\n{result.err}"
            elif name != "deploy.md" or "onnxruntime" in code:
                exec(with_stand_ins(code), names)


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.M)
                anchors = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
                ]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES["README.md"].read_text()
    assert not [page.name for page in ROOT.glob("docs/*") if f"(docs/{page.name}" not in readme]


def subcommands(cli, *group):
    listed = cli(*group, "--help").out.partition("Commands:")[2]
    return re.findall(r"^  ([a-z][\w-]+)", listed, re.M)


def test_names_and_options_in_the_text_exist(cli):
    paths = [[name] for name in subcommands(cli)] + [["attack", name] for name in ROUTES]
    paths += [[group, name] for group in ("certify", "train") for name in subcommands(cli, group)]
    options = set(re.findall(r"--[\w-]+", "".join(cli(*path, "--help").out for path in paths)))
    for name, page in PAGES.items():
        for quoted in re.findall(r"`([^`]+)`", BLOCK.sub("", page.read_text())):
            if not re.match(r"\S+\.py |torchrun|pip ", quoted):
                assert set(re.findall(r"--[\w-]+", quoted)) <= options, f"{name}: {quoted}"
            if dotted := re.match(r"(?:pw|patchwash)\.([\w.]+)", quoted):
                pkgutil.resolve_name(f"patchwash.{dotted[1]}")


def test_every_method_is_listed(cli):
    def functions(package):
        return [name for name in package.__all__ if inspect.isfunction(getattr(package, name))]

    wanted = {*functions(pw.attacks), *ATTACKS, *ROUTES, *METHODS, *FILLERS, *KINDS}
    wanted |= {*functions(pw.certify), *subcommands(cli, "certify")}
    wanted |= {name for name in pw.train.__all__ if name.lower().endswith("loss")}
    wanted |= {f"train {name}" for name in subcommands(cli, "train")}
    assert {"pgd", "tc-ega", "pca", "ibp", "pixel-dp", "PgdLoss", "train vae"} <= wanted
    assert not wanted - set(re.findall(r"`([^`]+)`", PAGES["methods.md"].read_text()))
