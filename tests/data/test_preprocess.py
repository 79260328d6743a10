import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torch import nn

from patchwash.data.preprocess import Preprocess
from patchwash.images import round_to_8_bits
from patchwash.models.zoo import describe_timm


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_equals_timm(crop_mode, size, interpolation):
    settings = {
        "input_size": (3, *size),
        "crop_pct": 0.9,
        "crop_mode": crop_mode,
        "interpolation": interpolation,
        "mean": (0.2, 0.4, 0.6),
    }
    net = nn.Identity()
    net.num_classes = 2
    preprocess = describe_timm(net, "net", settings).preprocess
    theirs = timm.data.create_transform(**settings, normalize=False)
    random = np.random.default_rng(0)
    for height, width in random.integers(5, 120, (20, 2)):
        pixels = random.integers(0, 256, (height, width, 3), np.uint8)
        assert torch.equal(preprocess(pixels), theirs(Image.fromarray(pixels)) / 255)


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_keep_their_depth(channels):
    pixels = np.random.default_rng(0).integers(50, 200, (40, 50, 3), np.uint8)
    preprocess = Preprocess((16, 16), channels=channels, interpolation="bicubic")
    shallow, deep = preprocess(pixels), preprocess(pixels.astype(np.uint16) * 257)
    assert deep.shape == (channels, 16, 16)
    assert (deep - shallow).abs().max() < 1.5 / 255
    assert torch.equal(shallow, round_to_8_bits(shallow))
    assert not torch.equal(deep, round_to_8_bits(deep))


@pytest.mark.parametrize("resize", [None, (20, 20)])
def test_a_picture_of_the_right_size_is_resized_only_if_asked(resize):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    picture = Image.fromarray(pixels)
    if resize:
        picture = picture.resize(resize, Image.Resampling.BILINEAR).crop((2, 2, 18, 18))
    expected = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
    assert torch.equal(Preprocess((16, 16), resize)(pixels), expected)
