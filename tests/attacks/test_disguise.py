import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks import Pose


class Redness(nn.Module):
    """Class 1 grows with red, and class 2 with blue."""

    def forward(self, images):
        red, green, blue = images.mean((2, 3)).T
        return torch.stack([torch.full_like(red, 2), 40 * (red - green), 20 * (blue - green)], 1)


class SuspectsRed(nn.Module):
    """Its score crosses 0 where red exceeds green by 0.6."""

    def score(self, images):
        return 5 * (images[:, :1] - images[:, 1:2] - 0.6)

    def forward(self, images):
        return images.masked_fill(self.score(images) > 0, 0.5)


def tinted():
    images = torch.full((6, 3, 16, 16), 0.5)
    images[2, 0], images[4, 2] = 0.515625, 0.53
    return images, torch.zeros(6, dtype=torch.long)


@pytest.mark.parametrize(("target", "row"), [(1, 2), (2, 4), (None, 0)])
def test_a_universal_patch_starts_as_the_loudest_photo(target, row):
    images, labels = tinted()
    if target is None:
        images[0, 0] = 1
    options = {"defense": SuspectsRed(), "stealth": 1, "disguise": True, "target": target}
    result = pw.attacks.universal_patch(Redness(), images, labels, patch_size=8, steps=0, **options)
    assert torch.allclose(result.patch, images[row, :, :8, :8], atol=1 / 255)


@pytest.mark.parametrize("options", [{}, {"patch_count": 4, "pose": Pose(grid=True)}])
def test_a_patch_for_one_image_starts_invisible(options):
    images = torch.randint(256, (3, 3, 16, 16), generator=torch.Generator().manual_seed(0)) / 255
    options |= {"defense": SuspectsRed(), "stealth": 1, "patch_size": 6, "steps": 0}
    result = pw.attacks.lavan(Redness(), images, [0, 0, 0], disguise=True, **options)
    assert result.mask.any() and result.images.equal(images)


def test_it_ends_near_the_verge_where_a_fixed_weight_stays_far_from_it():
    images, labels = torch.full((4, 3, 16, 16), 0.5), [0] * 4

    def redness(**options):
        options |= {"target": 1, "patch_size": 4, "steps": 200, "pose": Pose(), "stealth": 3}
        patch = pw.attacks.universal_patch(
            Redness(), images, labels, defense=SuspectsRed(), batch_size=4, **options
        ).patch
        return (patch[0] - patch[1]).mean()

    assert redness() < 0.3 and 0.5 < redness(disguise=True) < 0.65


def test_a_disguise_needs_stealth():
    with pytest.raises(pw.PatchwashError, match="set stealth too"):
        pw.attacks.lavan(Redness(), *tinted(), patch_size=4, disguise=True)
