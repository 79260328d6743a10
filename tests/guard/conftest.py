import pytest
import torch
from torch import nn


class Backdoored(nn.Module):
    """Class 0 if dark and 1 if bright, but any pure magenta outvotes that for class 2."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 2, 1), nn.Conv2d(2, 2, 1, bias=False)
        self.first.weight.data = torch.tensor([[0.0, 1, 0], [10, -20, 10]]).view(2, 3, 1, 1)
        self.first.bias.data = torch.tensor([0.0, -14])
        self.second.weight.data = torch.eye(2).view(2, 2, 1, 1)

    def forward(self, images):
        maps = self.second(self.first(images.expand(-1, 3, -1, -1)).relu())
        bright, trigger = maps.mean((2, 3)).unbind(1)
        return torch.stack([20 - 40 * bright, 40 * bright - 20, 200 * trigger - 10], 1)


@pytest.fixture
def model():
    return Backdoored().eval()


@pytest.fixture
def scenes():
    """Clean 64 px images, their labels, the same with a 14 px trigger, and its mask."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(6) % 2
    noise = 0.05 * torch.rand(6, 1, 64, 64, generator=generator)
    clean = (0.25 + 0.45 * labels.view(-1, 1, 1, 1) + noise).repeat(1, 3, 1, 1)
    mask = torch.zeros(6, 1, 64, 64, dtype=torch.bool)
    for each, (y, x) in zip(
        mask, [(0, 0), (50, 50), (0, 27), (25, 25), (41, 3), (9, 50)], strict=True
    ):
        each[:, y : y + 14, x : x + 14] = True
    magenta = torch.tensor([1.0, 0, 1]).view(3, 1, 1)
    return clean, labels, magenta.where(mask, clean), mask
