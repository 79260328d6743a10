import re
from itertools import combinations, product

import numpy as np
import pytest
import torch
import trimesh
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.path import Path as Polygon
from PIL import Image
from scipy.spatial import KDTree
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.scene.figure import BUILDS, POSES, Figure
from patchwash.scene.panels import (
    panel_mask,
    panels,
    plain_texture,
    save_panels,
    save_texture,
    side_metres,
)


def triangles(figure=None):
    """Each garment face on the body, F x 3 x 3, and in the texture, F x 3 x 2."""
    mesh = (figure or Figure()).meshes()[1]
    flat = mesh.texture.uvs[mesh.texture.uv_faces]
    return mesh.vertices[mesh.faces].double().numpy(), flat.double().numpy()


def flat_areas(flat):
    return np.linalg.det(flat[:, 1:] - flat[:, :1]) / 2


def stretches(worn, flat):
    """F x 3 x 2: the metres on the body for a metre of cloth along u and along v."""
    sides = side_metres() * (flat[:, 1:] - flat[:, :1])
    return np.linalg.solve(sides, worn[:, 1:] - worn[:, :1]).swapaxes(1, 2)


def on(panel, flat):
    return Polygon(panel.outline).contains_points(flat.mean(1))


def spread(values, flat):
    return np.quantile(values, [0.05, 0.95], weights=flat_areas(flat), method="inverted_cdf")


@pytest.mark.parametrize(("pose", "build"), list(product(POSES, BUILDS)))
def test_texel_density_is_even_and_cloth_is_hardly_sheared(pose, build):
    worn, flat = triangles(Figure(pose, build))
    most, least = np.linalg.svd(stretches(worn, flat), compute_uv=False).T
    low, high = spread(np.sqrt(most * least), flat)
    limit = 1.1 if build == BUILDS[0] else 1.25
    assert 1 / limit < low < high < limit
    assert spread(most / least, flat)[1] < 1.6


def test_panels_neither_flip_nor_overlap_and_keep_their_distance():
    flat = triangles()[1]
    assert (flat_areas(flat) > 0).all()
    assert 0 < flat.min() < flat.max() < 1
    assert flat_areas(flat).sum() > 0.6
    assert (sum(on(panel, flat) for panel in panels()) == 1).all()
    for panel in panels():
        u, v = np.array(panel.outline).T
        enclosed = (u * np.roll(v, -1) - v * np.roll(u, -1)).sum() / 2
        assert flat_areas(flat[on(panel, flat)]).sum() == pytest.approx(enclosed)
        assert Polygon(panel.outline).contains_point(panel.centre)
    for a, b in combinations([np.array(panel.box) for panel in panels()], 2):
        assert side_metres() * max(*a[:2] - b[2:], *b[:2] - a[2:]) > 0.029


@pytest.mark.parametrize("panel", panels(), ids=lambda panel: panel.name)
def test_a_panel_is_upright_unmirrored_and_where_its_name_says(panel):
    worn, flat = triangles()
    near = np.linalg.norm(flat.mean(1) - panel.centre, axis=1) < 0.04
    right, up = trimesh.unitize(stretches(worn[near], flat[near]).mean(0).T)
    place, outward = worn[near].mean((0, 1)), np.cross(right, up)
    assert up[1] > 0.9
    for word, axis, sign in ("left", 0, 1), ("right", 0, -1), ("front", 2, 1), ("back", 2, -1):
        if word in panel.name:
            assert sign * (place - worn.mean((0, 1)))[axis] > 0.03
            assert sign * outward[axis] > 0.8 or (axis == 0 and panel.garment == "trousers")
    assert (place[1] > 1.2) == (panel.garment == "shirt")


@pytest.mark.parametrize("resolution", [32, 100, 512])
def test_the_mask_holds_every_texel_that_the_garments_read(resolution):
    flat = torch.from_numpy(triangles()[1])
    points = torch.cat([flat, (flat + flat.roll(1, 1)) / 2, flat.mean(1, keepdim=True)], 1)
    grid = (2 * points - 1) * torch.tensor([1, -1])
    unmasked = (~panel_mask(resolution)).double()[None, None]
    assert not functional.grid_sample(unmasked, grid[None], align_corners=False).any()


