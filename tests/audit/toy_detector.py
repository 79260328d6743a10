"""A detector with known answers: it finds blue things in two fixed places, unless they are red."""

import torch
from torch import nn

from patchwash.models.detectors.detector import Candidates, Detector

SHAPE = (64, 96)
PLACES = torch.tensor([[4.0, 4, 44, 60], [52, 4, 92, 60]])


class Toy(Detector):
    def __init__(self, gain=100.0, blind=False):
        super().__init__("toy", ["cat", "person"])
        self.gain, self.blind = nn.Parameter(torch.tensor(gain)), blind

    def candidates(self, images):
        images = images.detach() if self.blind else images
        height, width = images.shape[2:]
        boxes = (PLACES * torch.tensor([width / SHAPE[1], height / SHAPE[0]] * 2)).to(images.device)
        means = [images[..., y:y2, x:x2].mean((2, 3)) for x, y, x2, y2 in boxes.int().tolist()]
        red, green, blue = torch.stack(means, 1).unbind(2)
        logits = torch.where(blue > 0.6, 4.0, -20.0) - self.gain * (red - green)
        classes = torch.stack([torch.full_like(logits, -20), logits], 2)
        return Candidates(boxes.expand(len(images), -1, -1), logits, classes, classes)

    def detect(self, images, threshold):
        found = self.candidates(images)
        scores, labels = found.scores.max(2)
        return [
            {"boxes": b[s > threshold], "scores": s[s > threshold], "labels": n[s > threshold]}
            for b, s, n in zip(found.boxes, scores, labels, strict=True)
        ]


class Unred(nn.Module):
    """Undoes all that the toy minds, in the columns up to a share of the width."""

    def __init__(self, reach=1.0):
        super().__init__()
        self.reach = reach

    def forward(self, images):
        cleaned, end = images.clone(), int(self.reach * images.shape[3])
        cleaned[:, 0, :, :end] = images[:, 1, :, :end]
        return cleaned


class Wary(nn.Module):
    """Removes only what is very red, so a paler patch slips by."""

    def score(self, images):
        return 20 * (images[:, :1] - images[:, 1:2] - 0.6)

    def locate(self, images):
        return (self.score(images) > 0).float()

    def forward(self, images):
        return torch.where(self.locate(images) > 0, 0.5, images)


def scenes(count=15):
    """Grey photos, each a little different, with a blue thing in both places."""
    images = torch.full((count, 3, *SHAPE), 0.4)
    images[:, 2] += torch.arange(count)[:, None, None] / 255
    for left, top, right, bottom in PLACES.int().tolist():
        images[:, 2, top:bottom, left:right] = 1
    return images, [PLACES] * count
