"""What the Ray tests audit. Workers import this too, and so get the short presets."""

import os
from pathlib import Path

import torch
from torch import nn

from patchwash.audit import presets

presets.PRESETS["tiny"] = presets.Preset(100, 2, 2, 4, 3, False, 1, 4)
presets.DETECTOR_PRESETS["tiny"] = presets.DetectorPreset(6, 2, 3, 0, 2, 64, False)
presets.GARMENT_PRESETS["tiny"] = presets.GarmentPreset(3, 3, (5.0,), 1, 2, 1, 0, 1, 32, False)


def linear():
    with Path("loads").open("a") as file:
        print(os.getpid(), file=file)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    model.class_names = ["ant", "bee", "cat"]
    return model


class Noisy(nn.Module):
    """Random, so that a draw out of turn shows."""

    def forward(self, images):
        return images + 0.02 * torch.randn_like(images)
