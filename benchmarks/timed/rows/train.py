"""Training. Bare work has no optimiser's step."""

import copy
from functools import partial

from timm.models import FeatureListNet
from torch import nn

import patchwash as pw
from patchwash.clean.generator import GeneratorFiller
from patchwash.clean.locator_net import LocatorNet
from patchwash.models.detectors.small_detector_net import GridNet
from patchwash.models.nets.cloth_decoder import ClothDecoder
from patchwash.models.nets.vae import Linears
from timed import inputs
from timed.inputs import SHAPE
from timed.job import SETTING, Job, command, row
from timed.passes import Given
from timed.rows.certify import plain_passes

EPOCH = "small CNN, an epoch of {} images"
train = partial(command, "train", ending=".safetensors")


def _in_full(loss):
    """Every step of the attack from the start, as ART does it."""
    return lambda model, images, labels, _: loss(model, images, labels)


@row("train.LipschitzLoss", EPOCH, 512, loss=pw.train.LipschitzLoss(0.05))
@row("train.IbpLoss", EPOCH, 512, loss=pw.train.IbpLoss(0.1), passes=2)
@row("train.MaskedLoss", EPOCH, 512, loss=pw.train.MaskedLoss(5))
@row("train.PatchLoss", EPOCH, 256, loss=pw.train.PatchLoss(5))
@row("train.FgsmLoss", EPOCH, 512, loss=pw.train.FgsmLoss(0.1))
@row("train.PgdLoss", EPOCH, 256, loss=_in_full(pw.train.PgdLoss(0.1)), art_steps=5)
@row("train.cross_entropy", EPOCH, 512, loss=pw.train.cross_entropy, art_steps=0)
def fit_small(count, loss, art_steps=None, passes=0):
    model, data = inputs.small().requires_grad_(), inputs.glyphs(count)
    job = Job(lambda: pw.train.fit(copy.deepcopy(model), data, loss, epochs=1))
    if passes:
        job.plain = plain_passes(model, data[0], passes, learns=True)
    else:
        job.nets = [Given(model, learns=True)]
    if art_steps is not None:
        from peers import art_epoch

        job.peers = {"ART": lambda: art_epoch(model, *data, 128, art_steps)}
    return job


@row("train.fit", "ResNet-18, an epoch of {} photos", 5)
def fit_resnet(count):
    data = inputs.photos(count)
    model = copy.deepcopy(inputs.resnet()).requires_grad_()
    return Job(lambda: pw.train.fit(model, data, epochs=1), [Given(inputs.resnet(), learns=True)])


@row("train.elbo_loss", "a VAE, an epoch of {} images", 512)
def fit_vae(count):
    model, data = pw.train.Vae(SHAPE).to(SETTING.device), inputs.glyphs(count)
    return Job(lambda: pw.train.fit(model, data, pw.train.elbo_loss, epochs=1), [Linears])


@row("train.fit_flag", "combined, small CNN, {} images", 100, kind="combined")
@row("train.FlagLoss", "through fit_flag, an epoch of {} images", 200, kind="subnetwork", epochs=1)
def fit_flag(count, kind, **options):
    model, data = inputs.small(), inputs.glyphs(count)
    return Job(lambda: pw.train.fit_flag(kind, model, data, **options), [Given(model)])


PNGS = "small CNN, 3 epochs of {} PNGs"


@row("patchwash train pixel-dp", PNGS, 200, name="pixel-dp")
@row("patchwash train ibp", PNGS, 200, name="ibp", passes=6)
@row("patchwash train masked", PNGS, 200, name="masked", patch_size=5)
@row("patchwash train adversarial", PNGS, 200, name="adversarial")
@row("patchwash train classifier", PNGS, 200, name="classifier")
def train_small(count, name, passes=0, **options):
    data, model = inputs.glyph_files(count), inputs.small()
    decode, plain = inputs.decode(data), plain_passes(model, inputs.glyphs(count)[0], passes, True)
    nets = [] if passes else [Given(model, learns=True)]
    return Job(train(name, data=data, epochs=3, **options), nets, lambda: (decode(), plain()))


@row("patchwash train vae", "3 epochs of {} PNGs", 200)
def train_vae(count):
    data = inputs.glyph_files(count)
    return Job(train("vae", data=data, epochs=3, batch_size=128), [Linears], inputs.decode(data))


@row("patchwash train flag", "subnetwork, small CNN, an epoch of {} PNGs", 200)
def train_flag(count):
    data = inputs.glyph_files(count)
    run = train("flag", model=inputs.small_file(), data=data, epochs=1)
    return Job(run, [Given(inputs.small())], inputs.decode(data))


@row("patchwash train detector", "{} steps", 3)
def train_detector(steps):
    data = inputs.people(10)
    return Job(
        train("detector", data=data, steps=steps, no_figure=True), [GridNet], inputs.decode(data)
    )


@row("patchwash train cloth", "{} steps", 4, name="cloth", nets=[ClothDecoder, nn.Sequential])
@row(
    "patchwash train inpainter",
    "{} steps",
    2,
    name="inpainter",
    nets=[GeneratorFiller, FeatureListNet, nn.Sequential],
)
def train_on_photos(steps, name, nets):
    data = inputs.jpegs(20)
    return Job(train(name, data=data, steps=steps), nets, inputs.decode(data))


@row("patchwash train locator", "fine-tuning on given patches, {} steps", 4)
def train_locator(steps):
    data, options = inputs.jpegs(20), {"fine_tune": True, "pool": 0, "patches": inputs.PATCH}
    return Job(
        train("locator", data=data, steps=steps, **options), [LocatorNet], inputs.decode(data)
    )
