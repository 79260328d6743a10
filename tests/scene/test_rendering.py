"""The renderer against ray casting, closed forms and finite differences."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import trimesh
from torch.nn import functional
from trimesh.ray.ray_pyembree import RayMeshIntersector

from patchwash.errors import PatchwashError
from patchwash.render import (
    AtlasTexture,
    Light,
    Mesh,
    Scene,
    UVTexture,
    VertexTexture,
    View,
    shade,
    to_atlas,
    to_uv,
    to_vertex,
)
from patchwash.scene import raster

FLAT = Light(ambient=1, diffuse=0, specular=0)
BLACK = (0.0, 0.0, 0.0)
CORNERS = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]])
HALVES = torch.tensor([[0, 1, 2], [0, 2, 3]])


def random(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def square(image, side=2.0, z=0.0):
    vertices = functional.pad((CORNERS - 0.5) * side, (0, 1), value=z)
    return Mesh(vertices, HALVES, UVTexture(image, CORNERS, HALVES))


def plain(vertices, faces, colour=1.0, **finish):
    vertices = torch.as_tensor(vertices).float()
    texture = VertexTexture(torch.ones_like(vertices) * torch.tensor(colour))
    return Mesh(vertices, torch.as_tensor(faces), texture, **finish)


def ball(subdivisions=2, **finish):
    sphere = trimesh.creation.icosphere(subdivisions)
    return plain(sphere.vertices.copy(), sphere.faces.copy(), 0.5, **finish)


def head_on(size):
    """The square of side 2 fills it exactly."""
    return View.orbit(0, 0, 1, size, field_of_view=90)


def draw(mesh, view, antialias=2):
    return Scene([mesh], antialias).render(view, light=FLAT, background=BLACK).images[0]


def cast(vertices, faces, view):
    """The face that each pixel's ray meets beyond the near plane, or -1, and where."""
    y, x = np.mgrid[: view.size[0], : view.size[1]].reshape(2, -1)
    pose = np.array(view.pose)
    rays = np.stack([x, y, np.ones_like(x)], 1) @ np.linalg.inv(view.intrinsics).T
    origins, rays = (rays * view.near - pose[:, 3]) @ pose[:, :3], rays @ pose[:, :3]
    caster = RayMeshIntersector(trimesh.Trimesh(vertices, faces, process=False))
    face, ray, point = caster.intersects_id(origins, rays, False, return_locations=True)
    hit, points = np.full(len(x), -1), np.zeros((len(x), 3))
    hit[ray], points[ray] = face, point
    return hit, points


@pytest.mark.parametrize("seed", range(6))
def test_visibility_and_interpolation_agree_with_embree(seed):
    """Triangles that cut through each other, with the camera outside or among them."""
    vertices = (random(200, 1, 3, seed=seed) + random(200, 3, 3, seed=9) * 0.5).view(-1, 3) / 1.5
    mesh = Mesh(vertices, torch.arange(600).view(-1, 3), VertexTexture(vertices))
    scene = Scene([mesh], antialias=1)
    view = scene.orbit(70 * seed, 25 * seed - 60, [1.2, 0.3][seed % 2], (90, 130), 70, (0.1, 0))
    view = replace(view, near=[0.01, 0.15, 1.1][seed % 3] if seed < 5 else 0.05)
    part = scene.rasterise(view).parts[0]
    ours = np.full(90 * 130, -1)
    ours[part.pixel] = part.spots.face
    theirs, points = cast(vertices, mesh.faces, view)
    assert (theirs >= 0).sum() > 1000
    assert (ours == theirs)[(ours >= 0) | (theirs >= 0)].mean() >= 0.999
    assert abs(draw(mesh, view, 1).flatten(1).T.numpy() - points)[ours == theirs].max() < 1e-3


@pytest.mark.parametrize("antialias", [1, 2, 3])
def test_edges_through_the_samples_leave_no_cracks(antialias):
    steps = torch.linspace(-2, 2, 33)
    vertices = functional.pad(torch.cartesian_prod(steps, steps), (0, 1))
    first = torch.arange(33 * 32).view(32, 33)[:, :32].reshape(-1, 1, 1)
    faces = (first + torch.tensor([[0, 33, 34], [0, 1, 34]])).view(-1, 3)
    view = View.pinhole([[8, 0, 8], [0, 8, 8], [0, 0, 1]], np.eye(3), [0, 0, 1], 17)
    assert Scene([plain(vertices, faces)], antialias).render(view).masks.min() > 0.9999


