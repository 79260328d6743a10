import subprocess
import sys

import numpy as np
import pytest
import typer
from PIL import Image
from skimage import data

from patchwash.audit.demo import PATCH
from patchwash.cli.attack_routes import ROUTES
from patchwash.cli.main import app
from patchwash.cli.pattern_options import with_options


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


def commands():
    waiting = [typer.main.get_command(app)]
    for method, (function, groups, _) in ROUTES.items():
        (routed := typer.Typer(add_completion=False)).command(method)(
            with_options(function, method, *groups)
        )
        waiting.append(typer.main.get_command(routed))
    for command in waiting:
        waiting += getattr(command, "commands", {}).values()
    return [command for command in waiting if not hasattr(command, "commands")]


def test_every_command_explains_its_options_and_agrees_on_the_shared_ones():
    for command in commands():
        options = {each.opts[0]: each for each in command.params}
        assert all(each.help for each in options.values()), command.name
        assert options["--output"].opts == ["--output", "-o"]
        assert (options["--device"].default, options["--overwrite"].default) == ("auto", False)
        assert "--seed" not in options or options["--seed"].default == 0
        assert "--patches" not in options or options["--patches"].default is None  # not a count


@pytest.mark.parametrize("line", ["Attack TShirt", "certify PixelDP", "TRAIN pixel_dp", "Clean"])
def test_commands_may_be_spelt_loosely(cli, line):
    result = cli(*line.split(), "--help")
    assert (
        result.status == 0 and "--output" in result.out and "Against classifiers" not in result.out
    )
