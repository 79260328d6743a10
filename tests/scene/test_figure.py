from itertools import product

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial import KDTree

from patchwash.errors import PatchwashError
from patchwash.scene.figure import BUILDS, POSES, Figure
from patchwash.scene.figure_file import PATH
from patchwash.scene.panels import panels
from patchwash.scene.stage import Scene

every_figure = pytest.mark.parametrize(("pose", "build"), list(product(POSES, BUILDS)))


def solid(*meshes):
    parts = [trimesh.Trimesh(m.vertices.numpy(), m.faces.numpy(), process=False) for m in meshes]
    return trimesh.util.concatenate(parts)


def rim(mesh):
    edges = solid(mesh).edges_sorted
    return mesh.vertices.numpy()[np.unique(edges[trimesh.grouping.group_rows(edges, 1)])]


def test_the_asset_is_small_and_all_figures_differ_only_in_their_vertices():
    assert PATH.stat().st_size < 2.5e6
    first = Figure().meshes()
    assert 14_000 < sum(len(mesh.faces) for mesh in first) < 16_000
    figures = [Figure(pose, build).meshes() for pose, build in product(POSES, BUILDS)]
    assert all(a.faces.equal(b.faces) for each in figures for a, b in zip(each, first, strict=True))
    assert torch.pdist(torch.stack([each[1].vertices.flatten() for each in figures])).min() > 1


@pytest.mark.parametrize(("build", "height"), [("average", 1.79), ("slim", 1.71), ("heavy", 1.81)])
def test_a_figure_stands_on_the_ground_at_its_height_with_its_toes_ahead(build, height):
    points = Figure("standing", build).meshes()[0].vertices
    assert points[:, 1].min() == 0
    assert points[:, 1].max() == pytest.approx(height, abs=0.02)
    soles, ankles = points[points[:, 1] < 0.02], points[(points[:, 1] - 0.1).abs() < 0.02]
    assert soles[:, 2].max() > ankles[:, 2].max() + 0.08


@every_figure
def test_no_cut_end_of_skin_or_waistband_shows_through_the_clothes(pose, build):
    skin, garments = Figure(pose, build).meshes()
    openings, ends = rim(garments), rim(skin)
    ends = ends[KDTree(openings).query(ends)[0] > 1e-3]  # the lining ends at the openings
    trousers_top = max(panel.box[3] for panel in panels("trousers"))
    texture = garments.texture
    on_trousers = garments.faces[texture.uvs[texture.uv_faces][..., 1] <= trousers_top]
    waist = openings[KDTree(garments.vertices[on_trousers]).query(openings)[0] == 0]
    waist = waist[waist[:, 1] > 0.7]
    assert len(ends) > 100
    assert len(waist) > 30
    hidden, directions = np.vstack([ends, waist]), trimesh.creation.icosphere(1).vertices
    starts = (hidden[:, None] + 1e-4 * directions).reshape(-1, 3)
    blocked = solid(skin, garments).ray.intersects_any(
        starts, np.tile(directions, (len(hidden), 1))
    )
    assert blocked.all(), starts[~blocked]


@every_figure
def test_rays_from_all_around_meet_the_outside_of_the_figure(pose, build):
    figure, random = solid(*Figure(pose, build).meshes()), np.random.default_rng(0)
    directions = trimesh.unitize(random.normal(size=(5000, 3)))
    targets = trimesh.sample.sample_surface(figure, 5000, seed=0)[0]
    faces = figure.ray.intersects_first(targets - 3 * directions, directions)
    from_inside = (figure.face_normals[faces] * directions).sum(1) > 0
    assert from_inside.mean() < 0.001


def test_the_texture_is_worn_as_given_and_gets_gradients():
    image = torch.full((3, 32, 32), 0.5, requires_grad=True)
    scene = Scene(Figure().meshes(image))
    scene.render(scene.orbit(size=64)).images.sum().backward()
    front, back = (
        image.grad[:, int(32 * (1 - v)), int(32 * u)]
        for u, v in (panel.centre for panel in panels(["shirt-front", "shirt-back"]))
    )
    assert (front > 100 * back).all()  # coarse mip levels reach a little of everything


def test_changing_a_mesh_leaves_later_figures_alone():
    for mesh in Figure().meshes():
        for tensor in mesh.vertices, mesh.faces, *vars(mesh.texture).values():
            if isinstance(tensor, torch.Tensor):
                tensor.zero_()
    skin, garments = Figure().meshes()
    texture = garments.texture
    kept = skin.vertices, skin.faces, skin.texture.colours, texture.image, texture.uvs
    assert all(tensor.any() for tensor in kept)


def test_bad_names_and_textures_are_refused_with_the_cause():
    with pytest.raises(PatchwashError, match="unknown pose 'sitting': choose from standing"):
        Figure("sitting")
    with pytest.raises(PatchwashError, match="unknown build"):
        Figure(build="tall")
    with pytest.raises(PatchwashError, match="3 x H x W"):
        Figure().meshes(torch.zeros(8, 8, 3))