def test_the_inside_of_a_closed_mesh_covers_everything():
    scene = Scene([ball(3)])
    assert scene.render([scene.orbit(a, a, 0.9, 64, 150) for a in (0, 50)]).masks.min() == 1


def test_huge_triangles_are_drawn_in_bounded_pieces(monkeypatch):
    scene = Scene([square(random(3, 4, 4), 1e3, -z / 10) for z in range(8)], cache_mb=0)
    view = View.orbit(10, 60, 1, 48)
    whole, pieces, runs = scene.render(view).images, [], raster._runs

    def watched(*arguments):
        for piece in runs(*arguments):
            pieces.append(len(piece[0]))
            yield piece

    monkeypatch.setattr(raster, "CHUNK", 200)
    monkeypatch.setattr(raster, "_runs", watched)
    assert torch.equal(scene.render(view).images, whole)
    assert max(pieces) <= 200 + 96 and sum(pieces) > 8 * 96 * 96


def test_a_pinhole_projects_as_opencv_does():
    lens, turn = np.array([[90.0, 0, 41], [0, 110, 28], [0, 0, 1]]), np.array([0.2, -0.3, 0.5])
    move, mesh = np.array([0.1, 0.2, 6]), square(torch.ones(3, 1, 1))
    view = View.pinhole(lens, cv2.Rodrigues(turn)[0], move, (64, 96))
    drawn = Scene([mesh], antialias=8).render(view)
    corners = cv2.projectPoints(mesh.vertices.double().numpy(), turn, move, lens, None)[0][:, 0]
    box = np.concatenate([corners.min(0), corners.max(0)]) + 0.5
    assert abs(drawn.boxes[0].numpy() - box).max() < 0.25
    assert drawn.masks.sum() == pytest.approx(cv2.contourArea(corners.astype("f4")), rel=1e-3)


@pytest.mark.parametrize(("azimuth", "elevation", "axis"), [(0, 0, 2), (90, 0, 0), (30, 90, 1)])
def test_an_orbit_looks_from_the_stated_side(azimuth, elevation, axis):
    mesh = ball()
    mesh = replace(mesh, texture=VertexTexture(mesh.vertices.clamp_min(0)))
    assert draw(mesh, View.orbit(azimuth, elevation, 4, 15))[axis, 7, 7] > 0.95


def test_a_texture_seen_texel_for_pixel_is_itself():
    image = random(3, 16, 16)
    assert torch.allclose(draw(square(image), head_on(16)), image, atol=1e-4)
    assert torch.allclose(
        draw(square(image), head_on(4)), functional.avg_pool2d(image, 4), atol=1e-4
    )


def test_repeats_tile_and_offsets_slide():
    mesh = square(image := random(3, 8, 16))
    tiled = replace(mesh.texture, repeats=(1, 2))
    assert torch.allclose(
        draw(replace(mesh, texture=tiled), head_on(16)), image.tile(2, 1), atol=1e-4
    )
    offsets = torch.zeros(2, 16, 16)
    offsets[0, :8] = 3 / 16
    slid = draw(replace(mesh, texture=replace(tiled, offsets=offsets)), head_on(16))
    assert torch.allclose(slid, torch.cat([image.roll(-3, 2), image], 1), atol=1e-4)


@pytest.mark.parametrize("shape", [(64, 64), (75, 131), (1, 200), (2, 40, 40)])
@pytest.mark.parametrize("azimuth", [0, 65])
def test_the_gradient_reaches_every_texel_under_the_pixels(shape, azimuth):
    mesh, values = square(random(3, *shape[-2:])), random(*shape, 3).requires_grad_()
    texture = AtlasTexture(values) if len(shape) == 3 else None
    texture = texture or replace(mesh.texture, image=values.permute(2, 0, 1))
    image = draw(replace(mesh, texture=texture), View.orbit(azimuth, 10, 5, 16))
    assert torch.autograd.grad(image.sum(), values)[0].min() > 0


def test_a_fine_chequerboard_does_not_alias():
    board = ((torch.arange(256)[:, None] + torch.arange(256)) % 2).float().expand(3, -1, -1)
    assert (draw(square(board, 4), View.orbit(15, 10, 2, 24)) - 0.5).abs().max() < 1e-4


