import copy

import pytest
import torch
from torch import nn

from patchwash.models.fold import fold_batch_norm
from patchwash.models.search import search_copy
from patchwash.models.stem import speed_up_stems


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
