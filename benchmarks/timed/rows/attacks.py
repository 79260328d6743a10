"""Attacks on classifiers. Those with peers take their budgets from benchmarks/attacks_*.py."""

from importlib import import_module

import torch

import patchwash as pw
from timed import inputs
from timed.job import Job, command, row
from timed.passes import Given

TOASTER = 859


def contest(count, family, function, on_resnet=False):
    from peers import Case

    if on_resnet:
        case = Case("", inputs.resnet(), *inputs.photos(count), {"linf": 0.25 / 255, "l2": 0.2})
    else:
        case = Case("", inputs.small(), *inputs.glyphs(count), {"linf": 0.1, "l2": 1.5})
    first = next(getattr(import_module(f"attacks_{family}"), function)(case))
    peers = {name: run for name, run in (("Foolbox", first.foolbox), ("ART", first.art)) if run}
    return Job(lambda: first.ours(first.budget), [Given(case.model)], peers=peers)


for _family, _count, _names in (
    ("fixed_budget", 20, "fgsm bim least_likely pgd apgd"),
    ("minimum_norm", 5, "lbfgs deepfool carlini_wagner_l2 jsma fmn universal_perturbation"),
    ("black_box", 3, "square one_pixel spsa bandits zoo boundary substitute transfer"),
):
    for _name in _names.split():
        _public = f"attacks.{_name.removesuffix('_l2')}"
        row(_public, "small CNN, {} images", _count, family=_family, function=_name)(contest)
for _name in ("fgsm", "bim"):
    _settings = {"family": "fixed_budget", "function": _name, "on_resnet": True}
    row(f"attacks.{_name}", "ResNet-18, {} photos", 1, **_settings)(contest)


@row("attacks.boundary_spectrum", "small CNN, {} images", 20, attack="boundary_spectrum")
@row("attacks.patch_search", "small CNN, {} images", 5, attack="patch_search", patch_size=5)
@row("attacks.lavan", "small CNN, {} images", 10, attack="lavan", patch_size=5)
def on_glyphs(count, attack, **options):
    model, data = inputs.small(), inputs.glyphs(count)
    return Job(lambda: getattr(pw.attacks, attack)(model, *data, **options), [Given(model)])


@row("attacks.eot_image", "ResNet-18, 2 steps, {} photos", 1, name="eot_image", steps=2, samples=2)
@row("attacks.square", "ResNet-18, 10 queries, {} photos", 1, name="square", eps=0.01, queries=10)
@row("attacks.patch_search", "ResNet-18, 10 queries, {} photos", 1, name="patch_search", queries=10)
@row("attacks.lavan", "ResNet-18, 5 steps, {} photos", 1, name="lavan", steps=5)
def on_photos(count, name, **options):
    """With a target, so that no photo is done early, which would skew the growth."""
    model, data, attack = inputs.resnet(), inputs.photos(count), getattr(pw.attacks, name)
    return Job(lambda: attack(model, *data, target=TOASTER, **options), [Given(model)])


@row("attacks.paste_patch", "ResNet-18, {} photos", 3)
def paste_patch(count):
    model, data, patch = inputs.resnet(), inputs.photos(count), inputs.pictures(1, (47, 47))[0]
    return Job(lambda: pw.attacks.paste_patch(model, *data, patch), [Given(model)])


@row("attacks.universal_patch", "ResNet-18, {} steps of 8", 2)
def universal_patch(steps):
    from peers import art_patch

    model, (images, labels) = inputs.resnet(), inputs.photos(8)
    options = {"target": TOASTER, "patch_size": 50, "steps": steps, "batch_size": 8}
    return Job(
        lambda: pw.attacks.universal_patch(model, images, labels, **options),
        [Given(model)],
        peers={"ART": art_patch(model, images, TOASTER, 50, steps, 8)},
    )


@row("attacks.train_substitute", "small CNN, {} queries", 400)
def train_substitute(queries):
    model, (seeds, _) = inputs.small(), inputs.glyphs(50)

    def run():
        return pw.attacks.train_substitute(model, seeds, queries=queries)

    return Job(run, [torch.nn.Sequential])


def _pair():
    return {"cnn": inputs.small(), "mlp": inputs.small("small-mlp")}


@row("attacks.transfer_matrix", "two small nets, {} images", 20)
def transfer_matrix(count):
    models, data = _pair(), inputs.glyphs(count)
    nets = [Given(each, shape=inputs.SHAPE) for each in models.values()]
    return Job(lambda: pw.attacks.transfer_matrix(models, *data, eps=0.1), nets)


@row("attacks.kappa_curve", "two small nets, {} images", 3)
def kappa_curve(count):
    models, data = _pair(), inputs.glyphs(count)
    nets = [Given(each, shape=inputs.SHAPE) for each in models.values()]
    return Job(lambda: pw.attacks.kappa_curve(models["cnn"], models, *data), nets)


@row("patchwash attack", "square, small CNN, {} PNGs", 10, method="square", queries=300)
@row("patchwash attack", "pgd, small CNN, {} PNGs", 30, method="pgd")
def attack_glyphs(count, method, **options):
    data = inputs.glyph_files(count)
    run = command("attack", method, model=inputs.small_file(), data=data, eps=0.1, **options)
    return Job(run, [Given(inputs.small())], inputs.recode_as_png(data))


@row("patchwash attack", "pgd, ResNet-18, {} JPEGs", 3)
def attack_photos(count):
    data = inputs.labelled_jpegs(count)
    run = command("attack", "pgd", model=inputs.RESNET, data=data, eps="4/255")
    return Job(run, [Given(inputs.resnet())], inputs.recode_as_png(data, (224, 224)))


@row("patchwash attack", "universal-patch, ResNet-18, {} steps of 8", 2)
def attack_with_patch(steps):
    data, options = inputs.labelled_jpegs(10), {"target": TOASTER, "steps": steps, "batch_size": 8}
    run = command("attack", "universal-patch", model=inputs.RESNET, data=data, **options)
    return Job(run, [Given(inputs.resnet())], inputs.decode(data))
