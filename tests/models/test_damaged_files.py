"""Seeded damage to each kind of file that we parse: it is read soundly, or refused in a line."""

import gzip
import json
import random
import re
import struct
import warnings
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image

import patchwash as pw
from patchwash.data.boxed import load_boxed
from patchwash.data.labelled import describe_listing, list_labelled, read_listing
from patchwash.data.preprocess import Preprocess
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.models.detectors.load_detector import load_model
from patchwash.models.detectors.small_detector import SmallDetector
from patchwash.models.detectors.small_detector_net import GridNet
from patchwash.models.model_file import KIND, new_classifier, save_classifier
from patchwash.models.nets.pixel_dp import PixelDP
from patchwash.models.nets.vae import Vae
from patchwash.models.nets.vae_file import load_vae
from patchwash.render import Scene, load_meshes
from patchwash.scene.printer import PrinterMap
from patchwash.scene.tps import ClothWarp

ROUNDS = 40
NUMBERS = [b"0", b"-1", b"1e99", b"1e30", b"3e9", b"1e-40", b"nan", b"inf", b"9" * 10, b"9" * 5000]
VALUES = [None, True, -1, 0, 0.5, 10**5, 10**10, 1e20, float("nan"), "", "x", "x" * 300, [], {}]
VALUES += [[[]], [0, 0], ["x"], [10**5] * 2, {"x": 1}]
OBJ = """mtllib a.mtl
v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0.5\nv 0 0 1
vt 0 0\nvt 1 0\nvt 1 1\nvn 0 0 1
usemtl a\nf 1/1/1 2/2/1 3/3/1 4/2/1\nusemtl b\nf -1 1 2
"""
MTL = "newmtl a\nKs 0.5 0.5 0.5\nNs 10\nmap_Kd -s 2 2 -o 0 0 a.png\nnewmtl b\nKd 0.1 0.2 0.3\n"
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 8}],
    "annotations": [
        {"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4], "iscrowd": 0},
        {"image_id": 1, "category_id": 2, "segmentation": [[1, 1, 5, 1, 5, 6]]},
    ],
    "categories": [{"id": 2, "name": "cat"}],
}


def _damaged(data, rng):
    start, other = rng.randrange(len(data)), rng.randrange(len(data))
    numbers = [each.span() for each in re.finditer(rb"[\d.]*\d", data)] or [(start, start)]
    first, last = rng.choice(numbers)
    return rng.choice(
        [
            data[:start],
            data[:start] + bytes([data[start] ^ 1 << rng.randrange(8)]) + data[start + 1 :],
            data[:start] + data[other : other + 20] + data[start:],
            data[:start] + b"\xff" * 4 + data[start + 4 :],
            data[:start] + b"x" * 300 + data[start:],
            *[data[:first] + rng.choice(NUMBERS) + data[last:]] * 3,
        ]
    )


def _places(content):
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            yield content, key
            yield from _places(content[key])


def _with_another_value(content, rng):
    holder, key = rng.choice(list(_places(content)))
    holder[key] = rng.choice(VALUES)
    return content


def _damaged_by_kind(path, data, rng):
    if path.suffix == ".json" and rng.random() < 0.7:
        return json.dumps(_with_another_value(json.loads(data), rng)).encode()
    if path.suffix != ".safetensors":
        return _damaged(data, rng)
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.2:
        return _damaged(data[:end], rng) + data[end:]
    header = json.loads(data[8:end])
    ours = json.loads(header["__metadata__"]["patchwash"])
    del ours["checksum"]  # or nothing past it would be tried
    ours = _with_another_value(ours, rng)
    text = json.dumps(header | {"__metadata__": {"patchwash": json.dumps(ours)}}).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


def _idx(*shape):
    return struct.pack(f">I{len(shape)}I", 0x800 + len(shape), *shape)


def _table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def _write_classifier(path):
    for name in "ab":
        (path.parent / name).mkdir()
        Image.new("RGB", (8, 8)).save(path.parent / name / "1.png")
    model = new_classifier(path.parent, "per-class-vae" if "vae" in path.name else "small-cnn")
    noisy = "noisy" in path.name
    save_classifier(
        PixelDP(model, first_layer="normalise", shape=(3, 8, 8)) if noisy else model, path
    )


def _write_detector(path):
    SmallDetector("small", ["cat"], GridNet("test_resnet", 1), 32).save(path, {})


