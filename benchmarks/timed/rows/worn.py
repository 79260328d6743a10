"""Attacks that are worn or rendered. They skip the warm-up, whose passes stop half-way."""

import patchwash as pw
from patchwash.attacks.detector_patches import METHODS
from patchwash.scene.figure import Figure
from timed import inputs
from timed.job import SETTING, Job, command, row
from timed.passes import Given

SEARCH = {"batch_size": 4, "warm_up": 0}


def detector_nets():
    return [Given(inputs.detector().net, whole=True)]


@row("attacks.detector_patch", "small detector, {} steps of 4", 4)
def detector_patch(steps):
    model, images = inputs.detector(), inputs.opened(inputs.people(4))
    return Job(
        lambda: pw.attacks.detector_patch(model, images, steps=steps, **SEARCH), detector_nets()
    )


@row("attacks.detector_patch", "small detector, {} steps of warm-up", 4)
def warm_up(steps):
    model, images = inputs.detector(), inputs.opened(inputs.people(4))
    options = SEARCH | {"steps": 1, "warm_up": steps}
    return Job(lambda: pw.attacks.detector_patch(model, images, **options))


@row("attacks.logo_3d", "small detector, {} steps of 4", 3, attack="logo_3d")
@row("attacks.garment", "small detector, {} steps of 4", 3, attack="garment")
def on_figure(steps, attack):
    model, options = inputs.detector(), SEARCH | {"steps": steps, "test_azimuths": 2}
    return Job(lambda: getattr(pw.attacks, attack)(model, **options), detector_nets())


@row("attacks.measure_garment", "small detector, {} azimuths of 6 views", 1)
def measure_garment(count):
    model, texture = inputs.detector(), inputs.pictures(1, (201, 201))[0]
    return Job(lambda: pw.attacks.measure_garment(model, texture, azimuths=count), detector_nets())


@row("attacks.eot_3d", "ResNet-18, {} steps of 4", 2)
def eot_3d(steps):
    model, meshes = inputs.resnet(), [mesh.to(SETTING.device) for mesh in Figure().meshes()]
    options = {"target": 954, "steps": steps, "test_views": 4}
    return Job(lambda: pw.attacks.eot_3d(model, meshes, **options), [Given(model)])


def attack_flat(steps, method):
    model, data = inputs.detector_file(), inputs.people(10)
    run = command("attack", method, model=model, data=data, steps=steps, **SEARCH)
    return Job(run, detector_nets(), inputs.decode(data))


for _method in METHODS:
    row(f"patchwash attack {_method}", "small detector, {} steps of 4", 2, method=_method)(
        attack_flat
    )


@row("patchwash attack logo-3d", "small detector, {} steps of 4", 2, method="logo-3d")
@row("patchwash attack garment", "small detector, {} steps of 4", 2, method="garment")
def attack_figure(steps, method):
    options = SEARCH | {"model": inputs.detector_file(), "steps": steps, "test_azimuths": 2}
    return Job(command("attack", method, **options), detector_nets())


@row("patchwash attack eot-3d", "ResNet-18, {} steps of 4", 2)
def attack_mesh(steps):
    run = command("attack eot-3d", model=inputs.RESNET, target=954, steps=steps, test_views=4)
    return Job(run, [Given(inputs.resnet())])
