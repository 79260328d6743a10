import numpy as np
import pytest
import torch
from PIL import Image

from patchwash.errors import PatchwashError
from patchwash.threats.natural import ClothLatent
from patchwash.train.cloth import train_cloth
from patchwash.train.swatches import Swatches


@pytest.fixture
def shirts(tmp_path):
    """One striped red shirt and three plain ones, on a green floor."""
    folder = tmp_path / "shirts"
    folder.mkdir()
    for number in range(4):
        photo = np.full((160, 120, 3), (0, 255, 0), np.uint8)
        photo[40:120, 30:90] = 200, 0, 40
        if number == 0:
            photo[40:120, 30:90][np.arange(80) % 12 < 6] = 120, 0, 0
        Image.fromarray(photo).save(folder / f"{number}.png")
    return folder


def test_swatches_show_the_patterned_shirt_and_no_floor(shirts):
    drawn = Swatches([shirts]).draw(50, torch.Generator().manual_seed(0))
    assert drawn.shape == (50, 3, 32, 32)
    assert drawn[:, 1].max() == 0
    assert drawn[:, 0].std((1, 2)).min() > 0.1


@pytest.mark.parametrize("kind", ["wgan", "VAE"])
def test_the_command_learns_the_shirts_colour(cli, shirts, tmp_path, kind):
    output = tmp_path / "cloth.safetensors"
    command = "train", "cloth", "--data", shirts, "-o", output, "--method", kind, "--batch-size", 4
    assert cli(*command, "--steps", 100 if kind == "wgan" else 40).status == 0
    pattern, generator = ClothLatent(output, (32, 32), cells=1), torch.Generator().manual_seed(0)
    samples = torch.stack([pattern.picture(pattern.init(generator)) for _ in range(32)])
    red, green, _ = samples.mean((0, 2, 3))
    assert red > green + 0.2
    assert "--overwrite" in cli(*command).err


@pytest.mark.parametrize("kind", ["wgan", "vae"])
def test_a_stopped_run_resumes_to_the_same_file(shirts, tmp_path, kind):
    def train(name, on_step, seed=0):
        settings = {"method": kind, "steps": 4, "batch_size": 2, "seed": seed}
        train_cloth([shirts], tmp_path / name, on_step=on_step, **settings)
        return (tmp_path / name).read_bytes()

    def stop(step):
        if step == 2:
            raise KeyboardInterrupt

    state, done = torch.get_rng_state(), []
    with pytest.raises(KeyboardInterrupt):
        train("stopped", stop)
    with pytest.raises(PatchwashError, match="other settings"):
        train("stopped", print, seed=1)
    assert train("stopped", done.append) == train("whole", print)
    assert done == [2, 3, 4]
    assert not list(tmp_path.glob("*.checkpoint"))
    assert torch.get_rng_state().equal(state)


def test_an_unknown_method_and_an_empty_folder_are_named(cli, tmp_path):
    command = "train", "cloth", "--data", tmp_path, "-o", tmp_path / "cloth.safetensors"
    assert "choose from wgan, vae" in cli(*command, "--method", "gan").err
    assert "found no photos" in cli(*command).err
