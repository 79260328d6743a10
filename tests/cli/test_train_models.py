import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import patchwash as pw
from patchwash.cli.train_models import _warn_if_collapsed
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.models.fit import load_data_for, load_training_data
from patchwash.models.model_file import KIND

OWN_CODE = """
from pathlib import Path
from torch import nn

Path("imported").touch()

def build(hidden=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(144, hidden), nn.Linear(hidden, 2))

def wider():
    return build(5)
"""


def pixels(count, *shape):
    """Dark images for class 0 and bright ones for class 1, in turn."""
    levels = (np.arange(count) % 2 * 200).reshape(-1, *[1] * len(shape))
    return (levels + np.random.default_rng(count).integers(0, 50, (count, *shape))).astype("u1")


def write_idx(prefix, count):
    for kind, array in (("images", pixels(count, 12, 12)), ("labels", np.arange(count) % 2)):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        name = f"{prefix}-{kind}-idx{array.ndim}-ubyte"
        Path(name).write_bytes(header + array.astype("u1").tobytes())


def write_folders(*names, shape=(10, 14)):
    for index, picture in enumerate(pixels(8 * len(names), *shape, 3)):
        (folder := Path("pictures", names[index % len(names)])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{index}.png")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idx").mkdir()
    write_idx("idx/train", 64)
    write_idx("idx/t10k", 20)


def train(cli, *arguments, data="idx", output="net.safetensors"):
    return cli("train", *arguments, "--data", data, "-o", output, "--batch-size", 16)


@pytest.mark.parametrize(
    ("arguments", "loss"),
    [
        ("classifier --model Small_MLP", "cross_entropy"),
        ("adversarial", "PgdLoss(eps=0.1, steps=5, norm='linf')"),
        ("adversarial --method FGSM --eps 51/255", "PgdLoss(eps=0.2, steps=1, norm='linf')"),
        ("adversarial --norm L2 --eps 1 --steps 2", "PgdLoss(eps=1.0, steps=2, norm='l2')"),
        ("adversarial --method patch --patch-size 3", "PatchLoss(patch_size=3, steps=5)"),
        ("masked --patch-size 2", "MaskedLoss(patch_size=2, masks_per_side=6"),
    ],
)
def test_a_trained_file_is_a_model(cli, arguments, loss):
    result = train(cli, *arguments.split(), "--epochs", 6)
    assert (result.status, result.out) == (0, "net.safetensors\n") and "warning" not in result.err
    assert loss in load_tensors(Path("net.safetensors"), KIND)[1]["recipe"]["loss"]
    model = pw.load_classifier("net.safetensors")
    data = load_data_for(model, "idx")
    assert model(data.stack(range(20))).argmax(1).tolist() == data.labels


def test_class_names_and_preprocessing_survive_fine_tuning_and_reach_other_commands(cli):
    write_folders("night", "day")
    train(cli, "classifier", data="pictures", output="a+b.safetensors")
    train(cli, "masked", "--patch-size", 2, "--model", "a+b.safetensors", data="pictures")
    Path("a+b.safetensors").unlink()
    model = pw.load_classifier("net.safetensors")
    assert model.class_names == ["day", "night"] and model.preprocess.size == (10, 14)
    assert model(torch.zeros(1, 1, 30, 30)).argmax() == 1
    arguments = "--model net.safetensors --data pictures --patch-size 2 --limit 2 -o out.json"
    assert cli("certify", "patch-cleanser", *arguments.split()).status == 0
    assert json.loads(Path("out.json").read_text())["accuracy"]["clean"]["value"] == 1


@pytest.mark.parametrize(
    ("folders", "names", "count"),
    [(("0", "2"), None, 3), (("2019", "2024"), ["2019", "2024"], 2)],
)
def test_numbers_are_indices_unless_they_are_sparse(folders, names, count):
    write_folders(*folders, shape=(448, 20))
    model = pw.train.new_classifier("pictures")
    assert model.class_names == names and model.preprocess.size == (224, 10)
    assert model(load_training_data(model, "pictures").stack([0])).shape == (1, count)


def test_training_takes_the_training_split():
    model = pw.train.new_classifier("idx")
    data = load_training_data(model, "idx")
    assert (len(data), len(load_data_for(model, "idx", check_accuracy=False))) == (64, 20)
    assert torch.equal(data.stack([5, 2]), torch.stack([data[5][0], data[2][0]]))
    assert load_training_data(nn.Conv2d(1, 1, 1), "idx").labels == data.labels
    for file in Path("idx").glob("train*"):
        file.unlink()
    with pytest.raises(pw.PatchwashError, match="only a test split"):
        load_training_data(model, "idx")
    assert len(load_training_data(model, "idx/t10k-images-idx3-ubyte")) == 20


