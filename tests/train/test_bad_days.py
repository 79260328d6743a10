import copy
import json
import random
import resource
import signal
import threading
from contextlib import contextmanager

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from patchwash.data.tensor_file import save_tensors
from patchwash.errors import PatchwashError
from patchwash.flag.base import Flag
from patchwash.train import batches, checkpoint, cross_entropy, fit, fit_flag
from patchwash.train.ahead import ahead

DATA = torch.rand(24, 1, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 2
STEPS = [1, 2, 3, 4, 5, 6]


@pytest.fixture(autouse=True)
def usual_handlers():
    numbers = signal.SIGINT, signal.SIGTERM
    earlier = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    assert set(map(signal.signal, numbers, earlier)) == {signal.default_int_handler}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "net.safetensors"


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))


def run(output, at_third=lambda: None, **settings):
    """The steps that were done."""
    done = []

    def on_progress(step, *_):
        done.append(step)
        if step == 3:
            at_third()

    fit(new_net(), DATA, epochs=1, batch_size=4, output=output, on_progress=on_progress, **settings)
    return done


def interrupt(output, number=signal.SIGINT, times=1):
    with pytest.raises(KeyboardInterrupt):
        run(output, lambda: [signal.raise_signal(number) for _ in range(times)])
    return checkpoint.path_for(output)


def is_as_if_never_stopped(output):
    run(whole := output.with_name("whole.safetensors"))
    tidy = sorted(output.parent.iterdir()) == [output, whole]
    return tidy and output.read_bytes() == whole.read_bytes()


@contextmanager
def disk_to_fill():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda room=100: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_loses_no_step(output, number):
    interrupt(output, number)
    assert run(output) == STEPS[3:] and is_as_if_never_stopped(output)


def test_a_second_ctrl_c_does_not_wait(output):
    interrupt(output, times=2)
    assert run(output) == STEPS[1:] and is_as_if_never_stopped(output)


def test_a_programs_own_handler_is_called_and_may_let_the_run_go_on(output):
    calls = []
    usual = signal.signal(signal.SIGTERM, lambda number, _: calls.append(number))
    assert run(output, lambda: signal.raise_signal(signal.SIGTERM)) == STEPS
    signal.signal(signal.SIGTERM, usual)
    assert calls == [signal.SIGTERM]


def test_another_thread_may_train(output):
    (thread := threading.Thread(target=run, args=[output])).start()
    thread.join()
    assert is_as_if_never_stopped(output)


def test_a_full_disk_in_mid_run_keeps_the_last_checkpoint(output, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    with disk_to_fill() as fill, pytest.raises(PatchwashError, match=r"write .*\.checkpoint: File"):
        run(output, fill)
    assert run(output) == STEPS[2:] and is_as_if_never_stopped(output)


def test_a_full_disk_at_the_end_keeps_the_old_output_and_the_checkpoint(output):
    output.write_bytes(b"old")
    with disk_to_fill() as fill, pytest.raises(PatchwashError, match=r"net.safetensors: .*resume"):
        run(output, fill)
    assert output.read_bytes() == b"old"
    assert run(output) == STEPS[1:] and is_as_if_never_stopped(output)


def test_the_output_is_written_where_only_it_still_fits(output):
    run(output)
    room = output.stat().st_size
    output.unlink()
    with disk_to_fill() as fill:
        run(output, lambda: fill(room))
    assert is_as_if_never_stopped(output)


def test_a_flag_stopped_in_its_calibration_is_not_trained_again(output, monkeypatch):
    model, labels = new_net(), []
    data = DATA[0], model(DATA[0]).argmax(1)
    settings = {"false_alarms": 0.5, "epochs": 2, "output": output}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Flag, "calibrate", lambda *_: signal.raise_signal(signal.SIGINT))
        fit_flag("subnetwork", model, data, **settings)
    fit_flag("subnetwork", model, data, on_progress=lambda *a: labels.append(a[2]), **settings)
    resumed = output.read_bytes()
    fit_flag("subnetwork", model, data, **settings)
    assert set(labels) <= {"Reading", "Calibrating"} and output.read_bytes() == resumed
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("fault", ["loss", "weight", "buffer"])
def test_nan_in_the_last_step_leaves_no_weights_file(output, fault):
    model = new_net()
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    model.register_parameter("unused", nn.Parameter(torch.ones(1)))

    def loss(model, images, labels, progress):
        scale = torch.nan if progress == 1 else 1
        {"weight": model.unused.data, "buffer": model.mask}.get(fault, torch.ones(1)).mul_(scale)
        return cross_entropy(model, images, labels) * (scale if fault == "loss" else 1)

    with pytest.raises(PatchwashError, match=r"diverged.* step 6"):
        fit(model, DATA, loss, epochs=1, batch_size=4, output=output)
    assert list(output.parent.iterdir()) == [checkpoint.path_for(output)]
    assert not any(each.isnan().any() for each in load_file(checkpoint.path_for(output)).values())


