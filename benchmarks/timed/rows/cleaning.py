"""The cleaner, the guard, and the commands that clean."""

from collections import deque

import av
import numpy as np
import torch
from common import telea
from PIL import Image

import patchwash as pw
from patchwash.clean.generator import GeneratorFiller
from patchwash.clean.locator_net import LocatorNet
from patchwash.data.video_writer import ENCODERS
from timed import inputs
from timed.job import SETTING, Job, Row, command, fresh, row
from timed.passes import Given

NETS = LocatorNet, GeneratorFiller


def cleaner(*method, **settings):
    return pw.Cleaner(*method, **settings).to(SETTING.device)


@row("Cleaner", "loading the default")
def construct(_):
    return Job(cleaner)


@row("Cleaner.score", "{} patched photos", 6, call="score")
@row("Cleaner.locate", "{} patched photos", 6, call="locate")
@row("Cleaner.forward", "LGS, {} patched photos", 6, method="lgs")
@row("Cleaner.forward", "TVR, {} patched photos", 6, method="tvr")
@row("Cleaner.forward", "{} clean photos", 6, patched=False)
@row("Cleaner.forward", "{} patched photos", 6)
def batch(count, call="forward", method="learned", patched=True):
    function, images = getattr(cleaner(method), call), inputs.pictures(count, patched=patched)
    return Job(lambda: function(images), NETS)


@row("Cleaner.fill", "pyramid, {} photos", 6, filler="pyramid")
@row("Cleaner.fill", "generator, {} photos", 6, filler="generator")
def fill(count, filler):
    images, filling = inputs.pictures(count, patched=True), cleaner(filler=filler)
    masks = (images != inputs.pictures(count)).any(1, True)
    pixels = (images * 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    holes = masks[:, 0].byte().cpu().numpy()
    peers = {"OpenCV's Telea": lambda: telea(pixels, holes)}
    return Job(lambda: filling.fill(images, masks), NETS, peers=peers)


@row("Cleaner.clean_pixels", "{} MP", 1)
def clean_pixels(megapixels):
    pixels, clean = np.array(Image.open(inputs.large_jpeg(megapixels))), cleaner().clean_pixels
    return Job(lambda: clean(pixels.copy()), NETS, pixels.copy)


@row("Cleaner.stream", "{} frames of 640 x 360", 8)
def stream(count):
    frames, cleaning = list(inputs.frames(count)), cleaner()
    return Job(lambda: deque(cleaning.stream(frames), 0), NETS)


@row("Guard", "around ResNet-18")
def construct_guard(_):
    model = inputs.resnet()
    return Job(lambda: pw.Guard(model))


@row("Guard.inquest", "ResNet-18, {} patched photos", 1, call="inquest")
@row("Guard.examine", "ResNet-18, {} clean photos", 1, call="examine", patched=False)
@row("Guard.locate", "ResNet-18, {} patched photos", 1, call="locate")
@row("Guard.forward", "ResNet-18, {} patched photos", 1, call="forward")
def guard(count, call, patched=True):
    model, images = inputs.resnet(), inputs.pictures(count, (224, 224), patched)
    function = getattr(pw.Guard(model), call)
    function = function(images, model) if call == "inquest" else function
    return Job(torch.no_grad()(lambda: function(images)), [Given(model), *NETS])


def recode(files, encode=True):
    for file in files:
        with Image.open(file) as image:
            image.load()
            if encode:
                image.save(fresh(".jpg"), quality="keep")


@row("patchwash clean", "TVR, {} patched JPEGs", 20, method="tvr")
@row("patchwash clean", "{} clean JPEGs", 20, patched=False)
@row("patchwash clean", "{} patched JPEGs", 20)
def clean_folder(count, method="learned", patched=True):
    """With one worker, since passes are counted in this process. A clean file is only copied."""
    folder = inputs.jpegs(count, patched)
    run = command("clean", folder, method=method, workers=1)
    return Job(run, NETS, lambda: recode(folder.iterdir(), patched))


@row("patchwash clean", "a JPEG of {} MP", 2)
def clean_large(megapixels):
    file = inputs.large_jpeg(megapixels)
    return Job(command("clean", file), NETS, lambda: recode([file]))


@row("patchwash clean", "{} s of 640 x 360 video", 1)
def clean_video(seconds):
    file, (encoder, options) = inputs.video(seconds), ENCODERS["h264"]

    def transcode():
        with av.open(file) as source, av.open(fresh(".mp4"), "w") as target:
            stream = target.add_stream(encoder, 25, options, width=640, height=360)
            for frame in source.decode(video=0):
                frame.to_ndarray(format="rgb24")
                target.mux(stream.encode(frame))
            target.mux(stream.encode(None))

    return Job(command("clean", file), NETS, transcode)


@row("patchwash inspect", "a JPEG of {} MP", 1)
def inspect(megapixels):
    file = inputs.large_jpeg(megapixels)
    return Job(command("inspect", file, ending=".png"), NETS, lambda: recode([file], False))


@row("patchwash export", "the default cleaner")
def export(_):
    return Job(command("export", ending=".onnx"))


@row("patchwash demo", "its three photos")
def demo(_):
    return Job(command("demo"), [Given(inputs.resnet()), *NETS])


def _limit(case, small, source):
    return Row("patchwash clean", case, small, lambda size: Job(command("clean", source(size))))


#: As a user runs them, on all cores. They are judged by growth and by the cap on memory.
LIMITS = [
    _limit("{} patched JPEGs, all cores", 2000, lambda count: inputs.jpegs(count, True)),
    _limit("a photo of {} MP", 10, inputs.large_jpeg),
    _limit("{} s of video", 60, inputs.video),
]
