import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

PIECEWISE = [
    nn.ReLU,
    lambda: nn.ReLU(inplace=True),
    lambda: nn.LeakyReLU(0.2, inplace=True),
    nn.ReLU6,
    lambda: nn.Hardtanh(-0.3, 0.4),
]
SMOOTH = [nn.Sigmoid, nn.Tanh, nn.Softplus, nn.ELU, nn.SELU, nn.CELU, nn.Hardsigmoid, nn.Softsign]
POOLS = [
    nn.Identity,
    lambda: nn.MaxPool2d(2, ceil_mode=True),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d((2, 3)),
    lambda: nn.AdaptiveMaxPool2d((3, 2)),
]


class RandomNet(nn.Module):
    """Every kind of supported operation, for 1 x 5 x 4 images and three classes."""

    def __init__(self, seed, smooth):
        super().__init__()
        pick = random.Random(seed).choice
        activations = PIECEWISE + SMOOTH * smooth
        mode = pick(["zeros", "reflect", "replicate", "circular"])
        self.stem = nn.Conv2d(1, 2, 3, pick([1, (1, 2)]), 1, padding_mode=mode)
        self.norm = nn.BatchNorm2d(2)
        for vector in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            vector.data.normal_(0, 0.7)
        self.norm.running_var.uniform_(0.3, 2)
        self.branch = nn.Conv2d(2, 2, 3, padding="same", dilation=pick([1, 2]), groups=pick([1, 2]))
        self.first, self.second, self.third = (pick(activations)() for _ in range(3))
        self.pool, self.dim = POOLS[seed % len(POOLS)](), pick([1, 2, -1])
        self.hidden, self.head = nn.LazyLinear(6), nn.Linear(6, 3)
        self.eval()(torch.zeros(1, 1, 5, 4))

    def forward(self, images):
        x = self.first(self.norm(self.stem((images - 0.4) / 0.3)))
        y = self.branch(x)
        y -= 0.5 * x
        x = self.pool(torch.cat([self.second(y), 1 - x[:, :1] if self.dim == 1 else -x], self.dim))
        x = F.dropout(x.view(x.size(0), -1), 0.5, self.training)
        return self.head(self.third(self.hidden(x * 3)))


@pytest.fixture
def random_case():
    """A seeded network, images that touch both ends of the range, and its predictions."""

    def make(seed, count=6, smooth=True, dtype=torch.float32):
        torch.manual_seed(seed)
        model = RandomNet(seed, smooth)
        images = (torch.rand(count, 1, 5, 4) * 1.4 - 0.2).clamp(0, 1)
        with torch.no_grad():
            model.head.bias -= model(images).mean(0)  # or else one class would always win
            model, images = model.to(dtype), images.to(dtype)
            return model, images, model(images).argmax(1)

    return make
