import pytest
import torch

from patchwash.errors import PatchwashError
from patchwash.models.hardware import pick_device


def test_auto_is_the_gpu_where_there_is_one():
    assert pick_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert pick_device(" CPU") == torch.device("cpu")


def test_a_named_device_is_used(device):
    assert pick_device(device.type) == device


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "", "meta", "cuda:-1", "xla"])
def test_a_missing_device_is_refused_in_a_line(name):
    with pytest.raises(PatchwashError, match=r"cannot use the device .* has cpu"):
        pick_device(name)


def test_the_device_refuses_what_a_gpu_does(device):
    there = torch.ones(2, device=device)
    for fault in (
        lambda: there + torch.ones(2),
        there.numpy,
        lambda: there.normal_(generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            fault()
    assert (there + torch.tensor(1.0))[torch.tensor([0])].tolist() == [2]
