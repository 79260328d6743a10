import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import patchwash as pw


def net():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 32)
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(32, 2))


@pytest.fixture
def data():
    torch.manual_seed(0)
    labels = torch.arange(64) % 2
    return 0.5 * labels.view(-1, 1, 1, 1) + 0.5 * torch.rand(64, 1, 6, 6), labels


def trained(data, loss):
    model = net()
    pw.train.fit(model, data, loss, epochs=40, learning_rate=0.02)
    return model.eval()


def test_ibp_training_certifies_what_plain_training_does_not(data):
    plain, hard = (
        pw.certify.ibp(trained(data, loss), *data, eps=0.15).certified.sum()
        for loss in (pw.train.cross_entropy, pw.train.IbpLoss(0.15))
    )
    assert plain < 32 and hard > 56


@pytest.mark.parametrize(
    ("progress", "eps", "kappa"), [(0, 0, 1), (0.22, 0.05, 0.75), (1, 0.1, 0.5)]
)
def test_the_ibp_loss_follows_its_schedules_on_each_linear_model(data, progress, eps, kappa):
    (images, labels), loss = data, pw.train.IbpLoss(0.1, kappa=0.5)
    for _ in range(2):
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
        harm = (model[1].weight[1 - labels] - model[1].weight[labels]).sign().view_as(images)
        clean, worst = (
            cross_entropy(model(each), labels)
            for each in (images, (images + eps * harm).clamp(0, 1))
        )
        expected = kappa * clean + (1 - kappa) * worst
        assert loss(model, images, labels, progress).item() == pytest.approx(expected.item(), 0.01)


def test_the_lipschitz_loss_lowers_the_true_bound(data):
    plain, smooth = (
        pw.certify.lipschitz(trained(data, loss), *data)
        for loss in (pw.train.cross_entropy, pw.train.LipschitzLoss(0.1))
    )
    assert smooth.overall < plain.overall / 3
    assert smooth.radius.mean() > plain.radius.mean()


def test_what_cannot_work_is_refused_at_the_first_step(data):
    for loss in (pw.train.IbpLoss(0.1), pw.train.LipschitzLoss(0.1)):
        with pytest.raises(pw.PatchwashError, match=r"(?i)gelu"):
            loss(nn.Sequential(nn.GELU(), net()), *data, 0.0)
    with pytest.raises(pw.PatchwashError, match="write 8/255"):
        pw.train.IbpLoss(8)
    with pytest.raises(pw.PatchwashError, match="kappa"):
        pw.train.IbpLoss(0.1, kappa=1)
