"""Models as people write them, and requests at the edges."""

import pytest
import torch
from torch import nn

import patchwash as pw


class Net(nn.Module):
    def __init__(self, head, width):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.head, self.last = head, nn.Linear(width, 5)

    def forward(self, images):
        return self.last(self.head(self.body(images)))


def case(model, count=6):
    images = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return model.eval(), images, model(images).argmax(1)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "head",
    [lambda x: x.view(len(x), -1), lambda x: x.view(-1, 64).cumsum(1).view(-1, 256)],
    ids=["flat", "fits channels-last for one image only"],
)
def test_a_model_that_calls_view_is_attacked_quietly(head, hooked, capfd):
    model, images, labels = case(Net(head, 256))
    if hooked:
        model.body.register_forward_hook(lambda *_: None)
    result = pw.attacks.pgd(model, images, labels, eps=0.5, steps=10)
    assert result.success.all() and (model(result.images).argmax(1) != labels).all()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    ("name", "options"),
    [("pgd", {"eps": 0.3}), ("deepfool", {}), ("square", {"eps": 0.3, "queries": 9})],
)
def test_a_model_that_squeezes_away_a_batch_of_one(name, options, count):
    plain = case(Net(lambda x: x.amax((2, 3)), 4), count)
    squeezing = Net(lambda x: x.amax((2, 3), True).squeeze(), 4).eval()
    attack = getattr(pw.attacks, name)
    expected, result = attack(*plain, **options), attack(squeezing, *plain[1:], **options)
    assert torch.allclose(result.images, expected.images, atol=1e-4)


def test_dlr_lifts_a_target_over_a_third_class():
    """The first pixel lifts the target past the true class, but class 2 further still."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 3))
    model[1].weight.data = torch.tensor([[0.0, 0], [4, 1], [10, 0]])
    model[1].bias.data = torch.tensor([0.1, 0, 0]) - 0.5 * model[1].weight.data.sum(1)
    images, options = torch.full((8, 1, 1, 2), 0.5), {"eps": 0.4, "loss": "dlr"}
    assert pw.attacks.apgd(model, images, 0, target=1, **options).success.all()
    assert pw.attacks.apgd(model, images, 0, target=0, **options).success.all()


@pytest.mark.parametrize(("dtype", "copied"), [(torch.float32, False), (torch.float16, True)])
def test_a_small_fgsm_copies_only_a_half_precision_model(dtype, copied):
    model, images, labels = case(Net(nn.Flatten(), 256))
    seen = set()
    model.register_forward_hook(lambda module, *_: seen.add(module))
    pw.attacks.fgsm(model.to(dtype), images.to(dtype), labels, eps=0.1, through="BPDA")
    assert (seen != {model}) == copied


def test_a_kappa_curve_leaves_out_images_without_a_gradient():
    model = nn.Sequential(nn.Flatten(), nn.Threshold(0.2, 0), nn.Linear(4, 2))
    model[2].weight.data = torch.tensor([[0.0] * 4, [1] * 4])
    model[2].bias.data = torch.tensor([2.5, 0])
    images = torch.tensor([0.0, 0.5, 0.6]).view(3, 1, 1, 1).expand(3, 1, 2, 2)
    curve = pw.attacks.kappa_curve(model, {"same": model}, images, 0, [0], steps=10)
    assert (curve.fooled.item(), curve.counted.item()) == (2, 2)
    with pytest.raises(pw.attacks.GradientError):
        pw.attacks.kappa_curve(model, {"same": model}, images[:1], 0, [0], steps=10)