@pytest.mark.parametrize("shading", ["phong", "gouraud"])
@pytest.mark.parametrize("form", ["uv", "odd uv", "atlas", "vertex"])
def test_gradcheck(form, shading):
    mesh = square(random(3, 1, 1))
    shape, make = {
        "uv": ((3, 8, 8), lambda values: replace(mesh.texture, image=values)),
        "odd uv": (
            (3, 5, 7),
            lambda v: replace(mesh.texture, image=v, offsets=random(2, 2, 2) / 9),
        ),
        "atlas": ((2, 4, 4, 3), AtlasTexture),
        "vertex": ((4, 3), VertexTexture),
    }[form]
    scene = Scene([mesh, ball(0)])
    views = [scene.orbit(20, 10, size=12), scene.orbit(130, -30, 9, size=12)]

    def render(values):
        return scene.render(views, textures={0: make(values)}, shading=shading).images

    values = (0.1 + 0.6 * random(*shape)).double().requires_grad_()
    assert torch.autograd.grad(render(values).sum(), values)[0].abs().sum() > 1
    assert torch.autograd.gradcheck(render, values, fast_mode=True)


@pytest.mark.parametrize("distances", [(9,), (0.3, 1, 3)])
def test_gradcheck_of_a_large_pyramid(distances):
    """Large levels are halved by a backward pass of their own, whether they are read or not."""
    scene = Scene([mesh := square(random(3, 1, 1))])
    views = [View.orbit(30, 10, distance, 24) for distance in distances]

    def render(image):
        return scene.render(views, textures={0: replace(mesh.texture, image=image)}).images

    image = (0.1 + 0.6 * random(3, 128, 128)).double().requires_grad_()
    assert torch.autograd.gradcheck(render, image, atol=1e-12, rtol=1e-5, fast_mode=True)


@pytest.mark.parametrize(("shading", "error"), [("phong", 0.01), ("gouraud", 0.03)])
@pytest.mark.parametrize("inside_out", [False, True])
def test_a_ball_is_lit_by_phongs_formula(shading, error, inside_out):
    mesh = ball(4, specular=0.5, shininess=8)
    mesh = replace(mesh, faces=mesh.faces.flip(1)) if inside_out else mesh
    light, view = Light((0.1, 0.2, 0.3), 0.6, 0.7, (2, 1, 2)), View.orbit(90, 0, 4, 40)
    image = Scene([mesh], 1).render(view, light=light, shading=shading).images[0].flatten(1).T
    hit, normal = cast(mesh.vertices, mesh.faces, view)
    lamp, eye = np.array([2, 1, -2]) / 3, trimesh.unitize([4, 0, 0] - normal)
    facing = (normal @ lamp).clip(0)[:, None]
    mirrored = ((2 * facing * normal - lamp) * eye).sum(1, keepdims=True).clip(0)
    expected = 0.5 * (np.array(light.ambient) + 0.6 * facing) + 0.35 * mirrored**8 * (facing > 0)
    assert mirrored.max() > 0.98
    assert abs(image.numpy() - expected)[hit >= 0].max() < error


def test_gouraud_misses_a_highlight_between_vertices():
    scene = Scene([replace(square(torch.zeros(3, 1, 1)), specular=1, shininess=20)])
    look = {"light": Light(0, 0, 1, (0, 0, 1))}
    assert scene.render(head_on(15), **look).images.max() > 0.99
    assert scene.render(head_on(15), shading="gouraud", **look).images.max() < 0.01


@pytest.mark.parametrize("one_mesh", [False, True])
def test_outlines_and_overlaps_are_antialiased(one_mesh):
    back, front = square(torch.zeros(3, 1, 1), 1.9, -0.9), square(torch.ones(3, 1, 1), 0.75)
    meshes = [back, front]
    if one_mesh:
        vertices, faces = (
            torch.cat([back.vertices, front.vertices]),
            torch.cat([HALVES, HALVES + 4]),
        )
        meshes = [Mesh(vertices, faces, VertexTexture(1 + vertices[:, 2:].sign().expand(-1, 3)))]
    drawn = Scene(meshes).render(head_on(36), light=FLAT, background=(0.0, 0.0, 0.0))
    assert drawn.images[0, 0].sum() == pytest.approx(13.5**2, rel=0.08)
    moved = View.orbit(0, 0, 1, 40, field_of_view=90)  # the front square spans 12.5 to 27.5
    row = Scene(meshes).render(moved, light=FLAT).images[0, 0, 20]
    assert row[9:15].tolist() == pytest.approx([1, 0, 0, 0.5, 1, 1], abs=1e-4)


