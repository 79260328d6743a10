"""Every attack on another device. Searches amplify rounding, so most checks are of the contract."""

import pytest
import torch
from torch import nn

from patchwash import attacks
from patchwash.attacks import Camera, ClothWarp
from patchwash.scene.figure import Figure

from ..attacks import blue_blind, toy_detector

IMAGES = torch.randint(100, 156, (3, 3, 16, 16), generator=torch.Generator().manual_seed(0)) / 255
BALL, FEW = {"eps": 8 / 255}, {"queries": 14}
IN_3D = {"size": 32, "steps": 1, "batch_size": 1, "test_azimuths": 1, "resolution": 32}
IN_3D |= {"poses": "standing", "builds": "slim"}


def linear():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 4))
    model[1].weight.data = torch.randn(4, 768, generator=torch.Generator().manual_seed(1)) / 4
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    return model


LABELS = linear()(IMAGES).argmax(1)


def on(device, name, **options):
    if "source" in options:
        options["source"] = linear().to(device)
    return getattr(attacks, name)(linear().to(device), IMAGES.to(device), LABELS, **options)


def lies_on(result, device):
    return {each.device for each in vars(result).values() if torch.is_tensor(each)} == {device}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fgsm", BALL),
        ("bim", BALL | {"steps": 2, "eight_bit": True}),
        ("least_likely", BALL | {"steps": 2}),
        ("pgd", {"eps": 0.5, "steps": 2, "norm": "l2"}),
        ("apgd", BALL | {"steps": 2, "loss": "dlr", "classes": 1}),
        ("deepfool", {"steps": 10}),
        *(("fmn", {"steps": 3, "norm": norm}) for norm in ("linf", "l0")),
        *(("carlini_wagner", {"steps": 4, "norm": norm}) for norm in ("l2", "linf", "l0")),
        ("lbfgs", {"steps": 4}),
        ("jsma", {"steps": 2, "target": 0}),
        *(("square", {"eps": 0.02, "queries": 5, "norm": norm}) for norm in ("linf", "l2")),
        ("spsa", BALL | FEW),
        ("bandits", BALL | {"queries": 6}),
        ("zoo", FEW),
        ("boundary", {"queries": 26}),
        ("one_pixel", FEW),
        ("transfer", BALL | {"steps": 2, "source": None}),
        ("universal_perturbation", BALL | {"steps": 2, "batch_size": 3}),
        ("eot_image", {"steps": 1, "samples": 1}),
        ("lavan", {"steps": 2, "patch_size": 6, "tv_weight": 1, "print_weight": 1, "smooth": 2}),
        ("universal_patch", {"steps": 2, "patch_size": 6, "batch_size": 2, "camera": Camera()}),
        ("patch_search", {"queries": 6, "patch_size": 4, "shape": "round"}),
        ("paste_patch", {"patch": IMAGES[0, :, :5, :5]}),
    ],
)
def test_an_attack_agrees_with_the_cpu(device, name, options):
    here, there = (on(each, name, **options) for each in ("cpu", device))
    assert lies_on(there, device)
    answers = linear()(there.images.cpu()).argmax(1)
    fooled = answers == options["target"] if "target" in options else answers != LABELS
    assert there.success.tolist() == fooled.tolist()
    # The same seed draws the same noise and poses.
    assert (there.images.cpu() - here.images).abs().mean() < 0.004


def test_a_substitute_learns_there(device):
    halves = torch.tensor([0.1, 0.9]).view(2, 1, 1, 1).expand(2, 3, 16, 16).to(device)
    net = attacks.train_substitute(lambda x: x.mean((1, 2, 3)).round(), halves, queries=4)
    assert net(halves).argmax(1).tolist() == [0, 1]
    result = on(device, "substitute", eps=0.1, queries=3, steps=1, architecture=linear())
    assert lies_on(result, device) and result.distance.max() <= 0.1 + 1e-6


def test_the_studies_agree_with_the_cpu(device):
    def studies(device):
        models, images = {name: linear().to(device) for name in "ab"}, IMAGES.to(device)
        matrix = attacks.transfer_matrix(models, images, LABELS, eps=0.1, steps=1)
        curve = attacks.kappa_curve(models["a"], models, images, LABELS, [1], steps=4)
        spectrum = attacks.boundary_spectrum(models["a"], images, LABELS, steps=6)
        return [matrix.rate, curve.rate, curve.distance, *(each.cpu() for each in spectrum)]

    torch.testing.assert_close(studies(device), studies("cpu"), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "thys", "harmony": "complementary", "blur": 1},
        {"method": "t-shirt", "picture": torch.cat([IMAGES[0], IMAGES[1, :1]])},
        {"method": "rca", "pick": "iou"},
        {"method": "tca", "blur": 1, "pick": "iou-score"},
        {"method": "tc-ega"},
        {"form": "vae"},
    ],
    ids=lambda options: options.get("method", "vae"),
)
def test_a_detector_patch_agrees_with_the_cpu(device, options):
    photo = torch.full((1, 3, 48, 48), 0.1)
    photo[..., 4:44, 8:40] = 0.95
    options = options | {"size": 32, "patch_size": 8, "steps": 2, "batch_size": 1}
    here, there = (
        attacks.detector_patch(toy_detector.toy().to(each), photo.to(each), **options)
        for each in ("cpu", device)
    )
    assert lies_on(there, device) and there.texture((9, 9)).device == device
    assert there.found_clean.all()
    assert (there.mask.cpu() - here.mask).abs().mean() < 0.01
    assert (there.patch.cpu() - here.patch).abs().mean() < 0.15


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (attacks.garment, {"texture": "atlas", "camera": Camera()}),
        (attacks.logo_3d, {"warp": ClothWarp(), "dropout": 0.2, "views": "fixed"}),
    ],
)
def test_a_garment_is_judged_as_on_the_cpu(device, attack, options):
    result = attack(blue_blind.keen().to(device), blue_blind.SCREEN, **IN_3D | options)
    assert lies_on(result, device)
    scenes = {"azimuths": 1, "repeats": 1, "size": 32, "poses": "waving", "builds": "slim"}
    here, there = (
        attacks.measure_garment(
            blue_blind.keen().to(each), result.texture, backgrounds=blue_blind.SCREEN, **scenes
        )
        for each in ("cpu", device)
    )
    assert (there.examples[0].image.cpu() - here.examples[0].image).abs().mean() < 0.004
    assert there.found.equal(here.found)


def test_a_mesh_is_repainted_there(device):
    options = {"steps": 1, "batch_size": 1, "test_views": 1, "size": 16, "resolution": 8}
    options |= {"backgrounds": IMAGES, "target": 1}
    here, there = (
        attacks.eot_3d(blue_blind.channels().to(each), Figure().meshes(), 0, **options)
        for each in ("cpu", device)
    )
    assert lies_on(there, device)
    assert (there.images.cpu() - here.images).abs().mean() < 0.02
