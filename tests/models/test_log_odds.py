import torch

from patchwash.models.detectors import log_odds


def test_log_odds_equal_those_of_the_probabilities():
    a, b = 3 * torch.randn(
        2, 50, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    close = torch.testing.assert_close
    close(log_odds.of_softmax(a), a.softmax(1).logit())
    close(log_odds.of_product(a, b), (a.sigmoid() * b.sigmoid()).logit())
    close(log_odds.of_root(a), a.sigmoid().sqrt().logit())
    for background in (0, -1):
        objects, classes, scores = log_odds.with_background(a, background)
        close(objects.sigmoid(), 1 - a.softmax(1)[:, background])
        close(objects.sigmoid()[:, None] * classes.sigmoid(), scores.sigmoid())


def test_a_sure_detector_keeps_its_gradient():
    logits = torch.tensor([200.0, 0.0, -200.0], requires_grad=True)
    odds = log_odds.of_softmax(logits)
    assert odds.tolist() == [200, -200, -400]
    assert torch.autograd.grad(odds[0], logits)[0].tolist() == [1, -1, 0]
    root = log_odds.of_root(log_odds.of_product(logits, logits))
    assert torch.autograd.grad(root.sum(), logits)[0].min() > 0.4
