import logging
import sys

import onnxruntime
import pytest
import torch

from patchwash import Cleaner
from patchwash.clean.learned import KIND
from patchwash.clean.locator_net import LocatorNet
from patchwash.clean.weights_file import save_weights


def run(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return [torch.from_numpy(each) for each in session.run(None, {"images": images.numpy()})]


def test_writes_one_file_and_replaces_it_only_when_told(cli, tmp_path):
    path = tmp_path / "new" / "cleaner.onnx"
    assert cli("export", "-o", path, "--method", "lgs").status == 0
    tvr = ("export", "-o", path, "--method", "tvr", "--block", 5, "--filler", "black")
    before, refused = path.read_bytes(), cli(*tvr)
    assert refused.status == 1 and "--overwrite" in refused.err
    assert path.read_bytes() == before
    assert cli(*tvr, "--overwrite").status == 0
    assert list(path.parent.iterdir()) == [path]
    images = torch.full((1, 3, 30, 30), 0.5)
    images[..., 7, 7] = 1
    assert torch.equal(run(path, images)[0], Cleaner("tvr", block=5, filler="black")(images))


def test_takes_own_weights_and_sensitivity_without_noise(cli, tmp_path, recwarn, caplog):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        net = LocatorNet()
    for head in (net.head, net.near_head):
        head.weight.data.zero_()
        head.bias.data.fill_(1)
    weights, path = tmp_path / "own.safetensors", tmp_path / "cleaner.onnx"
    save_weights(net, weights, KIND, {"threshold": 2.0})
    images = torch.ones(1, 3, 20, 20)
    assert not Cleaner(weights=weights).locate(images).any()
    result = cli(
        "export", "-o", path, "--weights", weights, "--sensitivity", 1, "--filler", "pyramid"
    )
    assert (result.status, result.err, list(recwarn)) == (0, "", [])
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    cleaned, mask = run(path, images)
    assert mask.all()
    assert torch.equal(cleaned, Cleaner(weights=weights, sensitivity=1, filler="pyramid")(images))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--method", "magic"), "unknown method"),
        (("--method", "lgs", "--block", 8), "setting of the method 'tvr'"),
        (("--sensitivity", 2), "must lie in [0, 1]"),
        (("--method", "tvr", "--filler-weights", "absent.safetensors"), "absent.safetensors"),
    ],
)
def test_bad_settings_give_one_line_and_no_file(cli, tmp_path, arguments, message):
    result = cli("export", "-o", tmp_path / "cleaner.onnx", *arguments)
    assert result.status == 1 and message in result.err and result.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_names_the_missing_extra(cli, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "patchwash.export.graph", raising=False)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = cli("export", "-o", tmp_path / "cleaner.onnx", "--method", "lgs")
    assert result.status == 1
    assert result.err == "error: export needs an extra: pip install 'patchwash[onnx]'\n"