def test_photos_masks_and_boxes():
    meshes = [square(torch.zeros(3, 7, 5), 1), square(torch.ones(3, 32, 32), 0.25, 0.5)]
    photos, away = random(2, 3, 16, 16), View.orbit(0, 0, 1, 16, target=(0, 0, -5))
    drawn = Scene(meshes).render([head_on(16), away], light=FLAT, background=photos)
    expected = photos.clone()
    expected[0, :, 4:12, 4:12], expected[0, :, 6:10, 6:10] = 0, 1
    assert torch.allclose(drawn.images, expected, atol=1e-5)
    assert drawn.boxes.tolist() == [[4, 4, 12, 12], [0, 0, 0, 0]]
    assert drawn.masks.sum((2, 3)).tolist() == [[48, 16], [0, 0]]
    assert torch.equal(Scene(meshes).render(away, background=photos[1]).images[0], photos[1])


def test_a_batch_shares_one_pyramid_and_equals_its_views(monkeypatch):
    scenes = [Scene([square(random(3, 4, 4), side), ball(1)]) for side in (3, 4)]
    seen = [scene.rasterise(scene.orbit(30 * n, size=24)) for n, scene in enumerate(scenes)]
    image = random(3, 64, 64)
    worn = [{0: UVTexture(image, CORNERS, HALVES, offsets=random(2, 3, 3, seed=n))} for n in (0, 1)]
    lights = [Light(), Light(0.2, (0.9, 0.5, 0.1))]
    alone = [shade([s], w, light).images for s, w, light in zip(seen, worn, lights, strict=True)]
    built, table = [], UVTexture.table
    monkeypatch.setattr(UVTexture, "table", lambda *given: built.append(1) or table(*given))
    assert torch.allclose(shade(seen, worn, lights).images, torch.cat(alone), atol=1e-6)
    assert len(built) == 1


def test_the_cache_keeps_recent_views_within_its_budget():
    size = Scene([ball()]).rasterise(View.orbit(0, 0, 4, 96)).nbytes
    scene = Scene([ball()], cache_mb=2.6 * size / 2**20)
    first, second = (scene.rasterise(View.orbit(azimuth, 0, 4, 96)) for azimuth in (0, 10))
    assert scene.rasterise(View.orbit(360, 0, 4, 96)) is first
    scene.rasterise(View.orbit(20, 0, 4, 96))
    assert scene.rasterise(first.view) is first and scene.rasterise(second.view) is not second


def test_a_cached_view_follows_every_change_of_texture(monkeypatch):
    mesh, view = square(random(3, 8, 8)), View.orbit(20, 10, 3, 16)
    scene, own = Scene([mesh]), replace(mesh.texture, uvs=CORNERS.clone())

    def check(texture):
        drawn = scene.render(view, textures={0: texture}, light=FLAT, background=BLACK).images[0]
        assert torch.equal(drawn, draw(replace(mesh, texture=texture), view))

    changes = {"image": random(3, 8, 4), "repeats": (2, 1), "uv_faces": HALVES.flip(1)}
    for name, value in (changes | {"uvs": CORNERS / 2, "offsets": random(2, 2, 2)}).items():
        check(own)
        check(replace(own, **{name: value}))
    for texture in (to_atlas(mesh, 2), to_atlas(mesh, 3), to_vertex(mesh), own):
        check(texture)
    own.uvs.mul_(0.5)
    check(own)
    with torch.inference_mode():
        passing = replace(own, uvs=CORNERS.clone())
        check(passing)
        passing.uvs.mul_(0.5)
        check(passing)
    monkeypatch.delattr(UVTexture, "taps")  # new colours need none
    assert scene.render(view, textures={0: replace(own, image=own.image * 0)}).images.min() < 0.1


def test_a_view_cached_during_inference_can_be_trained_on():
    scene = Scene([square(image := random(3, 8, 8).requires_grad_())])
    with torch.inference_mode():
        scene.render(head_on(8))
    with torch.autocast("cpu"):
        drawn = scene.render(head_on(8), light=FLAT).images
    assert torch.autograd.grad(drawn.sum(), image)[0].sum() == pytest.approx(3 * 64)


