"""Certificates. Interval bounds need a pass for the centres and one for the radii."""

import torch

import patchwash as pw
from timed import inputs
from timed.inputs import SHAPE
from timed.job import SETTING, Job, command, row
from timed.passes import Given


def plain_passes(model, images, times, learns=False):
    """For work that calls no layer of the model, so that nothing can be counted."""

    def run():
        with torch.set_grad_enabled(learns):
            for batch in images.split(128) * times:
                logits = model.requires_grad_(learns)(batch)
                if learns:
                    torch.autograd.grad(logits.sum(), list(model.parameters()))

    return run


@row("certify.patch_cleanser", "small CNN, {} images", 5)
def patch_cleanser(count):
    model, data = inputs.small(), inputs.glyphs(count)
    return Job(lambda: pw.certify.patch_cleanser(model, *data, 3), [Given(model)])


@row("certify.PatchCleanser", "predicting, ResNet-18, {} photos", 1)
def predict(count):
    model, (images, _) = inputs.resnet(), inputs.photos(count)
    return Job(lambda: pw.certify.PatchCleanser(model, masks_per_side=3)(images), [Given(model)])


@row("certify.ibp", "small CNN, {} images", 200)
def ibp(count):
    model, (images, labels) = inputs.small(), inputs.glyphs(count)
    return Job(lambda: pw.certify.ibp(model, images, labels), plain=plain_passes(model, images, 3))


@row("certify.output_bounds", "small CNN, {} images", 200)
def output_bounds(count):
    model, (images, _) = inputs.small(), inputs.glyphs(count)
    return Job(
        lambda: pw.certify.output_bounds(model, images), plain=plain_passes(model, images, 2)
    )


@row("certify.MarginBound", "with its gradient, small CNN, {} images", 256)
def margin_bound(count):
    model, (images, labels) = inputs.small().requires_grad_(), inputs.glyphs(count)
    bound = pw.certify.MarginBound(model, SHAPE)

    def run():
        for batch in zip(images.split(128), labels.split(128), strict=True):
            torch.autograd.grad(bound(*batch, 0.1).sum(), list(model.parameters()))

    return Job(run, plain=plain_passes(model, images, 2, learns=True))


@row("certify.exact", "small MLP, {} images", 4)
def exact(count):
    model, data = inputs.small("small-mlp"), inputs.glyphs(count)
    return Job(lambda: pw.certify.exact(model, *data, 0.02, timeout=2))


@row("certify.lipschitz", "small CNN, {} images", 500)
def lipschitz(count):
    model, (images, labels) = inputs.small(), inputs.glyphs(count)
    return Job(
        lambda: pw.certify.lipschitz(model, images, labels), plain=plain_passes(model, images, 1)
    )


@row("certify.LipschitzPenalty", "small CNN, {} calls", 20)
def lipschitz_penalty(calls):
    penalty = pw.certify.LipschitzPenalty(inputs.small().requires_grad_(), SHAPE)
    return Job(lambda: [penalty().backward() for _ in range(calls)])


@row("certify.operator_norm", "a linear layer of 301 x {}", 401)
def linear_norm(width):
    layer = torch.nn.Linear(width, 301).to(SETTING.device).requires_grad_(False)
    peers = {"torch's SVD": lambda: torch.linalg.matrix_norm(layer.weight.double(), 2)}
    return Job(lambda: pw.certify.operator_norm(layer, (width,)), peers=peers)


@row("certify.operator_norm", "a convolution on 32 x 29 x {}", 11)
def convolution_norm(width):
    layer = torch.nn.Conv2d(32, 32, 3, padding=1).to(SETTING.device)
    return Job(lambda: pw.certify.operator_norm(layer, (32, 29, width)))


@row("certify.pixel_dp", "small CNN, {} images", 2)
def pixel_dp(count):
    model, data = inputs.small("small-cnn", True), inputs.glyphs(count)
    return Job(lambda: pw.certify.pixel_dp(model, *data), [Given(inputs.small())])


@row("patchwash certify pixel-dp", "small CNN, {} PNGs", 2, name="pixel-dp", noisy=True)
@row("patchwash certify lipschitz", "small CNN, {} PNGs", 200, name="lipschitz", passes=1)
@row("patchwash certify ibp", "small CNN, {} PNGs", 200, name="ibp", passes=3)
def certify_glyphs(count, name, noisy=False, passes=0):
    data, model = inputs.glyph_files(count), inputs.small_file("small-cnn", noisy)
    run = command("certify", name, model=model, data=data, ending=".json")
    decode, plain = (
        inputs.decode(data),
        plain_passes(inputs.small(), inputs.glyphs(count)[0], passes),
    )
    return Job(run, [] if passes else [Given(inputs.small())], lambda: (decode(), plain()))


@row("patchwash certify exact", "small MLP, {} PNGs", 4)
def certify_exact(count):
    options = {"model": inputs.small_file("small-mlp"), "data": inputs.glyph_files(count)}
    return Job(command("certify exact", **options, eps=0.02, timeout=2, ending=".json"))


@row("patchwash certify patch-cleanser", "ResNet-18, 9 masks, {} JPEGs", 1)
def certify_photos(count):
    data = inputs.labelled_jpegs(count)
    options = {"model": inputs.RESNET, "data": data, "masks_per_side": 3}
    run = command("certify patch-cleanser", **options, ending=".json")
    return Job(run, [Given(inputs.resnet())], inputs.decode(data))
