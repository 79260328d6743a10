import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from patchwash.errors import PatchwashError
from patchwash.render import Light, Scene, View, load_meshes

POINTS = "v -1 -1 0\nv 0 -1 0\nv 0 1 0\nv -1 1 0\nv 1 -1 0\nv 1 1 0\n"
UVS = "vt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
OBJ = f"""# Blender, with its mtllib below
mtllib my scene.mtl
o Plane
{POINTS}vn 0 0 1
{UVS}s 0
usemtl Printed.001
f 1/1/1 2/2/1 3/3/1 4/4/1
usemtl Green paint
f 2//1 5//1 6//1 3//1
"""
MTL = """newmtl Printed.001
Ns 250.0
Kd 0.8 0.8 0.8
Ks 0.5 0.5 0.5
illum 2
map_Kd print 1.png

newmtl Green paint
Kd 0 1 0
illum 1
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 4, 3), np.uint8)


def load(folder, obj=OBJ, mtl=MTL, encoding="utf-8", **options):
    (folder / "scene.obj").write_bytes(obj.encode(encoding))
    if mtl is not None:
        (folder / "my scene.mtl").write_bytes(mtl.encode(encoding))
    Image.fromarray(PIXELS).save(folder / "print 1.png")
    return load_meshes(folder / "scene.obj", **options)


def picture(meshes):
    drawn = Scene(meshes).render(View.orbit(0, 0, 1, 8, field_of_view=90), light=Light(1, 0, 0))
    return (drawn.images[0].permute(1, 2, 0) * 255).round().numpy()


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"obj": OBJ.replace("\n", "\r\n"), "mtl": MTL.replace("\n", "\r\n")},
        {"obj": OBJ.replace("v ", "  v\t").replace("/1\n", "/1 # a face\n")},
        {"obj": OBJ.replace("my scene.mtl", "./MY SCENE.MTL").replace("2/2/1 ", "2/2/1 \\\n")},
        {"obj": OBJ.replace("2//1 5//1 6//1 3//1", "-5 -2 -1 -4") + "v 9 9 9\n"},
        {"obj": OBJ.replace("f 2//1 5//1 6//1 3//1", "f 2 5 6\nf 2/1 6/1 3/1")},
        {"mtl": MTL.replace("print 1.png", r"C:\Users\me\maps\Print 1.PNG")},
        {"mtl": MTL.replace("map_Kd", "map_Kd -s 1 1 1 -clamp off")},
    ],
)
def test_materials_however_the_file_was_saved(tmp_path, saved):
    printed, green = meshes = load(tmp_path, **saved)
    assert (picture(meshes)[:, :4] == PIXELS).all() and (
        picture(meshes)[:, 4:] == [0, 255, 0]
    ).all()
    assert (printed.specular, printed.shininess, green.specular) == (0.5, 250, 0)


def test_a_pictures_scale_and_offset_apply(tmp_path):
    meshes = load(tmp_path, mtl=MTL.replace("map_Kd", "map_Kd -o 0.25 0 0 -s -1 1"))
    assert (picture(meshes)[:, :4] == np.roll(PIXELS[:, ::-1], 1, 1)).all()


@pytest.mark.parametrize("white", [1, 255])
def test_vertex_colours(tmp_path, white):
    points = POINTS.replace("\n", f" {white} 0 {0.2 * white}\n")
    assert (picture(load(tmp_path, points + "f 1 2 5 6 3 4\n")) == [255, 0, 51]).all()


def test_a_concave_polygon_keeps_its_shape(tmp_path):
    ell = [(1, 0), (0, 0), (0, 1), (-1, 1), (-1, -1), (1, -1)]
    obj = "".join(f"v {x} {y} 0\n" for x, y in ell[-1:] + ell[:-1]) + "f 1 2 3 4 5 6"
    covered = picture(load(tmp_path, obj))[..., 0] < 255
    assert covered.sum() == 48 and not covered[:4, 4:].any()


def test_without_normals_a_cube_is_sharp_and_a_ball_smooth(tmp_path):
    shapes = trimesh.creation.box(), trimesh.creation.icosphere(2)
    cube, ball = (
        load(tmp_path, s.export(file_type="obj", include_normals=False))[0] for s in shapes
    )
    assert len(cube.vertices) == 24 and cube.normals.abs().amax(1).min() == 1
    assert len(ball.vertices) == 162 and torch.allclose(ball.normals, ball.vertices, atol=0.02)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"mtl": None}, "needs my scene.mtl, which is missing"),
        ({"mtl": MTL.replace("print 1", "gone")}, "needs gone.png, which is missing"),
        ({"mtl": MTL.replace("print 1.png", "scene.obj")}, "not a supported picture"),
        ({"mtl": MTL.replace("Green", "Red")}, "no material 'Green paint'"),
        ({"mtl": "\0\1\2"}, "no material"),
        ({"obj": OBJ.replace("1/1/1 2/2/1 3/3/1 4/4/1", "1 2 3 4")}, "without UVs"),
        ({"obj": ""}, "no faces"),
        ({"obj": "\x89PNG\0\1"}, "no faces"),
        ({"obj": POINTS + "f 1 2 7"}, "v 7, which is missing"),
        ({"obj": POINTS + "f 0 1 2"}, "v 0, which is missing"),
        ({"obj": POINTS + "f 1 2"}, "cut short"),
        ({"obj": POINTS + "f 1 2 x"}, "damaged"),
        ({"obj": POINTS + "v 1 nan 2\nf 1 2 7"}, "three finite"),
        ({"obj": POINTS + "v 1 2\nf 1 2 7"}, "three finite"),
        ({"obj": POINTS + "v 1,5 2,5 0\nf 1 2 7"}, "damaged"),
    ],
)
def test_faults_are_named_in_one_line(tmp_path, saved, message):
    with pytest.raises(PatchwashError, match=message) as error:
        load(tmp_path, **saved)
    assert "\n" not in str(error.value) and "scene.obj" in str(error.value)


def test_materials_can_be_left_out(tmp_path):
    assert np.ptp(picture(load(tmp_path, mtl=None, materials=False))) <= 1


def test_makehuman_quads_keep_their_area_and_uvs(shared_data):
    path = shared_data / "meshes" / "female_sportsuit01.obj"
    (mesh,), peer = load_meshes(path), trimesh.load_mesh(path, process=False)
    assert len(mesh.faces) == 2 * 1718
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(peer.area, rel=1e-3)
    ours = np.hstack(
        [mesh.vertices[mesh.faces.flatten()], mesh.texture.uvs[mesh.texture.uv_faces.flatten()]]
    )
    theirs = np.hstack([peer.vertices, peer.visual.uv]).astype("f4")
    assert np.array_equal(np.unique(ours, axis=0), np.unique(theirs, axis=0))
