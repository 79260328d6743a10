import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from patchwash.data.atomic import atomic_path
from patchwash.errors import PatchwashError, check_extra


def throw(error):
    raise error


def fill_the_disk():
    with atomic_path(Path("out.onnx")) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")


def fail_while_interrupted():
    try:
        raise KeyboardInterrupt
    finally:
        raise RuntimeError("a library's own error")


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (lambda: throw(KeyboardInterrupt), 130, "interrupted"),
        (fail_while_interrupted, 130, "interrupted"),
        (lambda: bytearray(1 << 60), 1, "out of memory"),
        (lambda: torch.empty(1 << 58), 1, "out of memory"),
        (lambda: throw(torch.OutOfMemoryError("CUDA out of memory. Tried")), 1, "--device cpu"),
        (fill_the_disk, 1, "cannot write out.onnx: No space left"),
        (Path("gone").read_text, 1, "gone: No such file"),
    ],
)
def test_a_bad_day_gets_one_line(cli, monkeypatch, tmp_path, fault, status, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("patchwash.cli.options.check_output", lambda *_: fault())
    result = cli("export", "-o", "out.onnx")
    assert result.status == status and words in result.err and result.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr("patchwash.cli.options.check_output", lambda *_: throw(RuntimeError))
    with pytest.raises(RuntimeError):
        cli("export", "-o", "out.onnx")


@pytest.mark.parametrize("option", ["--version", "--help"])  # one is buffered, and one flushes
def test_a_closed_pipe_gets_one_line(option):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "patchwash", option]
    run = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert run.returncode == 141 and "closed" in run.stderr and run.stderr.count("\n") == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(PatchwashError, match=r"export needs an extra: .*patchwash\[onnx\]"):
        check_extra("onnx", "export")


def test_an_error_before_any_progress_stands_alone(cli, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    result = cli("clean", tmp_path / "a.png", "-o", tmp_path / "out", "--device", "banana")
    assert result.status == 1 and result.err.startswith("error: ") and result.err.count("\n") == 1
