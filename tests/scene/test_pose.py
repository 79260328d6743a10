import pytest
import torch
from torchvision.transforms import functional as reference

from patchwash.scene.pose import Pose, imagenet_patch_pose, paste, warp, with_alpha


def opaque(colours):
    return with_alpha(colours, torch.ones(1, *colours.shape[-2:], dtype=colours.dtype))


def test_pasting_equals_torchvisions_affine_as_imagenet_patch_uses_it():
    torch.manual_seed(0)
    image, patch = torch.rand(1, 3, 224, 224), torch.rand(3, 50, 50)
    canvas = torch.zeros(4, 224, 224)
    canvas[:, 87:137, 87:137] = opaque(patch)
    for draws in torch.rand(20, 6):
        down, across, turn, zoom = draws[:4].tolist()
        shift = [round((2 * each - 1) * 0.2 * 224) for each in (across, down)]
        moved = reference.affine(canvas, (2 * turn - 1) * 45, shift, 0.7 + 0.3 * zoom, [0, 0])
        pasted, mask = paste(
            image, opaque(patch)[None, None], imagenet_patch_pose(), draws[None, None]
        )
        assert (mask[0] != moved[3:]).sum() <= 2
        assert (pasted[0] != torch.where(moved[3:] > 0, moved[:3], image[0])).any(0).sum() <= 4


@pytest.mark.parametrize("size", [(5, 5), (4, 7), (9, 12)])
def test_an_upright_patch_lands_whole_and_unchanged(size):
    torch.manual_seed(0)
    patch = torch.rand(3, *size)
    patches = opaque(patch).expand(50, 1, -1, -1, -1)
    pasted, mask = paste(torch.zeros(50, 3, 9, 14), patches, Pose(), torch.rand(50, 1, 6))
    assert all(
        torch.equal(x[:, m[0] > 0], patch.flatten(1)) for x, m in zip(pasted, mask, strict=True)
    )


@pytest.mark.parametrize(
    "pose", [Pose(20, 0.1), Pose(45, 0.1, (0.7, 1)), Pose(180, 0.1, (1, 1.3), 0.4, bilinear=True)]
)
def test_reach_bounds_every_pose(pose):
    torch.manual_seed(0)
    patches = torch.ones(200, 1, 2, 20, 20)
    _, mask = paste(torch.zeros(200, 1, 100, 100), patches, pose, torch.rand(200, 1, 6))
    assert max((mask > 0).any(dim).sum(2).max() for dim in (2, 3)) <= pose.reach((20, 20))


def test_gradients_through_overlapping_patches():
    torch.manual_seed(0)
    images, draws = torch.rand(1, 1, 8, 8).double(), torch.rand(1, 2, 6).double()
    pose = Pose(30, 0.1, (0.8, 1.2), 0.2, bilinear=True)
    colours = torch.rand(1, 2, 1, 4, 4, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(lambda c: paste(images, opaque(c), pose, draws)[0], colours)


def test_a_quarter_turn_of_a_whole_image():
    images = torch.rand(1, 3, 8, 8)
    turned = warp(images, Pose(rotation=90, shift=0), torch.ones(1, 6))
    assert torch.equal(turned, images.rot90(-1, (2, 3)))
