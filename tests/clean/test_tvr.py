from fractions import Fraction

import numpy as np
import pytest
import torch

import patchwash as pw


def quartile(values, share):
    ranked = sorted(values)
    position = share * (len(ranked) - 1)
    low = int(position)
    high = min(low + 1, len(ranked) - 1)
    return ranked[low] + (ranked[high] - ranked[low]) * (position - low)


def literal_mask(pixels, block):
    """The paper's algorithm as a loop, in exact arithmetic."""
    _, height, width = pixels.shape
    tops = sorted({max(0, min(top, height - block)) for top in range(0, height, block)})
    lefts = sorted({max(0, min(left, width - block)) for left in range(0, width, block)})
    mask = np.zeros((height, width), bool)
    for channel in pixels.astype(np.int64):
        tv = {}
        for top in tops:
            for left in lefts:
                part = channel[top : top + block, left : left + block]
                tv[top, left] = int(sum(abs(np.diff(part, axis=a)).sum() for a in (0, 1)))
        q1, q3 = (quartile(tv.values(), Fraction(q, 4)) for q in (1, 3))
        for (top, left), value in tv.items():
            if value > q3 + Fraction(3, 2) * (q3 - q1):
                mask[top : top + block, left : left + block] = True
    return mask


def spotted(rng, channels, height, width):
    """Few distinct levels make ties with the fence common."""
    spots = rng.random((channels, height, width)) < rng.choice([0.02, 0.1, 0.4])
    return (spots * rng.integers(1, 100) + rng.integers(0, 150)).astype(np.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_mask_equals_the_literal_loop_ties_included(dtype):
    rng = np.random.default_rng(0)
    masked = 0
    for _ in range(150):
        pixels = spotted(rng, rng.choice([1, 3]), *rng.integers(1, 40, 2))
        block = int(rng.integers(2, 12))
        cleaner = pw.Cleaner("tvr", block=block)
        images = (torch.from_numpy(pixels)[None] / 255).to(dtype)
        expected = literal_mask(pixels, block)
        assert np.array_equal(cleaner.locate(images)[0, 0].bool(), expected)
        assert np.array_equal(cleaner.score(images)[0, 0] > 0, expected)
        masked += expected.any()
    assert masked > 30


@pytest.mark.parametrize("block", [28, 300])
def test_large_images_and_blocks_stay_exact(block):
    rng = np.random.default_rng(1)
    pixels = rng.integers(0, 200, (3, 1000, 1300), np.uint8)
    pixels[:, 350:560, 350:560] = rng.integers(0, 2, (3, 210, 210)) * 255
    expected = literal_mask(pixels, block)
    cleaner = pw.Cleaner("tvr", block=block)
    assert expected.any()
    assert np.array_equal(cleaner.locate(torch.from_numpy(pixels) / 255)[0], expected)
    for decoded in (pixels, pixels.astype(np.uint16) * 257):
        finding = cleaner.clean_pixels(decoded.transpose(1, 2, 0).copy())
        assert np.array_equal(finding.mask > 0, expected)


@pytest.mark.parametrize(("side", "block"), [(224, 28), (448, 56), (64, 8)])
def test_default_block_scales(side, block):
    image = torch.zeros(1, 3, side, side)
    image[0, 1, block + 2, block + 2] = 1
    assert pw.Cleaner("tvr").locate(image).sum() == block * block


def test_the_leftover_strip_is_examined():
    image = torch.zeros(3, 230, 245)
    image[:, 226:, 240:] = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(0))
    assert pw.Cleaner("tvr", block=28).locate(image)[0, 226:, 240:].all()


def test_score_gradient_lowers_the_score():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(1, 3, 64, 64, generator=generator) * 0.1 + 0.4
    images[..., 8:16, 8:16] = torch.rand(3, 8, 8, generator=generator) * 0.8 + 0.1
    cleaner = pw.Cleaner("tvr")
    before = cleaner.score(images.requires_grad_())[0, 0, 10, 10]
    (gradient,) = torch.autograd.grad(before, images)
    assert 0 < cleaner.score(images - 0.02 * gradient.sign())[0, 0, 10, 10] < before
