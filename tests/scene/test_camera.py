import numpy as np
import pytest
import torch
from scipy import ndimage
from torchvision.io import decode_jpeg, encode_jpeg

from patchwash.scene.camera import Camera, gaussian_blur, jpeg
from patchwash.scene.printing import non_printability, total_variation


def test_blur_equals_scipys():
    images = torch.rand(2, 3, 12, 15, generator=torch.Generator().manual_seed(0))
    blurred = gaussian_blur(images, torch.tensor([0.0, 1.0]))
    expected = ndimage.gaussian_filter(images[1].numpy(), (0, 1, 1), mode="nearest", truncate=3)
    assert torch.equal(blurred[0], images[0])
    np.testing.assert_allclose(blurred[1], expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")
def test_jpeg_is_the_real_codec_and_lets_brightness_gradients_through():
    pixels = torch.randint(256, (3, 17, 24), generator=torch.Generator().manual_seed(0)).byte()
    images = (pixels[None] / 255).requires_grad_()
    compressed = jpeg(images, [75])
    torch.testing.assert_close(compressed[0], decode_jpeg(encode_jpeg(pixels, 75)) / 255)
    torch.testing.assert_close(torch.autograd.grad(compressed.sum(), images)[0], images * 0 + 1)


def test_the_same_draws_give_the_same_photograph():
    images, draws = torch.rand(2, 3, 16, 16), torch.rand(2, Camera.DRAWS)
    assert torch.equal(Camera().photograph(images, draws), Camera().photograph(images, draws))


def test_printing_terms_in_closed_form():
    stripes = torch.tensor([0.0, 1, 0, 1]).expand(1, 3, 4, 4)
    assert total_variation(stripes).item() == 0.75
    palette = torch.tensor([[0.0, 0, 0], [0.9, 1, 1]])
    assert non_printability(stripes, palette).item() == pytest.approx(0.05)