def test_masks_select_by_name_or_garment_and_have_the_panels_area():
    flat = triangles()[1]
    assert panel_mask(1024, bleed=0).float().mean() == pytest.approx(flat_areas(flat).sum(), 0.01)
    shirt, trousers = panel_mask(256, "shirt"), panel_mask(256, "trousers")
    assert not (shirt & trousers).any()
    assert (shirt | trousers).equal(panel_mask(256))
    assert shirt.equal(
        panel_mask(256, ["shirt-front", "shirt-back", "sleeve-left", "sleeve-right"])
    )


def test_a_plain_texture_gives_each_garment_its_colour():
    texture = plain_texture(256, (1, 0, 0), torch.tensor([0, 0.5, 1]))
    assert texture[:, panel_mask(256, "shirt")].T.unique(dim=0).tolist() == [[1, 0, 0]]
    assert texture[:, panel_mask(256, "trousers")].T.unique(dim=0).tolist() == [[0, 0.5, 1]]


def test_the_png_holds_the_texture_at_its_physical_size(tmp_path):
    pixels = torch.randint(256, (3, 200, 300), generator=torch.Generator().manual_seed(0))
    save_texture(tmp_path / "cloth.png", pixels / 255)
    with Image.open(tmp_path / "cloth.png") as picture:
        assert np.array_equal(picture, pixels.permute(1, 2, 0))
        metres = 0.0254 * np.divide(picture.size, picture.info["dpi"])
    assert metres == pytest.approx(side_metres(), rel=0.005)


def test_pages_show_each_panel_at_true_size_inside_its_allowance(tmp_path, monkeypatch):
    pages, save = [], PdfPages.savefig
    monkeypatch.setattr(
        PdfPages, "savefig", lambda pdf, page: (save(pdf, page), pages.append(page))
    )
    ramp = (torch.arange(64) + 0.5).expand(64, 64) / 64
    save_panels(tmp_path / "panels.pdf", torch.stack([ramp, 1 - ramp.T, 0 * ramp]), allowance_mm=10)
    boxes = re.findall(
        rb"/MediaBox \[ ?0 0 (\S+) (\S+) ?\]", (tmp_path / "panels.pdf").read_bytes()
    )
    side, border = 1000 * side_metres(), 10 + 20
    for panel, box, page in zip(panels(), boxes, pages, strict=True):
        seam = side * (np.array(panel.outline) - panel.box[:2]) + border
        assert np.array(box, float) * 25.4 / 72 == pytest.approx(seam.max(0) + border, abs=1)
        assert panel.name in [text.get_text() for text in page.axes[0].texts]
        cut = page.axes[0].collections[-1].get_paths()[0].vertices
        dense = Polygon(np.vstack([seam, seam[:1]])).interpolated(50).vertices
        assert KDTree(dense).query(cut)[0] == pytest.approx(10, abs=2)
    page.set_dpi(25.4)
    x, y = (side * (np.array(panel.centre) - panel.box[:2]) + border).astype(int)
    drawn = np.frombuffer(FigureCanvasAgg(page).print_to_buffer()[0], np.uint8)
    drawn = drawn.reshape(*page.canvas.get_width_height()[::-1], 4)[::-1]
    assert drawn[y, x, :3] / 255 == pytest.approx([*panel.centre, 0], abs=0.01)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda path: panel_mask(64, "hat"), "unknown panel 'hat'"),
        (lambda path: panel_mask(0), "resolution"),
        (lambda path: plain_texture(64, (255, 0, 0)), "from 0 to 1"),
        (lambda path: save_panels(path, 255 * plain_texture(8)), "divide by 255"),
        (lambda path: save_panels(path, plain_texture(8), -1), "allowance_mm"),
        (lambda path: save_texture(path, torch.zeros(8, 8, 3)), "3 x H x W"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(tmp_path, call, cause):
    with pytest.raises(PatchwashError, match=cause):
        call(tmp_path / "out")
    assert not list(tmp_path.iterdir())
