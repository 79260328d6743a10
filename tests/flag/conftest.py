import pytest
import torch
from torch import nn

import patchwash as pw


def bars(count, seed):
    """Three classes of smooth 8 px images, with a little noise."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    ramp = torch.linspace(-1, 1, 8).expand(8, 8)
    pattern = torch.stack([ramp, ramp.T, -ramp])[labels, None]
    strength = 0.04 + 0.06 * torch.rand(count, 1, 1, 1, generator=generator)
    return 0.5 + strength * pattern + 0.01 * torch.randn(pattern.shape, generator=generator), labels


@pytest.fixture(scope="package")
def data():
    return bars(400, 0)


@pytest.fixture(scope="package")
def fresh():
    return bars(1500, 1)


@pytest.fixture(scope="package")
def model(data):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        convolution = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        net = nn.Sequential(
            *convolution, nn.Flatten(), nn.Linear(128, 12), nn.ReLU(), nn.Linear(12, 3)
        )
    pw.train.fit(net, data, epochs=8, batch_size=50, learning_rate=0.01)
    return net.eval()


@pytest.fixture(scope="package")
def flags(model, data):
    from patchwash.flag.files import KINDS

    return {
        kind: pw.train.fit_flag(kind, model, data, epochs=12 if kind == "subnetwork" else None)
        for kind in KINDS
    }
