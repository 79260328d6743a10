"""Cameras, printers and the renderer give on a device what they give on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from patchwash.render import Light, Mesh, Scene, UVTexture, shade, to_atlas, to_uv, to_vertex
from patchwash.scene import panels, studio
from patchwash.scene.backdrops import Backdrops
from patchwash.scene.bspline import spline_field, with_still_edges
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose, paste, warp, with_alpha
from patchwash.scene.printer import PrinterMap
from patchwash.scene.printing import PRINTABLE_COLOURS, non_printability, total_variation
from patchwash.scene.tps import ClothWarp

POSE = Pose(30, 0.1, (0.8, 1.1), 0.2, bilinear=True)


def _random(*shape, like=None):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)))
    return values if like is None else values.to(like.device)


def _same_on_both(function, values, device):
    """Values and gradients. A pixel on an edge or a JPEG block may round the other way."""
    results = []
    for given in (values.clone().requires_grad_(), values.to(device).requires_grad_()):
        output = function(given)
        assert output.device == given.device
        (gradient,) = torch.autograd.grad(output, given, _random(*output.shape, like=output))
        results.append((output.detach().cpu(), gradient.cpu()))
    for wanted, found in zip(*results, strict=True):
        assert (found - wanted).abs().sum() < 0.03 * wanted.abs().sum()


def _photographed(images):
    draws = _random(2, Camera.DRAWS, like=images)
    return Camera().photograph(Camera().light(images, draws), draws)


def _pasted(images):
    patches = with_alpha(images[:, None, :, :6, :6], images.new_ones(()))
    return paste(images, patches, POSE, _random(2, 1, Pose.DRAWS, like=images))[0]


def _bent(cloth):
    def bend(images):
        draws, points = _random(2, cloth.draws, like=images), images[:, :2].movedim(1, 3)
        return cloth.displacement(points, draws) + cloth.field((16, 16), draws)

    return bend


def _printed(images):
    chart = _random(30, 3, like=images)
    printed = PrinterMap.fitted(chart, chart.square())(images)
    palette = images.new_tensor(PRINTABLE_COLOURS)
    return non_printability(printed, palette) + total_variation(printed)


FLAT = {
    "camera": _photographed,
    "paste": _pasted,
    "warp": lambda images: warp(images, POSE, _random(2, Pose.DRAWS, like=images)),
    "random cloth": _bent(ClothWarp()),
    "measured cloth": _bent(ClothWarp.fitted(_random(6, 4))),
    "printer": _printed,
    "spline": lambda images: spline_field(with_still_edges(images), (9, 7)),
    "gaps": panels.fill_gaps,
    "plain": lambda images: panels.plain_texture(8, trousers=images[0, :, 0, 0]),
}


@pytest.mark.parametrize("name", FLAT)
def test_flat_pictures(device, name):
    _same_on_both(FLAT[name], _random(2, 3, 16, 16), device)


@pytest.mark.parametrize(
    "convert",
    [
        lambda mesh: replace(mesh.texture, offsets=_random(2, 3, 3, like=mesh.faces) / 20),
        to_vertex,
        to_atlas,
        lambda mesh: to_uv(mesh, 16),
        lambda mesh: to_uv(mesh, 16, mesh.texture),
    ],
)
def test_every_texture(device, convert):
    vertices = torch.tensor([[-1.0, -1, 0], [1, -1, 0], [1, 1, 0.3], [-1, 1, 0]])
    faces = torch.tensor([[0, 1, 2], [0, 2, 3]])

    def draw(image):
        texture = UVTexture(image, vertices[:, :2] / 2 + 0.5, faces)
        mesh = Mesh(vertices, faces, texture).to(image.device)
        scene = Scene([replace(mesh, texture=convert(mesh))])
        look = {"light": Light(), "shading": "gouraud", "background": _random(3, 24, 24)}
        return scene.render(scene.orbit(20, 10, size=24), **look).images

    _same_on_both(draw, _random(3, 64, 60), device)


def test_the_figure_in_the_studio(device):
    def shoot(image):
        room = studio.Studio("walking", "slim", image.device)
        shots = studio.shots(*torch.tensor([[0.0], [30], [3]]), _random(1, studio.PLACE_DRAWS))
        seen = room.rasterise(shots, (64, 48))
        worn = {studio.CLOTH: replace(seen[0].meshes[studio.CLOTH].texture, image=image)}
        behind = Backdrops(None, (64, 48), most=1, intruders=lambda x: x.new_zeros(1, 0, 4))
        lights = studio.lights(_random(1, studio.LIGHT_DRAWS, like=image))
        return shade(seen, worn, lights, behind.pick([0.5], image.device)).images

    _same_on_both(shoot, _random(3, 64, 64), device)


def test_textures_are_saved_from_the_device(device, tmp_path):
    texture = _random(3, 8, 8).mul(255).round()
    panels.save_texture(tmp_path / "cloth.png", texture.to(device) / 255)
    assert_close(
        torch.tensor(np.array(Image.open(tmp_path / "cloth.png"))).float(), texture.movedim(0, 2)
    )


def test_the_render_command(device, cli, tmp_path):
    pictures = []
    for name in ("cpu", device.type):
        output = tmp_path / f"{name}.png"
        assert cli("render", "-o", output, "--size", 64, "--device", name).status == 0
        pictures.append(np.array(Image.open(output), float))
    assert pictures[0].std() > 20 and np.abs(pictures[0] - pictures[1]).mean() < 0.5
