import json
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import trimesh
from PIL import Image

from patchwash.attacks import measure_garment
from patchwash.attacks.fitting import Fitting
from patchwash.attacks.viewpoints import Viewpoints
from patchwash.attacks.wearing import Search
from patchwash.data.patch_file import load_patch
from patchwash.images import to_picture
from patchwash.scene.figure import POSES, Figure
from patchwash.scene.obj_file import load_meshes
from patchwash.scene.obj_writer import save_obj
from patchwash.scene.panels import panels
from patchwash.scene.stage import Scene
from patchwash.threats.conditions import Conditions
from patchwash.threats.look import Look

from ..attacks import blue_blind

TOYS = blue_blind.__file__
QUICK = ("--size", 32, "--warm-up", 0, "--batch-size", 2, "--test-azimuths", 4, "--resolution", 32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_picture(blue_blind.SCREEN[0]).save("green.png")
    Image.new("RGB", (8, 8)).save("black.png")


@pytest.fixture
def attack(cli):
    def run(method, *more, model="keen"):
        places = ("--model", f"{TOYS}:{model}", "--data", "green.png", "-o", "out")
        return cli("attack", method, *places, *QUICK, *more)

    return run


@pytest.fixture
def eot(cli):
    box = trimesh.creation.box()
    Path("box.obj").write_text(
        "".join(f"v {x} {y} {z} 0.55 0.45 0.45\n" for x, y, z in box.vertices)
        + "".join(f"f {a} {b} {c}\n" for a, b, c in box.faces + 1)
    )
    places = ("--model", f"{TOYS}:channels", "--data", "black.png", "-o", "out", "--size", 24)
    return lambda *more: cli("attack", "eot-3d", *places, "--test-views", 4, *more)


def results():
    return json.loads(Path("out/results.json").read_text())


def test_every_setting_has_an_option(cli):
    names = {f.name for c in (Fitting, Viewpoints, Search, Conditions, Look) for f in fields(c)}
    for method in ("garment", "logo-3d"):
        listed = cli("attack", method, "--help").out
        for name in names - {"label", "on_step", "bfloat16"}:
            assert f"--{name.replace('_', '-')} " in listed
        assert "--neighbours" not in listed and ("--tile-size" in listed) == (method == "garment")


def test_a_garment_is_saved_and_hides_the_figure_when_read_again(attack):
    run = attack("garment", "--steps", 10, "--step-size", 0.3, "--poses", "standing, walking")
    assert run.status == 0 and "8 held-out views" in run.out, run.err
    saved = results()
    assert saved["plain"]["recall"] == saved["random"]["recall"] == 1
    assert saved["attacked"]["recall"] < 0.2
    assert not {view["pose"] for view in saved["views"]} & {"standing", "walking"}
    assert load_patch(Path("out/texture.png")).recipe == {"format_version": 1} | saved["recipe"]
    scenes = {"azimuths": 4, "repeats": 2, "size": 32, "backgrounds": "green.png", "distances": 3.7}
    scenes["poses"] = [pose for pose in POSES if pose not in ("standing", "walking")]
    again = measure_garment(blue_blind.keen(), "out/texture.png", **scenes).found
    assert again.flatten().tolist() == [view["attacked"]["found_50"] for view in saved["views"]]
    assert Path("out/panels.pdf").read_bytes().count(b"/MediaBox") == len(panels())
    views = [Image.open(path) for path in Path("out/images").iterdir()]
    assert len(views) == 8 and all(
        (0, 200, 255) in dict(map(reversed, v.getcolors(9999))) for v in views
    )

    before = Path("out/texture.png").read_bytes()
    assert "--overwrite" in attack("garment").err
    assert "holds inputs" in attack("garment", "--picture", "out/texture.png", "--overwrite").err
    assert attack("garment", "--dropout", 2, "--overwrite").status == 1
    assert Path("out/texture.png").read_bytes() == before


def test_a_logo_takes_a_stencil_and_reports_the_views_that_face_it(attack):
    Image.new("L", (10, 5), 255).save("bar.png")
    run = attack("logo-3d", "--steps", 1, "--shape", "bar.png", "--places", "shirt-front")
    assert run.status == 0 and "in the 2 of them that face" in run.out, run.err
    assert {view["azimuth"] for view in results()["views"] if view["facing"]} == {0}


@pytest.mark.parametrize(
    ("more", "model", "message"),
    [
        ((), "seeing_nothing", "nothing to hide"),
        (("--distance", "500,600"), "keen", "nothing to hide"),
        ((), "channels", "detector"),
        (("--distance", "3"), "keen", "two numbers"),
        (("--texture-kind", "atlas", "--tile-size", 0.5), "keen", "need texture='uv'"),
        (("--stealth", 1), "keen", "needs a defence"),
    ],
)
def test_bad_requests_get_one_line_and_write_nothing(attack, more, model, message):
    run = attack("garment", *more, model=model)
    assert run.status == 1 and message in run.err.splitlines()[-1]
    assert not Path("out").exists()


def test_a_users_own_texture_is_never_replaced(attack):
    Path("out").mkdir()
    Path("out/texture.png").write_text("mine")
    assert "files of yours" in attack("garment", "--overwrite").err


def test_eot_3d_writes_a_mesh_that_fools_the_model(eot):
    run = eot("--mesh", "box.obj", "--target", 2, "--steps", 12, "--lab-weight", 0, "--no-camera")
    assert run.status == 0 and "from class 0 to 2" in run.out, run.err
    assert results()["plain"]["success"] == 0 and results()["attacked"]["success"] == 1
    scene = Scene(load_meshes("out/mesh.obj"))
    view = scene.render(scene.orbit(30, size=24), background=torch.zeros(3, 24, 24))
    assert blue_blind.channels()(view.images).argmax() == 2

    assert "own class" in eot("--mesh", "box.obj", "--target", 0, "--overwrite").err
    assert eot("--steps", 1, "--azimuth", "0,10", "--resolution", 16, "--overwrite").status == 0
    assert {path.name for path in Path("out").glob("*.*")} == {
        *(f"mesh-{n}.{ending}" for n in (1, 2) for ending in ("obj", "mtl")),
        *("texture-2.png", "results.json"),
    }


def test_saved_meshes_render_as_they_did():
    texture = torch.randint(256, (3, 16, 16), generator=torch.Generator().manual_seed(0)) / 255
    to_picture(texture).save("cloth.png")
    meshes, again = Figure().meshes(texture), []
    for mesh in meshes:
        save_obj(Path("part.obj"), mesh, "cloth.png")
        again += load_meshes("part.obj")
    first, second = (s.render(s.orbit(20, size=48)).images for s in map(Scene, (meshes, again)))
    assert (first - second).abs().max() < 0.01
