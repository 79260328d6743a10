"""A detector whose best garment is known, and the green screen on which it works."""

import torch
from torch import nn
from torchvision.ops import masks_to_boxes

from patchwash.models.detectors.detector import Candidates, Detector

SCREEN = torch.tensor([0.0, 1.0, 0.0]).view(1, 3, 1, 1).repeat(1, 1, 32, 32)


class BlueBlind(Detector):
    """Boxes whatever is not a green screen, unless that is blue on average."""

    def __init__(self, limit=0.42, gradient=1.0):
        super().__init__("blue-blind", ["person"])
        self.limit, self.gradient = nn.Parameter(torch.tensor(limit)), gradient
        self.norm = nn.BatchNorm2d(3)

    def candidates(self, images):
        images = images.to(self.limit.dtype)
        self.norm(images)
        images = images.float()
        images = images.detach() + self.gradient * (images - images.detach()).nan_to_num()
        body = (images[:, 0] > 0.02) | (images[:, 2] > 0.02) | (images[:, 1] < 0.3)
        blue = (images[:, 2] * body).sum((1, 2)) / body.sum((1, 2)).clamp_min(1)
        logits = (20 * (self.limit - blue)).where(body.flatten(1).any(1), -9)[:, None]
        boxes = torch.cat([masks_to_boxes((each | ~each.any())[None]) for each in body])
        boxes[:, 2:] += 1
        return Candidates(boxes[:, None], logits, logits[..., None], logits[..., None])

    def detect(self, images, threshold):
        found = self.candidates(images)
        return [
            {
                "boxes": b[s > threshold],
                "scores": s[s > threshold],
                "labels": s[s > threshold].long(),
            }
            for b, s in zip(found.boxes, found.scores[..., 0], strict=True)
        ]


def keen():
    return BlueBlind(0.38)


def seeing_nothing():
    return BlueBlind(-1.0)


def channels():
    """A classifier that names the strongest colour."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, False))
    model[2].weight.data = 40 * torch.eye(3)
    return model
