import pytest
import torch
from torch import nn


@pytest.fixture
def task():
    """A linear model that is right on all of its 30 images, and easily fooled."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 4))
    model[1].weight.data *= 20
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    images = torch.randint(112, 144, (30, 3, 16, 16)) / 255
    return model, (images, model(images).argmax(1))


@pytest.fixture(autouse=True)
def short_preset(monkeypatch):
    from patchwash.audit.presets import PRESETS, Preset

    monkeypatch.setitem(PRESETS, "quick", Preset(100, 12, 10, 60, 6, False, 3, 60))
