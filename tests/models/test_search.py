import copy

import pytest
import torch
from torch import nn

from patchwash.models.detectors.yolo import YoloDetector
from patchwash.models.hardware import has_fast_bfloat16
from patchwash.models.quick.fold import fold_batch_norm
from patchwash.models.quick.search import gains_from_bfloat16, in_own_precision, search_copy
from patchwash.models.quick.stem import speed_up_stems


def gradient(forward, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(forward(images).square().sum(), images)[0]


@pytest.mark.parametrize(("kernel", "padding"), [(7, 3), (3, 1), (3, 0), (4, 1), (2, 0), (5, 2)])
@pytest.mark.parametrize("size", [(16, 16), (15, 22)])
def test_the_quick_stem_has_the_true_gradient(kernel, padding, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, kernel, 2, padding), nn.ReLU(inplace=True)).double()
    quick = copy.deepcopy(model).requires_grad_(False)
    speed_up_stems(quick)
    images = torch.rand(2, 3, *size, dtype=torch.double)
    assert type(quick[0]) is not nn.Conv2d
    torch.testing.assert_close(gradient(quick, images), gradient(model, images))


def test_folding_removes_batch_norm_and_keeps_the_function():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    images = torch.rand(4, 3, 8, 8)
    model(images * 3)
    folded = fold_batch_norm(model)
    assert model.training and isinstance(model[1], nn.BatchNorm2d)
    assert not any(isinstance(each, nn.BatchNorm2d) for each in folded.modules())
    torch.testing.assert_close(folded(images), model.eval()(images))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, images):
        return images * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_a_custom_backward_survives():
    class Model(nn.Linear):
        def forward(self, images):
            return super().forward(Reversed.apply(images).flatten(1))

    model, images = Model(12, 3), torch.rand(1, 3, 2, 2)
    searched = search_copy(model, images, bfloat16=False)
    torch.testing.assert_close(gradient(searched, images), gradient(model, images))


class Tokens(nn.Module):
    """A normalised map, read as a row of tokens."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 6), nn.Sigmoid())

    def forward(self, images):
        return self.head(self.embed(images).flatten(2).transpose(1, 2))


@pytest.mark.parametrize("kind", ["classifier", "copy", "detector"])
def test_one_image_has_the_gradient_that_it_has_in_a_batch(kind):
    torch.manual_seed(0)
    net, images = Tokens().eval(), torch.rand(2, 3, 8, 8)
    detector = YoloDetector(net, ["a"], "v5-decoded", input_size=8, stride=8)
    forward = {
        "classifier": in_own_precision(net),
        "copy": search_copy(net, images[:1]),
        "detector": lambda batch: detector.candidates(batch).score_logits,
    }[kind]
    torch.testing.assert_close(gradient(forward, images[:1]), gradient(forward, images)[:1])


def test_only_strided_depthwise_convolutions_rule_out_bfloat16():
    cpu = torch.device("cpu")
    assert not gains_from_bfloat16(nn.Conv2d(4, 4, 3, 2, groups=4), cpu)
    for layer in (nn.Conv2d(1, 4, 3, 2), nn.Conv2d(4, 4, 3, groups=4)):
        assert gains_from_bfloat16(layer, cpu) == has_fast_bfloat16(cpu)
