import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from skimage import data

from patchwash.audit.demo import PATCH


def loaded_modules(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(run.stderr.split())


def test_import_and_help_load_no_heavy_library():
    modules = loaded_modules("from patchwash.cli.main import main; main(['--help'])")
    assert "typer" in modules
    assert not modules & {"torch", "numpy", "PIL", "scipy", "matplotlib"}


@pytest.mark.parametrize("method", ["learned", "tvr", "lgs"])
def test_inspect_draws_a_picture_and_never_over_its_input(cli, tmp_path, method):
    picture = Image.fromarray(data.chelsea())
    picture.paste(Image.open(PATCH), (40, 200))
    picture.save(source := tmp_path / "cat.png")
    result = cli("inspect", source, "-o", tmp_path / "why.png", "--method", method)
    assert result.status == 0 and not result.out.startswith("0 region")
    assert np.asarray(Image.open(tmp_path / "why.png")).std() > 20
    assert "is the input" in cli("inspect", source, "-o", source, "--overwrite").err


def test_inspect_takes_a_single_pixel(cli, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "dot.png")
    assert cli("inspect", tmp_path / "dot.png", "-o", tmp_path / "why.png").status == 0


def test_the_demo_fools_the_model_and_then_restores_its_answers(cli, tmp_path):
    result = cli("demo", "-o", tmp_path)
    if "cannot load" in result.err:
        pytest.skip(f"needs ResNet-18 from the Hugging Face hub: {result.err}")
    rows = [line.split("│")[2:5] for line in result.out.splitlines() if line.startswith("│")]
    answers = [[cell.rsplit(maxsplit=1)[0].strip() for cell in row] for row in rows]
    assert len(answers) == 3
    for (plain, patched, cleaned), subject in zip(answers, ("cat", "espresso", "mo"), strict=True):
        assert subject in plain and patched == "banana" and subject in cleaned
    assert Image.open(tmp_path / "demo.png").width > 500