def test_degenerate_and_doubled_faces_change_nothing():
    mesh = ball(1)
    faces = torch.cat([mesh.faces, torch.tensor([[0, 0, 0], [0, 1, 1]]), mesh.faces.flip(1)])
    drawn = Scene([replace(mesh, faces=faces)]).render(view := View.orbit(0, 0, 4, 32))
    assert torch.equal(drawn.masks, Scene([mesh]).render(view).masks)
    assert drawn.images.isfinite().all()


def test_conversions_keep_the_picture_and_the_gradient():
    mesh, view = ball(), View.orbit(30, 20, 2, 48)
    colours = ((mesh.vertices + 1) / 2).requires_grad_()
    mesh = replace(mesh, texture=VertexTexture(colours))
    expected = draw(mesh, view)
    forms = [to_vertex, lambda mesh: to_atlas(mesh, 5), lambda mesh: to_uv(mesh, 250)]
    for first in forms:
        between = replace(mesh, texture=first(mesh))
        for second in forms:
            image = draw(replace(mesh, texture=second(between)), view)
            assert (image - expected).abs().mean() < 0.01
            gradient = torch.autograd.grad(image.sum(), colours, retain_graph=True)[0]
            assert gradient.sum() == pytest.approx(
                3 * float(expected.detach().sum(0).gt(0).sum()), 0.1
            )


@pytest.mark.parametrize("size", [25, 47, 64])
def test_a_faces_cell_holds_no_colour_of_its_neighbours(size):
    mesh = replace(ball(0), texture=AtlasTexture(random(20, 1, 1, 3)))
    baked, view = (
        replace(mesh, texture=to_uv(mesh, size)),
        View.orbit(0, 0, 2, 64, field_of_view=20),
    )
    assert torch.allclose(draw(baked, view, 1), draw(mesh, view, 1), atol=1e-4)


def test_baking_a_texture_into_its_own_form_returns_it():
    mesh = square(random(3, 16, 16))
    assert torch.allclose(to_uv(mesh, 16, mesh.texture).image, mesh.texture.image, atol=1e-4)
    mesh = replace(mesh, texture=AtlasTexture(random(2, 1, 1, 3)))
    assert torch.allclose(to_atlas(mesh, 3).texels, mesh.texture.texels.expand(2, 3, 3, 3))
    mesh = replace(mesh, texture=AtlasTexture(random(2, 4, 4, 3)))
    assert torch.allclose(to_atlas(mesh, 4).texels, mesh.texture.texels, atol=1e-4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: replace(m, faces=m.faces + 1), "faces must index from 0 to 3"),
        (lambda m: replace(m, vertices=m.vertices.T), "V x 3"),
        (lambda m: replace(m, vertices=m.vertices * math.nan), "NaN"),
        (lambda m: replace(m.texture, image=random(8, 8, 3)), "3 x H x W"),
        (lambda m: replace(m, texture=AtlasTexture(random(3, 2, 2, 3))), "2 x R x R x 3"),
        (lambda m: Scene([]), "meshes must be at least 1"),
        (lambda m: Scene([m]).orbit(distance=0), "distance"),
        (lambda m: Scene([m]).orbit(field_of_view=0), "field_of_view"),
        (lambda m: Scene([m]).render([head_on(4), head_on(5)]), "one size"),
        (lambda m: Scene([m]).render(head_on(4), background=random(3, 5, 4)), "backgrounds"),
        (lambda m: Scene([m]).render(head_on(4), background=(255, 0, 0)), "255"),
        (lambda m: Scene([m]).render(head_on(4), textures={1: m.texture}), "mesh 1"),
        (lambda m: Scene([m]).render(head_on(4), light=[FLAT] * 2), "2 lights for 1"),
        (lambda m: draw(square(random(3, 4, 4) * 255), head_on(4)), "255"),
        (lambda m: View.pinhole(np.eye(3), 2 * np.eye(3), [0, 0, 1], 8), "orthonormal"),
        (lambda m: Light(direction=(0, 0, 0)), "direction"),
        (lambda m: to_uv(m, 8), "size of 10"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(PatchwashError, match=message):
        mistake(square(random(3, 4, 4)))
