"""How much of an attack's step lies outside the detector's own forward and backward pass.

python benchmarks/detector_step.py [NAME [STEPS [METHOD ...]]]

One thread, CPU time, 256 px, batches of 8. The first step of each method is not counted.
"""

import sys
import time
from dataclasses import replace
from statistics import median

import torch
from common import data, header, row

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.attacks.crops import Crops
from patchwash.attacks.detector_patches import METHODS, Plan
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.data.boxed import load_boxed
from patchwash.models.detectors.detector import Detector

SIZE, PHOTOS = 256, 8


class OnTheWayBack(torch.autograd.Function):
    """The identity. It calls `note` when the gradients of all its tensors have arrived."""

    @staticmethod
    def forward(context, note, *tensors):
        context.note = note
        context.set_materialize_grads(False)
        return tuple(each.view_as(each) for each in tensors)

    @staticmethod
    def backward(context, *gradients):
        context.note()
        return None, *gradients


class Timed(Detector):
    """Adds up the time in the search copy of a detector, forwards and backwards."""

    def __init__(self, detector, sample):
        super().__init__(detector.name, detector.class_names)
        self.quick, self.seconds = detector.quick_copy(sample, bfloat16=True).candidates, 0.0

    def enter(self):
        self.seconds -= time.process_time()

    def leave(self):
        self.seconds += time.process_time()

    def candidates(self, images):
        self.enter()
        found = self.quick(*OnTheWayBack.apply(self.leave, images))
        self.leave()
        parts = {name: part for name, part in vars(found).items() if part is not None}
        marked = OnTheWayBack.apply(self.enter, *parts.values())
        return replace(found, **dict(zip(parts, marked, strict=True)))

    def detect(self, images, threshold):
        raise NotImplementedError("a search needs no final detections")


def step_times(timed, crops, method, steps):
    """The median seconds of a step, and of its part outside the detector."""
    marks = []
    plan = Plan.of(
        method,
        steps=steps + 1,
        warm_up=0,
        on_step=lambda _: marks.append((time.process_time(), timed.seconds)),
    )
    victim = DetectorVictim(timed, "person")
    with victim.session(0, torch.device("cpu")) as generator:
        plan.train(victim, crops, generator)
    whole, inside = torch.tensor(marks, dtype=torch.float64).diff(dim=0).T
    return median(whole.tolist()), median((whole - inside).tolist())


def main(name="facebook/detr-resnet-50", steps=10, *methods):
    torch.set_num_threads(1)
    keep_freed_memory()  # as the command line does
    detector = pw.load_detector(name, SIZE).requires_grad_(False)
    photos = load_boxed(data("people-train")).first(PHOTOS)
    crops = Crops(photos.images, [each.boxes for each in photos.objects(["person"])], SIZE)
    # In a long run, each photo is decoded once and its crops are then remembered.
    sample = crops.sample(8 * len(crops), torch.Generator().manual_seed(0), torch.device("cpu"))
    timed = Timed(detector, sample.images[:1])
    header("Method", "Step, ms", "Outside the detector, ms", "Share")
    for method in methods or METHODS:
        whole, outside = step_times(timed, crops, method, int(steps))
        row(method, f"{1000 * whole:.0f}", f"{1000 * outside:.0f}", f"{outside / whole:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
