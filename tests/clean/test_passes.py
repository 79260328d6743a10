"""Work that is split, or kept to a mask's box, gives what it would give whole."""

import pytest
import torch
from torch.nn import functional

from patchwash.clean.cleaner import Cleaner
from patchwash.clean.fillers import KNOWN_SHARE, pyramid_fill
from patchwash.clean.generator import GeneratorFiller


def whole_pyramid(level):
    known = level[:, -1:]
    colour = level[:, :-1] / known.clamp_min(1e-12)
    if max(level.shape[2:]) == 1:
        return colour.where(known > 0, 0.5)
    half = [(side + 1) // 2 for side in level.shape[2:]]
    coarse = whole_pyramid(functional.interpolate(level, half, mode="bilinear", antialias=True))
    coarse = functional.interpolate(coarse, level.shape[2:], mode="bilinear")
    return coarse.lerp(colour, (known / KNOWN_SHARE).clamp_max(1))


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (32, 32), (37, 50), (501, 603)])
def test_the_pyramid_in_boxes_is_the_whole_pyramid(size):
    images = torch.rand(3, 3, *size, generator=torch.Generator().manual_seed(0))
    holes = torch.zeros(3, 1, *size, dtype=torch.bool)
    holes[0, :, size[0] // 3 :, size[1] // 2 :] = holes[1, :, : size[0] // 2, 2:9] = True
    expected = whole_pyramid(torch.cat([images * ~holes, (~holes).float()], 1))
    assert torch.allclose(pyramid_fill(images, holes), expected, atol=1e-4)


def test_the_generator_paints_holes_far_apart_as_on_the_whole_pictures(monkeypatch):
    monkeypatch.setattr("patchwash.clean.generator._PIXELS_PER_CALL", 0)
    images = torch.rand(3, 3, 150, 171, generator=torch.Generator().manual_seed(0))
    holes, filler = torch.zeros(3, 1, 150, 171, dtype=torch.bool), GeneratorFiller.load(None)
    holes[0, :, 3:30, :25] = holes[2, :, 120:, 133:160] = True
    whole = filler.correct(pyramid_fill(images, holes), holes)
    torch.testing.assert_close(filler(images, holes), whole)


@pytest.mark.parametrize("method", ["tvr", "lgs"])
def test_a_batch_in_parts_gives_each_image_its_own_result_and_gradient(method, monkeypatch):
    monkeypatch.setattr("patchwash.images.PIXELS_PER_THREAD", 2 * 64**2 // torch.get_num_threads())
    images, cleaner = torch.full((7, 3, 64, 64), 0.5), Cleaner(method)
    images[[0, 1, 3, 6], :, 8:24, 16:32] = torch.rand(
        4, 3, 16, 16, generator=torch.Generator().manual_seed(0)
    )
    leaf = images.clone().requires_grad_()
    for call in (cleaner, cleaner.locate, cleaner.score):
        assert torch.allclose(call(images), torch.stack([*map(call, images)]), atol=1e-6)
    results = cleaner(leaf), torch.stack([*map(cleaner, leaf)])
    together, alone = (torch.autograd.grad(each.square().sum(), leaf)[0] for each in results)
    assert torch.allclose(together, alone, atol=1e-4) and not torch.equal(results[0], images)
