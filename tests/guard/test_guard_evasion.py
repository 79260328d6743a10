import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks.batch import Batch
from patchwash.attacks.goals import Fool, Outcome
from patchwash.audit.presets import PRESETS, Preset
from patchwash.guard.evasion import GuardVictim, _logits_that_lose


@pytest.fixture
def close_calls():
    """Grey images that a patch can tip to the other class without standing out."""
    images = torch.tensor([0.495, 0.505]).view(2, 1, 1, 1).expand(2, 3, 32, 32)
    return images.clone(), torch.tensor([0, 1])


@pytest.mark.parametrize("targets", [None, torch.tensor([1, 0, 0])])
def test_the_search_descends_the_tactics_own_loss(targets):
    loss, images, labels = torch.tensor([0.01, 1, 200]), torch.zeros(3, 1, 1, 1), torch.arange(3)
    logits = _logits_that_lose(loss, torch.zeros(3, 3), Batch(images, labels, targets))
    seen, met = Fool().assess(Outcome(images, images, logits[None], labels, targets))
    torch.testing.assert_close(seen, loss)
    assert met.tolist() == [True, False, False]


@pytest.mark.parametrize("tactic", ["whole", "slip", "lure"])
def test_the_guard_itself_judges_every_tactic(model, close_calls, tactic):
    images, labels = close_calls
    guard = pw.Guard(model, cleaner=nn.Identity())
    result = pw.attacks.lavan(GuardVictim(guard, tactic), images, labels, patch_size=7, steps=10)
    assert torch.equal(result.success, guard(result.images).argmax(1) != labels)
    assert result.success.all() or tactic == "lure"
    assert not result.inconclusive.any()


def test_the_audit_attacks_a_guard_with_the_tactics_made_for_it(model, close_calls, monkeypatch):
    monkeypatch.setitem(PRESETS, "standard", Preset(3, 2, 2, 4, 1, thorough=True))
    data = tuple(torch.cat([each, each]) for each in close_calls)
    report = pw.run_audit(model, data, {"guard": "guard"}, "standard")
    text = str(report["defenses"]["guard"])
    for name in (
        "slips past the guard",
        "lures the guard's window",
        "slipping past",
        "whole guard",
    ):
        assert name in text
    assert report["defenses"]["guard"]["clean_accuracy"]["value"] == 1


def test_the_audit_refuses_a_guard_that_it_could_not_aim_at(model, close_calls):
    with pytest.raises(pw.PatchwashError, match="hides a Guard"):
        pw.run_audit(model, close_calls, {"ours": nn.Sequential(nn.Identity(), pw.Guard(model))})
