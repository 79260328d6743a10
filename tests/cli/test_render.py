import resource

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

SQUARE = (
    "v -1 -1 0\nv 1 -1 0\nv 1 1 0\nv -1 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nf 1/1 2/2 3/3 4/4\n"
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "square.obj").write_text(SQUARE)
    (tmp_path / "lost.obj").write_text("mtllib lost.mtl\n" + SQUARE)
    (tmp_path / "bare.obj").write_text("v 2 0 0\nv 3 0 0\nv 3 1 0\nf 1 2 3\n")
    Image.new("RGB", (30, 20), "blue").save("blue.png")
    stripes = Image.new("RGB", (32, 32), "red")
    stripes.paste("lime", (16, 0, 32, 32))
    stripes.save("stripes.png")


def pixels(path):
    return np.asarray(Image.open(path).convert("RGB")).astype(int)


def test_the_figure_wears_the_texture_over_a_photo_within_its_box(cli):
    look = "--texture stripes.png --tile 4 --background blue.png --pose Walking --build slim"
    result = cli("render", *look.split(), "--azimuth", 30, "--size", "80X120", "-o", "out.png")
    assert result.status == 0
    picture = pixels("out.png")
    assert picture.shape == (120, 80, 3)
    rows, columns = (picture != [0, 0, 255]).any(2).nonzero()
    box = [float(side) for side in result.out.split(":")[0].split()[1:]]
    assert box == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1
    )
    assert (picture[..., 1] > picture[..., 0] + 100).sum() > 30


def test_tiles_repeat_on_a_users_mesh(cli):
    cli(
        "render",
        "--mesh",
        "lost.obj",
        "--texture",
        "stripes.png",
        "--tile",
        3,
        "--size",
        64,
        "-o",
        "out.png",
    )
    row = pixels("out.png")[32]
    red = row[:, 0] > row[:, 1] + 100
    assert (red[1:] & ~red[:-1]).sum() == 3


def test_several_meshes_share_a_picture(cli):
    meshes = ["--mesh", "square.obj", "--mesh", "bare.obj", "--background", "#000"]
    assert cli("render", *meshes, "--size", 64, "--shading", "gouraud", "-o", "out.JPG").status == 0
    lit = pixels("out.JPG").max((0, 2)) > 80
    assert (lit[1:] & ~lit[:-1]).sum() == 2


@pytest.mark.parametrize("ending", ["gif", "webp", "mp4", "webm"])
def test_a_turntable_turns_once(cli, ending):
    look = "--mesh square.obj --texture stripes.png --size 65x47 --frames 4"
    name = f"turn.{ending}"
    assert cli("render", *look.split(), "-o", name).status == 0
    if ending in ("gif", "webp"):
        frames = [
            np.array(each.convert("RGB")) for each in ImageSequence.Iterator(Image.open(name))
        ]
    else:
        with av.open(name) as video:
            frames = [each.to_ndarray(format="rgb24") for each in video.decode(video=0)]
    assert [frame[23, 24].argmax() for frame in frames[::2]] == [0, 1]
    assert len(frames) == 4 and frames[1].min() > 200


@pytest.mark.parametrize("name", ["out.gif", "out.mp4"])
def test_a_turntable_of_nothing_is_not_written(cli, tmp_path, name):
    before = set(tmp_path.iterdir())
    look = "--mesh square.obj --azimuth 90 --size 32 --frames 2"
    result = cli("render", *look.split(), "-o", name)
    assert result.status == 1 and "nothing is in view" in result.err
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o out.txt", "unknown ending"),
        ("-o out.png --frames 3", "unknown ending"),
        ("-o blue.png", "--overwrite"),
        ("-o blue.png --texture blue.png --overwrite", "is an input"),
        ("-o out.png --size 0", "--size"),
        ("-o out.png --tile 2", "needs --texture"),
        ("-o out.png --pose flying", "choose from standing"),
        ("-o out.png --shading flat", "choose from phong"),
        ("-o out.png --background nowhere.jpg", "neither a file nor a colour"),
        ("-o out.png --texture square.obj", "not a supported picture"),
        ("-o out.png --azimuth nan", "finite"),
        ("-o out.gif --distance -1", "distance"),
        ("-o out.png --mesh square.obj --pose walking", "built-in figure"),
        ("-o out.png --mesh square.obj --azimuth 90 --size 32", "nothing is in view"),
        ("-o out.png --no-materials", "is for --mesh"),
        ("-o out.png --mesh square.obj --distance 1e300", "nothing is in view"),
        ("-o out.png --mesh gone.obj", "No such file"),
        ("-o out.png --mesh lost.obj", "needs lost.mtl"),
        ("-o out.png --mesh blue.png", "only OBJ"),
        ("-o out.png --mesh bare.obj --texture blue.png", "UV coordinates"),
    ],
)
def test_mistakes_get_one_line_and_leave_no_file(cli, tmp_path, arguments, message):
    before = set(tmp_path.iterdir())
    result = cli("render", *arguments.split())
    assert result.status == 1 and message in result.err and result.err.count("\n") == 1
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("name", ["old.jpg", "old.png", "old.webp"])
def test_a_full_disk_leaves_the_old_picture(cli, tmp_path, name):
    (tmp_path / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        result = cli("render", "-o", name, "--overwrite", "--size", 96)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1 and f"cannot write {name}" in result.err
    assert (tmp_path / name).read_text() == "old"
