import random

import numpy as np
import pytest
import trimesh

from patchwash.scene.obj_file import load_meshes
from patchwash.scene.obj_geometry import read_parts
from patchwash.scene.polygon import triangles_of, triangulate


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_corners_gives_the_rows_that_were_written(seed):
    rng, lines, counts, expected = random.Random(seed), [], [0, 0, 0], {}
    for _ in range(30):
        for place, kind in enumerate(("v", "vt", "vn")):
            lines += [f"{kind} 1 2 3"] * (more := rng.randint(not counts[place], 2))
            counts[place] += more
        lines.append("usemtl " + (name := rng.choice(["a", "b c"])))
        for _ in range(rng.randint(1, 3)):
            rows = [[rng.randrange(-(k > 0), n) for k, n in enumerate(counts)] for _ in range(3)]
            corners = [
                "/".join(
                    "" if row < 0 else str(rng.choice([row + 1, row - count]))
                    for row, count in zip(corner, counts, strict=True)
                ).rstrip(rng.choice(["", "/"]))
                for corner in rows
            ]
            lines.append(" ".join(["f", *corners]))
            expected.setdefault(name, []).append(rows)
    parts = read_parts("\n".join(lines))
    assert {name: part.corners.tolist() for name, part in parts.items()} == expected


def test_many_polygons_are_cut_as_each_would_be_alone():
    rng = np.random.default_rng(0)
    outlines = [rng.normal(size=(size, 3)) for size in rng.choice([3, 4, 4, 4, 6], 300)]
    points = np.concatenate(outlines)
    together = points[triangles_of(points, np.array([*map(len, outlines)]))]
    alone = [each[np.array(triangulate(each.tolist()))] for each in outlines]
    assert np.array_equal(together, np.concatenate(alone))


def test_smooth_normals_are_trimeshs(tmp_path):
    ball = trimesh.creation.icosphere(2)
    ball.vertices += np.random.default_rng(0).normal(0, 0.01, ball.vertices.shape)
    ball.export(tmp_path / "ball.obj", include_normals=False)
    (mesh,) = load_meshes(tmp_path / "ball.obj")
    assert np.allclose(mesh.normals[mesh.faces], ball.vertex_normals[ball.faces], atol=1e-5)