def _write_onnx(path):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }"""
    onnx.save(onnx.parser.parse_model(text), path)


def _draw(path):
    scene = Scene(load_meshes(path.with_suffix(".obj")))
    return scene.render(scene.orbit(30, 20, size=16)).images


def _boxes(path):
    data = load_boxed(path.parent)
    return data.objects(["cat", "dog"])[0].boxes if data.labelled else torch.zeros(0)


def _labelled(path):
    listing = list_labelled(path)
    return read_listing(listing, *describe_listing(listing))[0][0]


def _answer(path):
    model = load_model(path)
    if isinstance(model, SmallDetector):
        model.label_of("cat")
        return model.candidates(torch.rand(1, 3, 32, 32)).boxes
    return (
        model(model.preprocess(np.zeros((9, 9, 3), np.uint8))[None]) if model.preprocess else None
    )


def _bend(path):
    return ClothWarp.load(path).field((4, 4), torch.zeros(1, 1))


CHART = np.random.default_rng(0).integers(0, 256, (14, 6))
IMAGES, LABELS = _idx(2, 2, 2) + bytes(8), _idx(2) + bytes([0, 1])
YOLO = {"a.txt": "0 0.5 0.5 0.2 0.4\n1 0.1 0.1 0.5 0.1 0.5 0.6\n"}
YAML = {"data.yaml": "nc: 2\nnames:\n  0: cat\n  1: dog\n"}
# The first file of each is damaged.
CASES = {
    "obj": (_draw, {"a.obj": OBJ, "a.mtl": MTL}),
    "mtl": (_draw, {"a.mtl": MTL, "a.obj": OBJ}),
    "coco": (_boxes, {"annotations.json": json.dumps(COCO)}),
    "yolo": (_boxes, YOLO | YAML),
    "yaml": (_boxes, YAML | YOLO),
    "labels": (_labelled, {"labels.csv": "file,label\na.png,0\nb.png,1\n"}),
    "idx": (_labelled, {"images-idx3-ubyte": IMAGES, "labels-idx1-ubyte": LABELS}),
    "gz": (
        _labelled,
        {"images-idx3-ubyte.gz": gzip.compress(IMAGES, mtime=0), "labels-idx1-ubyte": LABELS},
    ),
    "cloth": (_bend, {"a.csv": _table("x,y,x',y'", CHART[:5, :4])}),
    "printer": (
        lambda path: PrinterMap.load(path)(torch.rand(3, 2, 2)),
        {"a.csv": _table("r,g,b,r',g',b'", CHART)},
    ),
    "classifier": (_answer, {"plain.safetensors": _write_classifier}),
    "noisy": (_answer, {"noisy.safetensors": _write_classifier}),
    "vaes": (_answer, {"vaes.safetensors": _write_classifier}),
    "vae": (
        lambda path: load_vae(path)(torch.rand(1, 1, 4, 4)),
        {"a.safetensors": lambda path: save_classifier(Vae((1, 4, 4), 2, 4), path)},
    ),
    "detector": (_answer, {"a.safetensors": _write_detector}),
    "onnx": (_answer, {"a.onnx": _write_onnx}),
}


def damaged_copies(case, folder, rounds):
    """Writes each in turn, and yields what reads it."""
    read, files = CASES[case]
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8), "red").save(folder / name)
    for name, content in files.items():
        if callable(content):
            content(folder / name)
        else:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    path, rng = folder / next(iter(files)), random.Random(case)
    read(path)
    whole = path.read_bytes()
    for _ in range(rounds):
        path.unlink()  # an earlier one may still be mapped
        path.write_bytes(_damaged_by_kind(path, whole, rng))
        yield lambda: read(path)


@pytest.mark.parametrize("case", CASES)
def test_a_damaged_file_is_read_or_refused(case, tmp_path):
    refused = 0
    for read in damaged_copies(case, tmp_path, ROUNDS):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                result = read()
            assert result is None or result.isfinite().all()
        except pw.PatchwashError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 2, 2), "should hold 8 values but holds more"), ((2**31, 28, 28), "too many to unpack")],
)
def test_a_gzip_bomb_is_not_unpacked(tmp_path, shape, message):
    bomb = gzip.compress(_idx(*shape)) + gzip.compress(bytes(2**20)) * 2**12
    (tmp_path / "images-idx3-ubyte.gz").write_bytes(bomb)
    (tmp_path / "labels-idx1-ubyte").write_bytes(LABELS)
    with pytest.raises(pw.PatchwashError, match=message):
        list_labelled(tmp_path)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_only_the_middle_of_a_sliver_is_enlarged(axes):
    pixels = np.zeros((1, 2_000_000, 3), np.uint8)
    pixels[:, 999_990:1_000_010] = 255
    assert Preprocess((224, 224), (256, 256))(pixels.transpose(axes)).min() == 1


def test_declared_sizes_meet_the_weights_before_memory_is_taken(tmp_path):
    _write_classifier(path := tmp_path / "plain.safetensors")
    tensors, info = load_tensors(path, KIND)
    info["origin"]["settings"]["hidden"] = 10**10
    save_tensors(path, KIND, tensors, info)
    with pytest.raises(pw.PatchwashError, match="does not fit small-cnn"):
        load_model(path)


def test_a_face_that_would_take_hours_is_refused(tmp_path):
    corners = np.random.default_rng(0).random((8000, 2))
    lines = [*(f"v {x} {y} 0" for x, y in corners), "f " + " ".join(map(str, range(1, 8001)))]
    (tmp_path / "a.obj").write_text("\n".join(lines))
    with pytest.raises(pw.PatchwashError, match="8000 corners"):
        load_meshes(tmp_path / "a.obj")


@pytest.mark.parametrize("name", ["resnet18", "fcos_resnet50_fpn"])
def test_weights_that_cannot_be_downloaded(name, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(pw.PatchwashError, match=f"cannot download the weights of {name}.*no route"):
        load_model(f"torchvision/{name}")
