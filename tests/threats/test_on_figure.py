import pytest
import torch

from patchwash.scene.conversion import to_uv
from patchwash.scene.figure import Figure
from patchwash.scene.mesh import Mesh
from patchwash.scene.panels import fill_gaps, panel_mask, panels, plain_texture, side_metres
from patchwash.scene.studio import CLOTH, Studio
from patchwash.scene.tps import ClothWarp
from patchwash.threats.baked import Baked
from patchwash.threats.conditions import Conditions
from patchwash.threats.expandable import Toroidal
from patchwash.threats.layouts import SHAPES, AllOver, Logo
from patchwash.threats.on_figure import OnFigure, dressed
from patchwash.threats.printed import Printed
from patchwash.threats.worn import WEARER

CPU = torch.device("cpu")
STUDIO = Studio("standing", "average", CPU, cache_mb=16)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def show(colours, count=1, distance=3.0, conditions=None, **options):
    side = colours.shape[1]
    pattern = Printed(colours, torch.ones(side, side))
    threat = OnFigure(pattern, AllOver((side, side)), STUDIO, conditions or Conditions(), **options)
    shots = torch.tensor([[0, 0, 0, distance, 0, 0]]).repeat(count, 1)
    draws = torch.rand(threat.draw_size, count, generator=seeded()).T
    return threat.apply(torch.zeros(1, 0), torch.zeros(count, 3, 96, 96), shots, draws)


def test_the_truth_is_the_box_of_the_pixels_drawn():
    images, mask, truth = show(torch.ones(3, 32, 32))
    rows, columns = images[0].amax(0).nonzero().T
    drawn = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert (truth[0, 0, :4] - drawn).abs().max() <= 0.5
    assert truth[0, 0, 4] == WEARER
    assert (images != show(torch.zeros(3, 32, 32)).images).any(1, keepdim=True).equal(mask > 0)


def test_what_lies_between_the_panels_never_shows_even_from_afar():
    white = torch.ones(3, 128, 128)
    gapped = white * panel_mask(128, bleed=0)
    assert fill_gaps(gapped).equal(white)
    assert show(gapped, distance=12).images.equal(show(white, distance=12).images)


def test_dropout_bares_its_share_of_the_cloth_anew_in_each_scene():
    white = torch.ones(3, 64, 64)
    whole, dropped = show(white, 12), show(white, 12, dropout=0.3)
    assert dropped.mask.sum() / whole.mask.sum() == pytest.approx(0.7, abs=0.03)
    assert not dropped.mask[0].equal(dropped.mask[1])
    bare = (dropped.mask < 1e-4).expand(-1, 3, -1, -1) & (whole.mask == 1)
    assert bare.any()
    seen = STUDIO.rasterise(torch.tensor([[0, 0, 0, 3.0, 0, 0]] * 12), (96, 96))
    draws = torch.rand(4 + Conditions().draws, 12, generator=seeded()).T[:, 4:]
    plain = dressed(seen, plain_texture(64)[None], 0 * whole.images, Conditions(), draws)
    assert torch.allclose(dropped.images[bare], plain.images[bare], atol=1e-3)


def test_folds_move_the_print_and_not_the_figure():
    cloth = torch.rand(3, 32, 32, generator=seeded())
    flat, still, bent = (
        show(cloth, conditions=Conditions(warp=each)) for each in (None, ClothWarp(0), ClothWarp())
    )
    assert torch.allclose(flat.images, still.images, atol=1e-5)
    moved = (bent.images - flat.images).abs().amax(1, keepdim=True)
    assert moved[flat.mask == 1].mean() > 0.02
    assert moved[flat.mask == 0].max() == 0


def test_a_fold_is_measured_in_half_sides_of_its_panel():
    conditions = Conditions(warp=ClothWarp(0.1))
    offsets = conditions.folds(torch.ones(1, conditions.draws))[0]  # all points move right and down
    for panel in panels():
        (left, bottom, right, top), (u, v) = panel.box, panel.centre
        moved = offsets[:, int((1 - v) * offsets.shape[1]), int(u * offsets.shape[2])]
        assert moved.tolist() == pytest.approx([(right - left) / 20, (bottom - top) / 20], rel=0.01)


@pytest.mark.parametrize("metres", [0.11, 0.17, 0.25])
def test_a_tile_repeats_at_its_size_in_metres(metres):
    pattern = Toroidal((32, 32))
    threat = OnFigure(pattern, AllOver((32, 32), metres), STUDIO, Conditions())
    texture = threat.texture(10 * pattern.init(seeded()))
    side, u = texture.shape[1], panels("leg-left-front")[0].centre[0]
    inside = panel_mask(side, "leg-left-front", 0)[:, int(u * side)]
    strip = texture[:, inside, int(u * side)]
    period = next(n for n in range(1, side) if strip[:, n:].equal(strip[:, :-n]))
    assert period * side_metres() / side == pytest.approx(metres, rel=0.005)


@pytest.mark.parametrize("kind", ["atlas", "vertex"])
def test_baked_forms_agree_with_the_renderers_conversion(kind):
    pattern, cloth = Baked(kind, (96, 96)), Figure().meshes()[CLOTH]
    parameters = 10 * (pattern.init(seeded()) - 0.45)
    mesh = Mesh(cloth.vertices, cloth.faces, pattern.texture(parameters))
    error = (pattern.picture(parameters) - to_uv(mesh, 96, cloth.texture).image).abs()
    assert (error < 0.01).float().mean() > 0.99


def test_a_users_mask_keeps_its_proportions_and_way_up():
    shape = torch.zeros(20, 10)
    shape[:, :2] = shape[-4:] = 1  # an L
    logo = Logo(shape, 0.3, "shirt-front", 256)
    ink = logo.ink(torch.ones(logo.piece))[0]
    rows, columns = ink.nonzero().T
    box = ink[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    assert [n * side_metres() / 256 for n in box.shape] == pytest.approx([0.3, 0.15], abs=0.01)
    assert (box[0, 0], box[0, -1], box[-1, -1]) == (1, 0, 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_logo_stays_on_its_panel(shape):
    logo = Logo(shape, 0.6, "sleeve-left", 128)
    ink = logo.ink(torch.ones(logo.piece))[0] > 0
    assert not (ink & panel_mask(128, bleed=0) & ~panel_mask(128, "sleeve-left", 0)).any()
