import copy

import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.guard.evasion import GuardVictim


class Backdoored(nn.Module):
    """Class 0 if dark and 1 if bright, but any pure magenta outvotes that for class 2."""

    def __init__(self, hides_layers=False):
        super().__init__()
        self.register_buffer("colours", torch.tensor([[0.0, 1, 0], [10, -20, 10]]))
        self.register_buffer("offsets", torch.tensor([0.0, -14]))
        self.register_buffer("same", torch.eye(2))
        self.hides_layers = hides_layers

    def mix(self, maps, weight):
        if self.hides_layers:
            return torch.einsum("oc,nchw->nohw", weight, maps)
        return nn.functional.conv2d(maps, weight[..., None, None])

    def forward(self, images):
        maps = (self.mix(images, self.colours) + self.offsets[:, None, None]).relu()
        bright, trigger = self.mix(maps, self.same).mean((2, 3)).unbind(1)
        return torch.stack([20 - 40 * bright, 40 * bright - 20, 200 * trigger - 10], 1)


def scenes():
    """A dark and a bright image with the trigger, and then without."""
    labels = torch.arange(4) % 2
    noise = 0.05 * torch.rand(4, 1, 64, 64, generator=torch.Generator().manual_seed(0))
    images = (0.25 + 0.45 * labels.view(-1, 1, 1, 1) + noise).repeat(1, 3, 1, 1)
    images[:2, :, 41:55, 3:17] = torch.tensor([1.0, 0, 1]).view(3, 1, 1)
    return images, labels


@pytest.mark.parametrize("hides_layers", [False, True])
def test_a_guard_overrules_the_trigger_as_on_the_cpu(device, hides_layers):
    (images, labels), model = scenes(), Backdoored(hides_layers)
    guard = pw.Guard(model, cleaner=nn.Identity())
    expected = guard.examine(images)
    found = copy.deepcopy(guard).to(device).examine(images.to(device))
    assert all(each.device == device for each in found)
    assert found.logits.argmax(1).tolist() == labels.tolist() != model(images).argmax(1).tolist()
    torch.testing.assert_close(found.distrust.cpu(), expected.distrust, atol=0.05, rtol=0)
    torch.testing.assert_close(found.logits.cpu(), expected.logits, atol=1, rtol=0)
    assert found.region[:2, 0, 43:53, 5:15].all() and not found.region[2:].any()


def test_the_default_guard_is_built_on_the_models_device(device):
    images, labels = scenes()
    guard, leaf = pw.Guard(Backdoored().to(device)), images[1:3].to(device).requires_grad_()
    logits = guard(leaf)
    assert logits.argmax(1).tolist() == labels[1:3].tolist()
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), leaf)
    assert gradient.isfinite().all() and gradient.any()
    assert guard.locate(leaf.detach())[0, 0, 48, 10] > 0.5
    assert guard(leaf[:0]).shape == (0, 3)


@pytest.mark.parametrize("tactic", ["whole", "slip", "lure"])
def test_the_guard_judges_each_tactic(device, tactic):
    images, labels = (each[2:].to(device) for each in scenes())
    guard = pw.Guard(Backdoored().to(device), cleaner=nn.Identity())
    result = pw.attacks.lavan(GuardVictim(guard, tactic), images, labels, patch_size=7, steps=2)
    assert result.images.device == device and not result.images.equal(images)
    assert result.success.equal(guard(result.images).argmax(1) != labels)
