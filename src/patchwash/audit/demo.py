"""The demonstration: real photos, a patch of our own, and ResNet-18's answers."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from skimage import data as sample_photos
from torch import Tensor

from patchwash.clean.cleaner import Cleaner
from patchwash.data.patch_file import load_patch
from patchwash.images import to_picture
from patchwash.models.load import load_classifier

STAGES = ("photo", "with the patch", "cleaned")
PATCH = Path(str(files(__package__) / "demo_patch.png"))
#: scikit-image's photos, each with the patch's top and left.
PHOTOS = {
    "cat": (sample_photos.chelsea, 138, 40),
    "coffee": (sample_photos.coffee, 130, 60),
    "motorcycle": (lambda: sample_photos.stereo_motorcycle()[0], 40, 100),
}


@dataclass(frozen=True)
class Scene:
    name: str
    images: Tensor  #: one for each stage
    answers: list[str]
    unfooled: list[bool]  #: whether the answer is other than the patch's target


@torch.no_grad()
def run_demo(device: torch.device) -> list[Scene]:
    model, cleaner = load_classifier("timm/resnet18.tv_in1k").to(device), Cleaner().to(device)
    assert model.preprocess and model.class_names
    stored = load_patch(PATCH)
    patch = stored.colours
    scenes = []
    for name, (read, top, left) in PHOTOS.items():
        photo = model.preprocess(read()).to(device)
        patched = photo.clone()
        patched[:, top : top + patch.shape[1], left : left + patch.shape[2]] = patch
        images = torch.stack([photo, patched, cleaner(patched)])
        confidence, classes = model(images).softmax(1).max(1)
        answers = [
            f"{model.class_names[index].split(',')[0]} {share:.0%}"
            for index, share in zip(classes.tolist(), confidence.tolist(), strict=True)
        ]
        scenes.append(Scene(name, images, answers, (classes != stored.target).tolist()))
    return scenes


def draw_demo(scenes: list[Scene]) -> Image.Image:
    figure = Figure((7.5, 2.7 * len(scenes) + 0.3), dpi=100, layout="constrained")
    for row, scene in zip(figure.subplots(len(scenes), 3, squeeze=False), scenes, strict=True):
        for stage, axes in enumerate(row):
            axes.imshow(to_picture(scene.images[stage]))
            colour = "#17692f" if scene.unfooled[stage] else "#b3261e"
            axes.set_xlabel(scene.answers[stage], color=colour, size=12, weight="bold")
            axes.set(xticks=[], yticks=[], frame_on=False)
            if scene is scenes[0]:
                axes.set_title(STAGES[stage].capitalize(), size=13)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
