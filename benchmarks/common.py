"""What the benchmarks share: the evaluation data, the pasting protocol, timing and tables."""

import os
import statistics
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import patchwash as pw
from patchwash.attacks.batch import read_batch
from patchwash.attacks.ready_made import ready_threat
from patchwash.audit.intervals import wilson
from patchwash.data.patch_file import load_patches
from patchwash.models.fit import load_data_for
from patchwash.models.quick.search import search_copy

MODELS = {
    "ResNet-18": "timm/resnet18.tv_in1k",
    "VGG16": "timm/vgg16.tv_in1k",
    "Inception v3": "timm/inception_v3.tv_in1k",
    "ViT-B/16": "google/vit-base-patch16-224",
}
FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
DETECTOR = os.environ.get("DETECTOR", "small.safetensors")  #: from `patchwash train detector`
#: A bilinear paste comes with it.
CAMERA = pw.attacks.Camera(contrast=0, brightness=0, blur=(0.7, 0.7), noise=0, jpeg=(75, 75))


def data(*parts):
    if not os.environ.get("PATCHWASH_DATA"):
        sys.exit("set PATCHWASH_DATA to the folder of evaluation data")
    return Path(os.environ["PATCHWASH_DATA"], *parts)


@cache
def classifier(name="ResNet-18"):
    return pw.load_classifier(MODELS[name])


@cache
def _quick(name):
    """ResNet-18 runs as loaded. The large models run in bfloat16 where the hardware has it."""
    if name == "ResNet-18":
        return classifier(name).to(memory_format=torch.channels_last)
    with torch.enable_grad():
        return search_copy(classifier(name).requires_grad_(False), photos(1)[0])


@cache
def photos(limit=None, folder="photos-eval"):
    """Resized to 256 and cropped to 224, for every model."""
    labelled = load_data_for(classifier(), data(folder), limit, check_accuracy=False)
    batch = read_batch(labelled, range(len(labelled)), torch.device("cpu"))
    return batch.images, batch.labels


def patches(kind):
    return load_patches(data("patches", kind))


def pasted(images, stored, copies=1, pose=None, camera=None):
    """Each image gets the next of the stored patches. Returns images, true masks and targets."""
    generator, outputs = torch.Generator().manual_seed(0), []
    for index, image in enumerate(images):
        patch = stored[index % len(stored)]
        threat, colours = ready_threat(patch.colours, patch.outline, copies, pose, camera)
        draws = threat.draw(1, generator, "cpu")
        outputs.append(threat.apply(colours, image[None], None, draws)[:2])
    attacked, masks = (torch.cat(each) for each in zip(*outputs, strict=True))
    targets = [stored[index % len(stored)].target or 0 for index in range(len(images))]
    return attacked, masks > 0, torch.tensor(targets)


@torch.no_grad()
def batched(function, *tensors):
    return torch.cat([function(*part) for part in zip(*(t.split(4) for t in tensors), strict=True)])


def logits(images, model="ResNet-18"):
    return batched(_quick(model), images)


def top(scores, labels, k=1):
    return (scores.topk(k).indices == labels[:, None]).any(1)


def percent(hits, interval=False):
    text = f"{100 * hits.float().mean():.1f}"
    low, high = wilson(int(hits.sum()), len(hits))
    return f"{text} ({100 * low:.0f}-{100 * high:.0f})" if interval else text


def with_grain(image):
    """A sensor's noise: an enlarged picture would be unduly quick to code."""
    pixels = np.array(image).clip(0, 247)
    pixels += np.random.default_rng(0).integers(0, 8, (*pixels.shape[:2], 1), np.uint8)
    return Image.fromarray(pixels)


def telea(pixels, holes):
    """OpenCV's fill of N x H x W x 3 bytes."""
    import cv2

    return [cv2.inpaint(x, m, 3, cv2.INPAINT_TELEA) for x, m in zip(pixels, holes, strict=True)]


def camera_rays(view, samples=1):
    """Origins on the near plane and directions, for `samples` along each side of every pixel."""
    y, x = (np.indices([samples * side for side in view.size]).reshape(2, -1) + 0.5) / samples - 0.5
    rays = np.stack([x, y, np.ones_like(x)], 1) @ np.linalg.inv(view.intrinsics).T
    pose = np.array(view.pose)
    return (rays * view.near - pose[:, 3]) @ pose[:, :3], rays @ pose[:, :3]


def median_seconds(functions, rounds):
    """Time the functions in turn, round after round, so that a busy moment hits all alike."""
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[1:]) for taken in times]


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_sections(*sections):
    """Run the sections named on the command line, or all of them."""
    by_name = {section.__name__: section for section in sections}
    for name in sys.argv[1:] or by_name:
        if name not in by_name:
            sys.exit(f"choose from {', '.join(by_name)}")
        print(f"\n## {by_name[name].__doc__}")
        by_name[name]()
