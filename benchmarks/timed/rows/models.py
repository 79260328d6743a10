"""Loading and saving models, detectors, VAEs and flags."""

import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import patchwash as pw
from patchwash.models.nets.small_nets import small_cnn
from patchwash.models.nets.vae import Linears
from timed import inputs
from timed.inputs import SHAPE
from timed.job import SETTING, Job, fresh, row
from timed.passes import Given
from timed.rows.worn import detector_nets


@row("load_classifier", "ResNet-18 from timm")
def load_resnet(_):
    name = inputs.RESNET.removeprefix("timm/")
    return Job(
        lambda: pw.load_classifier(inputs.RESNET),
        plain=lambda: timm.create_model(name, pretrained=True),
    )


def _read(build, path):
    """What plain PyTorch does to open a model: build it, and read its weights."""
    return lambda: (build(), [each.clone() for each in load_file(path).values()])


def _wide(hidden):
    return pw.train.new_classifier(inputs.glyph_files(100), hidden=hidden)


@row("load_classifier", "a small CNN's file, {} hidden units", 301)
def load_small(hidden):
    pw.train.save_classifier(_wide(hidden), path := fresh(".safetensors"))
    build = _read(lambda: small_cnn(SHAPE, 10, hidden=hidden), path)
    return Job(lambda: pw.load_classifier(path), plain=build)


@row("train.save_classifier", "a small CNN, {} hidden units", 301)
def save_classifier(hidden):
    model = _wide(hidden)
    return Job(
        lambda: pw.train.save_classifier(model, fresh(".safetensors")),
        plain=lambda: save_file(model.state_dict(), fresh()),
    )


@row("train.new_classifier", "for {} PNGs", 200)
def new_classifier(count):
    folder = inputs.glyph_files(count)
    return Job(lambda: pw.train.new_classifier(folder))


@row("train.load_vae", "{} hidden units", 101)
def load_vae(hidden):
    pw.train.save_classifier(pw.train.Vae(SHAPE, hidden=hidden), path := fresh(".safetensors"))
    plain = _read(lambda: pw.train.Vae(SHAPE, hidden=hidden), path)
    return Job(lambda: pw.train.load_vae(path), plain=plain)


@row("load_detector", "the small detector's file")
def load_detector(_):
    path, net = inputs.detector_file(), inputs.detector().net
    return Job(
        lambda: pw.load_detector(path), plain=_read(lambda: type(net)(net.architecture, 1), path)
    )


@row("load_detector", "its detections in {} photos", 4)
def detect(count):
    model, images = inputs.detector(), torch.stack(inputs.opened(inputs.people(count)))
    return Job(lambda: model(images), detector_nets())


class _Yolo(nn.Module):
    """MobileNetV3 with a head in YOLOv8's layout: boxes, then 80 scores."""

    def __init__(self):
        super().__init__()
        self.body = timm.create_model("mobilenetv3_small_100", features_only=True)
        self.head = nn.Conv2d(self.body.feature_info.channels()[-1], 84, 1)

    def forward(self, images):
        cells = self.head(self.body(images)[-1]).flatten(2)
        return torch.cat([640 * cells[:, :4].sigmoid(), cells[:, 4:].sigmoid()], 1)


@row("YoloDetector", "at 640 px, {} photos", 2)
def yolo(count):
    net, images = _Yolo().eval().to(SETTING.device), inputs.pictures(count)
    model = pw.YoloDetector(net, [str(number) for number in range(80)], "v8")
    return Job(lambda: model(images), [Given(net, whole=True)])


@row("train.Vae", "reconstructing {} images", 500)
def vae(count):
    model, (images, _) = pw.train.Vae(SHAPE).eval().to(SETTING.device), inputs.glyphs(count)
    return Job(torch.no_grad()(lambda: model(images)), [Linears])


@row("train.PerClassVae", "classifying {} images", 50)
def per_class_vae(count):
    """Its search works on the decoders' matrices, and makes no passes to count."""
    model, (images, _) = pw.train.PerClassVae(SHAPE, 10).to(SETTING.device), inputs.glyphs(count)
    return Job(torch.no_grad()(lambda: model.eval()(images)))


@row("train.PixelDP", "small CNN, {} images", 100)
def pixel_dp(count):
    model, (images, _) = pw.train.PixelDP(inputs.small()).eval(), inputs.glyphs(count)
    return Job(torch.no_grad()(lambda: model(images)), [Given(inputs.small())])


@row("train.manifold_angles", "{} images", 30)
def manifold_angles(count):
    model, (images, _) = pw.train.Vae(SHAPE).to(SETTING.device), inputs.glyphs(count)
    changes = torch.randn_like(images)
    return Job(lambda: pw.train.manifold_angles(model, images, changes), [Linears])


@inputs.stored(".safetensors")
def flag_file(path, kind):
    epochs = 1 if kind == "subnetwork" else None
    model = pw.load_classifier(inputs.small_file())
    pw.flag.save(pw.train.fit_flag(kind, model, inputs.glyphs(600, 1), epochs=epochs), path)


def _flag(kind):
    return pw.flag.load(flag_file(kind), inputs.small())


@row("flag.Flag", "density, scoring {} images", 300, kind="density")
@row("flag.Subnetwork", "scoring {} images", 300, kind="subnetwork")
def score(count, kind):
    flag, (images, _) = _flag(kind), inputs.glyphs(count)
    return Job(
        torch.no_grad()(lambda: flag(images)), [nn.Sequential]
    )  # the model and the flag's net


@row("flag.evade", "density, 20 steps, {} images", 5)
def evade(count):
    flag, data = _flag("density"), inputs.glyphs(count)
    return Job(lambda: pw.flag.evade(flag, *data, eps=0.1, steps=20), [Given(inputs.small())])


@row("flag.save", "density")
def save_flag(_):
    flag = _flag("density")
    return Job(lambda: pw.flag.save(flag, fresh(".safetensors")))


@row("flag.load", "density")
def load_flag(_):
    _flag("density")
    return Job(lambda: _flag("density"))