def test_a_file_never_imports_the_code_that_it_names(cli):
    Path("own.py").write_text(OWN_CODE)
    name = train(cli, "classifier", "--model", "own.py:build").out.strip()
    assert name == "own.py:build+net.safetensors"
    tensors, _ = load_tensors(Path("net.safetensors"), KIND)
    assert torch.equal(pw.load_classifier(name).net[1].weight, tensors["1.weight"])
    assert not torch.equal(pw.load_classifier("own.py:build").net[1].weight, tensors["1.weight"])
    with pytest.raises(pw.PatchwashError, match=r"1.weight is \(4, 144\) in the file"):
        pw.load_classifier("own.py:wider+net.safetensors")

    Path("imported").unlink()
    with pytest.raises(pw.PatchwashError, match=r"file.py:attribute\+net.safetensors"):
        pw.load_classifier("net.safetensors")
    for origin in ({"library": "own.py:build"}, {"library": name}, {"net": "own.py:build"}, {}):
        save_tensors(Path("net.safetensors"), KIND, tensors, {"origin": origin})
        with pytest.raises(pw.PatchwashError):
            pw.load_classifier("net.safetensors")
    assert not Path("imported").exists()


def test_a_library_model_is_rebuilt_from_its_name(cli):
    import timm
    from timm.models._hub import save_for_hf

    net = timm.create_model("test_resnet", num_classes=2)
    net.pretrained_cfg["input_size"] = (3, 32, 32)
    save_for_hf(net, "base", model_config={"label_names": ["a", "b"]}, safe_serialization=True)
    result = train(cli, "adversarial", "--model", "local-dir:base", "--limit", 4, "--epochs", 1)
    assert "eps=0.0313" in result.err
    base, tuned = map(pw.load_classifier, ("local-dir:base", "net.safetensors"))
    assert (tuned.preprocess, tuned.class_names) == (base.preprocess, ["a", "b"])
    assert 0 < (tuned.net.fc.weight - base.net.fc.weight).abs().max() < 1e-3


def test_other_files_are_refused_by_name():
    save_file({"weight": torch.ones(1)}, "foreign.safetensors")
    save_tensors(Path("locator.safetensors"), "a locator", {}, {})
    Path("cut.safetensors").write_bytes(b"\x10")
    for name, message in [
        ("foreign.safetensors", "only weights"),
        ("locator.safetensors", "holds a locator, not a classifier"),
        ("cut.safetensors", "cannot read"),
        ("absent.safetensors", "does not exist"),
        ("small-cnn", "patchwash train"),
    ]:
        with pytest.raises(pw.PatchwashError, match=message):
            pw.load_classifier(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("adversarial --eps 8", "write eps as 8/255"),
        ("adversarial --eps 0.7", "write 8/255"),
        ("ibp --eps 0", "above 0"),
        ("adversarial --eps 1/0", "such as 0.1 or 8/255"),
        ("adversarial --eps nan", "such as 0.1 or 8/255"),
        ("adversarial --method trades", "unknown method"),
        ("adversarial --method patch --eps 0.1", "--eps does not apply"),
        ("adversarial --patch-size 3", "--patch-size does not apply"),
        ("masked", "32 px patch does not fit"),
    ],
)
def test_bad_options_leave_nothing_behind(cli, arguments, message):
    result = train(cli, *arguments.split())
    assert result.status and message in result.err and not list(Path().glob("net*"))


def test_l2_has_the_usual_budget_of_the_attacks(cli):
    result = train(cli, "adversarial", "--norm", "l2", "--epochs", 1)
    assert result.status == 0 and "PgdLoss(eps=1.5, steps=5, norm='l2')" in result.err


def test_a_model_that_beats_only_one_step_is_reported():
    class Dip(nn.Module):
        """Wrong near 0.55, which one step from 0.5 jumps over."""

        def __init__(self):
            super().__init__()
            self.height = nn.Parameter(torch.tensor(2.0))

        def forward(self, images):
            rival = self.height * (-(((images.mean((1, 2, 3)) - 0.55) / 0.045) ** 2)).exp()
            return torch.stack([torch.ones_like(rival), rival], 1)

    data = load_training_data(Dip(), (torch.full((16, 1, 1, 1), 0.5), torch.zeros(16).long()))
    with pytest.warns(UserWarning, match="16 survive FGSM"):
        _warn_if_collapsed(Dip(), data, 0.1, "linf")


def test_the_namespace_is_lazy():
    code = "import sys, patchwash as pw; pw.train; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
