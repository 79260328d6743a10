from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from skimage.color import deltaE_cie76, rgb2lab
from torch import nn

import patchwash as pw
from patchwash.attacks import GradientError, Orbit, eot_3d
from patchwash.data.patch_file import load_patch
from patchwash.render import Mesh, VertexTexture, to_atlas, to_uv

BLACK, EPS = torch.zeros(1, 3, 8, 8), 60 / 255
QUICK = {"size": 24, "steps": 8, "batch_size": 2, "test_views": 5, "resolution": 20, "eps": EPS}


def box(form="vertex"):
    shape = trimesh.creation.box()
    colours = (torch.tensor([140, 115, 115]) + torch.arange(8)[:, None]) / 255
    mesh = Mesh(
        torch.tensor(shape.vertices).float(), torch.tensor(shape.faces), VertexTexture(colours)
    )
    convert = {"vertex": lambda m: m.texture, "atlas": to_atlas, "uv": lambda m: to_uv(m, 40)}
    return replace(mesh, texture=convert[form](mesh))


def strongest_channel():
    model = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(3, 3, False)
    )
    model[3].weight.data = 40 * torch.eye(3)
    return model


def attack(model=None, meshes=None, **options):
    options = QUICK | {"backgrounds": BLACK} | options
    return eot_3d(model or strongest_channel(), meshes or box(), 0, **options)


@pytest.mark.parametrize("form", ["vertex", "atlas", "uv"])
def test_it_reaches_the_target_in_fresh_views_within_eps(form):
    mesh, model = box(form), strongest_channel()
    result = attack(model, [mesh], target=2, lab_weight=0, steps=16)
    assert result.success.all()
    assert not result.success_clean.any()
    assert (model.eval()(result.images).argmax(1) == 2).all()
    colours = result.meshes[0].texture.values
    assert (colours - mesh.texture.values).abs().max() <= EPS + 0.51 / 255
    assert colours.equal((colours * 255).round() / 255)


def test_a_linear_model_gets_the_known_optimum():
    change = (
        attack(target=2, lab_weight=0, steps=24).meshes[0].texture.values - box().texture.values
    )
    assert torch.allclose(change, torch.tensor([-EPS, -EPS, EPS]), atol=0.02)


def test_the_lab_distance_is_scikit_images_and_its_weight_lowers_it():
    free, held = (attack(lab_weight=weight) for weight in (0, 0.5))
    labs = [rgb2lab(mesh.texture.values.numpy()) for mesh in (box(), free.meshes[0])]
    assert free.lab_distance == pytest.approx(np.sqrt((deltaE_cie76(*labs) ** 2).mean()), rel=1e-3)
    assert held.lab_distance < free.lab_distance / 2

    original = attack(camera=None, eps=0).images[0].permute(1, 2, 0).numpy()
    changed = attack(camera=None)
    shown = changed.images[0].permute(1, 2, 0).numpy()
    errors = deltaE_cie76(rgb2lab(original), rgb2lab(shown))[original.any(2)]
    assert changed.distance[0] == pytest.approx(np.sqrt((errors**2).mean()), rel=0.03)


def test_no_budget_changes_nothing():
    result = attack(eps=0)
    assert result.meshes[0].texture.values.equal(box().texture.values)
    assert result.success.equal(result.success_clean)


def test_the_model_and_random_state_are_kept_and_a_seed_fixes_the_result():
    model = strongest_channel().half()
    before, first = torch.get_rng_state(), attack(model, backgrounds=None)
    with torch.inference_mode():
        again = attack(model, backgrounds=None)
    assert torch.get_rng_state().equal(before)
    assert model[2].training
    assert model[3].weight.requires_grad
    assert model[3].weight.grad is None
    assert first.images.equal(again.images)
    assert not first.images.equal(attack(model, backgrounds=None, seed=1).images)


def test_grey_and_oblong_pictures_with_two_classes():
    model = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[2].weight.data, model[2].bias.data = torch.tensor([[9.0], [0]]), torch.tensor([0.0, 2])
    result = attack(model, grey=True, size=(20, 28), eps=1, lab_weight=0)
    assert result.images.shape == (5, 1, 20, 28)
    assert result.success.all()


def test_a_missing_gradient_is_reported():
    model = strongest_channel()
    model.register_forward_pre_hook(lambda _, given: (given[0] * 255).round())
    with pytest.raises(GradientError):
        attack(model, target=2, camera=None)


def test_an_obj_file_without_a_picture_gets_one_that_can_be_saved(tmp_path):
    file = tmp_path / "sheet.obj"
    file.write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 0 1\nf 1/1 2/2 3/3\n")
    result = attack(meshes=file, target=1, lab_weight=0, orbit=Orbit(azimuth=(-20, 20)))
    result.save_texture(tmp_path / "sheet.png")
    stored = load_patch(tmp_path / "sheet.png")
    assert stored.colours.shape == (3, 20, 20)
    assert stored.colours.equal(result.meshes[0].texture.image)
    assert (stored.target, result.success.all()) == (1, True)


@pytest.mark.parametrize(
    ("options", "words"), [({"eps": 8}, "8/255"), ({"target": 7}, "classes"), ({"size": 0}, "size")]
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(pw.PatchwashError, match=words):
        attack(**options)
