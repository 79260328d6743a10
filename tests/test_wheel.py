import subprocess
import sys
import zipfile
from pathlib import Path

from PIL import Image
from skimage import data

from patchwash.audit.demo import PATCH

ROOT = Path(__file__).parents[1]


def test_the_wheel_cleans_a_photo_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        names = set(wheel.namelist())
    assert {
        f"patchwash/{n}" for n in ("py.typed", "audit/page.html", "audit/demo_patch.png")
    } < names
    source = ROOT / "src"
    templates = [path.relative_to(source).as_posix() for path in source.rglob("*.html")]
    assert "patchwash/audit/garment.html" in templates and set(templates) < names
    assert {f"patchwash/threats/weights/cloth-{n}.safetensors" for n in ("wgan", "vae")} < names

    picture = Image.fromarray(data.chelsea())
    picture.paste(Image.open(PATCH), (40, 200))
    picture.save(tmp_path / "cat.png")
    # The working directory comes first on the path, so this is the unpacked wheel.
    command = [sys.executable, "-m", "patchwash", "clean", "cat.png", "-o", "out"]
    run = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert run.stdout.startswith("1 cleaned")
