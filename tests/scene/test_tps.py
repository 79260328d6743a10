import numpy as np
import pytest
import torch
from scipy.interpolate import RBFInterpolator
from torch.nn import functional

from patchwash.errors import PatchwashError
from patchwash.scene.tps import ClothWarp


def rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def grid(count):
    steps = torch.linspace(-1, 1, count)
    return torch.cartesian_prod(steps, steps).flip(1)


def measured(seed):
    flat = 100 + 50 * grid(4)
    return torch.cat([flat, 300 + 2 * flat + 20 * rand(16, 2, seed=seed)], 1).mul(4).round() / 4


def test_random_warps_equal_scipy():
    warp, points = ClothWarp(0.2), 2.4 * rand(3, 7, 5, 2) - 1.2
    draws = rand(3, warp.draws, seed=1)
    for mine, some, row in zip(warp.displacement(points, draws), points, draws, strict=True):
        spline = RBFInterpolator(grid(5), 0.2 * (2 * row - 1).view(25, 2))
        np.testing.assert_allclose(mine.view(-1, 2), spline(some.view(-1, 2)), atol=1e-5)


def test_fitted_warp_takes_worn_points_to_flat_ones_as_scipy_does():
    flat = grid(4)
    worn = flat + 0.2 * rand(16, 2)
    worn = (worn - worn.mean(0)) * flat.norm() / (worn - worn.mean(0)).norm()
    warp = ClothWarp.fitted(torch.cat([30 * flat + 5, 7 * worn - 90], 1).numpy())
    points = torch.cat([worn, 2 * rand(40, 2) - 1])
    found = warp.displacement(points[None], rand(1, warp.draws))[0]
    torch.testing.assert_close(worn + found[:16], flat, atol=1e-5, rtol=0)
    np.testing.assert_allclose(found, RBFInterpolator(worn, flat - worn)(points), atol=1e-5)


def test_a_draw_picks_a_frame_and_frames_may_lack_points():
    frames = [measured(0), measured(1)[1:]]
    fields = ClothWarp.fitted(frames).field((6, 6), torch.tensor([[0.49], [0.5], [1.0]]))
    alone = [ClothWarp.fitted(frame).field((6, 6), rand(1, 1)) for frame in frames]
    torch.testing.assert_close(fields, torch.cat([alone[0], alone[1], alone[1]]))
    assert not torch.allclose(*alone)


@pytest.mark.parametrize(
    "warp", [ClothWarp(points=3), ClothWarp.fitted([measured(0), measured(1)])]
)
def test_field_is_the_displacement_of_a_sampling_grid(warp):
    draws = rand(4, warp.draws)
    pixels = functional.affine_grid(torch.eye(2, 3).expand(4, 2, 3), (4, 1, 9, 14), False)
    torch.testing.assert_close(warp.field((9, 14), draws), warp.displacement(pixels, draws))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("frame,x,y,x',y'\n,mm,mm,px,px", "{f},{0},{1},{2},{3}"),
        ("\ufeffShirt, 2027\r\n\r\nX;Y;X2;Y2;Frame", "{0};{1};{2};{3};img{f}.jpg"),
        ("id\tworn_x\tflat_x\tworn_y\tflat_y\tphoto", "7\t{2}\t{0}\t{3}\t{1}\t{f}"),
        ("frame x y u v", "{f} {0}  {1} {2} {3}"),
    ],
)
def test_tables_load_as_people_save_them(tmp_path, header, row):
    frames = [measured(0), measured(1)]
    body = "\n".join(row.format(*pair, f=f) for f in (0, 1) for pair in frames[f].tolist())
    body = body.replace(".", ",") if ";" in row else body
    (tmp_path / "w.csv").write_text(f"{header}\n{body}\n\n", encoding="utf-8")
    draws = torch.tensor([[0.1], [0.9]])
    expected = ClothWarp.fitted(frames).field((5, 5), draws)
    torch.testing.assert_close(ClothWarp.load(tmp_path / "w.csv").field((5, 5), draws), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows like"),
        ("0,0,0,0\n1,1,1,2\n2,2,2,1", "not in line"),
        ("0,0,0,0\n1,0,1,0\n0,1,0,1\n0,0,1,1", "two partners"),
        ("0,O,0,0\n1,0,1,0\n0,1,0,1\n1,1,1,1", "line 1: column 2 needs a number"),
        ("0,0,0,0\n1,0,1\n0,1,0,1", "line 2: column 4 .* blank"),
        ("1,0,0,0,0\n1,1,0,1,0\n1,0,1,0,1", "5 columns"),
        ("0;0;0;0\n1,000;0;1.5;0\n0;1;0;1", "decimal mark"),
        ("0;0;0;0\n1,000;0;15;0\n0;1;0;1", "ambiguous"),
        ("#DIV/0!,0,0,0\n1,0,1,0\n0,1,0,1\n1,1,1,1", "line 1: column 1"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, cause):
    (tmp_path / "w.csv").write_text(text)
    with pytest.raises(PatchwashError, match=cause):
        ClothWarp.load(tmp_path / "w.csv")