def test_a_checkpoint_with_any_bytes_changed_is_refused_or_reads_the_same(output):
    path, rng = interrupt(output), random.Random(0)
    whole, (tensors, step) = path.read_bytes(), copy.deepcopy(checkpoint.stored_state(output, {}))
    for _ in range(300):
        at, data = rng.randrange(len(whole) // rng.choice((1, 4))), bytearray(whole)
        end = rng.choice((at, at + 1, at + 1, at + 1, len(whole)))
        data[at:end] = rng.choice((b"", b"9", b"9" * 20, rng.randbytes(1), whole[:at]))
        path.write_bytes(data)
        try:
            found = checkpoint.stored_state(output, {})
        except PatchwashError as error:
            assert "start afresh" in str(error)
        else:
            torch.testing.assert_close(found, (tensors, step), rtol=0, atol=0)


def test_an_edited_or_foreign_checkpoint_is_refused_and_kept(output):
    tensors = copy.deepcopy(load_file(path := interrupt(output)))
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["patchwash"])
    cases = [(tensors, each) for each in (None, [], {}, {"kind": header["kind"]})]
    for junk in (None, "x", -1, [], {}):
        cases += [(tensors, header | {"info": junk})]
        cases += [(tensors, header | {"info": header["info"] | {k: junk}}) for k in header["info"]]
    for name in list(tensors)[::3]:
        cases += [({key: each for key, each in tensors.items() if key != name}, header)]
        cases += [(tensors | {name: tensors[name][None]}, header)]
    for content, metadata in cases:
        save_file(content, path, {"patchwash": json.dumps(metadata)})
        with pytest.raises(PatchwashError, match="start afresh"):
            run(output)
    save_tensors(path, "a classifier", tensors, {})
    with pytest.raises(PatchwashError, match="holds a classifier"):
        run(output)
    assert list(output.parent.iterdir()) == [path]


def test_a_checkpoint_of_other_networks_is_refused_even_with_the_same_recipe(output):
    list(checkpoint.Checkpoint(output, {"sides": (1, 2)}, nn.Linear(2, 2), []).remaining(1))
    with pytest.raises(PatchwashError, match=r"other settings \(networks\)"):
        list(checkpoint.Checkpoint(output, {"sides": (1, 2)}, nn.Linear(2, 3), []).remaining(1))


def test_reading_ahead_changes_nothing(output, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_BYTES_HELD", 0)
    interrupt(output)
    assert run(output, workers=2) == STEPS[3:] and is_as_if_never_stopped(output)
    made = []
    with ahead(lambda step: made.append(step) or 1 / (7 - step), 8, 3) as result_of:
        assert [result_of(step) for step in (5, 6)] == [0.5, 1]
        with pytest.raises(ZeroDivisionError):
            result_of(7)
    assert sorted(made) == [5, 6, 7]
