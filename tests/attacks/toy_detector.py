"""A detector whose weakness is known: it finds a bright block, unless dark paint lies on it."""

import torch
from torch import nn
from torch.nn import functional

from patchwash.models.detectors.detector import Candidates, Detector


class Toy(Detector):
    def __init__(self, class_names=("car", "person"), channel=None, gradient=lambda x: x):
        super().__init__("toy", list(class_names))
        self.channel, self.gradient = channel, gradient
        self.norm = nn.BatchNorm2d(1)  # the identity, until someone runs it in training mode

    def candidates(self, images):
        grey = images.mean(1, keepdim=True) if self.channel is None else images[:, [self.channel]]
        grey = self.norm(self.gradient(grey).to(self.norm.weight.dtype)).float()
        bright = images.amax(1) > 0.8 * images.amax((1, 2, 3))[:, None, None]
        columns, rows = (_span(bright.any(dim)) for dim in (1, 2))
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        dark = (10 * (0.2 - functional.avg_pool2d(grey, 3, 1, 1))).sigmoid()
        inside_rim = -functional.max_pool2d(-inside.float(), 5, 1, 2)
        logits = 3 - 100 * (dark * inside_rim).sum((2, 3)) / inside.sum((2, 3)).clamp_min(1)
        starts = torch.stack([each.byte().argmax(1) for each in (columns, rows)], 1)
        ends = starts + torch.stack([columns.sum(1), rows.sum(1)], 1)
        classes = grey.new_tensor([9.0 if name == "person" else -9.0 for name in self.class_names])
        scores = logits[..., None] + classes - 9
        boxes = torch.cat([starts, ends], 1)[:, None].float()
        return Candidates(boxes, logits, classes.expand_as(scores), scores)

    def detect(self, images, threshold):
        found = self.candidates(images)
        scores, labels = found.scores.max(2)
        return [
            {"boxes": boxes[kept], "scores": score[kept], "labels": label[kept]}
            for boxes, score, label, kept in zip(
                found.boxes, scores, labels, scores > (threshold or 0.5), strict=True
            )
        ]


def _span(hits):
    return (hits.cumsum(1) > 0) & (hits.flip(1).cumsum(1).flip(1) > 0)


def toy():
    return Toy()


def reordered():
    return Toy(("person", "bus", "car"))


def red():
    return Toy(channel=0)


def blue():
    return Toy(("person", "car"), channel=2)


def detached():
    return Toy(gradient=torch.Tensor.detach)


def rounded():
    return Toy(gradient=lambda x: (255 * x).round() / 255)


def undefined():
    return Toy(gradient=lambda x: x + (x - x).abs().sqrt())


def classifier():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
