import copy
import json
from dataclasses import replace

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import patchwash as pw
from patchwash.audit.norm_suite import NormSuite
from patchwash.audit.report import failed_checks
from patchwash.audit.suite import CLEAN

CLEAN_AGAIN = replace(CLEAN, name="nothing", family="longer")


def true_distances(model, images, labels, dual):
    """To the nearest boundary of a linear model; the images are too grey for the box to matter."""
    weight, logits = model[1].weight.detach(), model(images).detach()
    gaps = logits.gather(1, labels[:, None]) - logits
    slopes = (weight[labels, None] - weight).norm(dual, 2)
    return (gaps / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize(("threat", "dual"), [("linf", 1), ("L2", 2)])
def test_the_worst_case_of_a_linear_model_is_its_closed_form(task, threat, dual):
    model, data = task
    distances = true_distances(model, *data, dual)
    eps = float(distances.sort().values[14:16].mean())
    report = pw.run_audit(model, data, threat=threat, eps=eps)
    (bare,) = report["defenses"].values()
    order = [int(name) for name in report["images"]["names"]]
    assert [name is None for name in bare["broken_by"]] == (distances[order] > eps).tolist()
    assert {"APGD", "targeted APGD", "Square"} <= set(bare["attacks"])
    assert not failed_checks(bare)
    for point in bare["budget_curve"]:  # one attack alone may miss the nearest class
        truth = (distances[order][:24] > point["budget"]).double().mean()
        assert truth <= point["accuracy"]["value"] <= truth + 0.1
    assert "simulated printing" in str(report)


def test_the_l0_audit_counts_only_examples_within_the_budget(task):
    model, (images, labels) = task
    weight = model[1].weight.detach().view(4, 3, 256)
    images = images + torch.linspace(0, 0.01, 30).view(-1, 1, 1, 1) * weight[labels].view_as(images)
    logits = model(images).detach()
    slopes, room = weight - weight[labels, None], images.view(30, 1, 3, 256)
    gains = torch.maximum(slopes * (1 - room), -slopes * room).sum(2).amax(2)
    survives = ((logits.gather(1, labels[:, None]) - logits) >= gains).all(1)
    report = pw.run_audit(model, (images, labels), threat="l0", eps=1)
    worst = report["defenses"]["none"]["worst_case_accuracy"]["value"]
    assert 0 < worst == pytest.approx(float(survives.double().mean())) and worst < 1


def test_hidden_gradients_are_not_robustness(task):
    class Rounding(nn.Module):
        def forward(self, images):
            return (images * 255).round() / 255

    model, data = task
    report = pw.run_audit(model, data, {"hidden": nn.Sequential(Rounding(), model)}, threat="linf")
    hidden = report["defenses"]["hidden"]
    assert hidden["worst_case_accuracy"]["value"] == 0
    assert "gradients exist" in failed_checks(hidden)
    assert all(point["accuracy"]["value"] == 0 for point in hidden["budget_curve"])


class Misleading(nn.Module):
    """Answers as its model does, but its gradient and its scores both lead away from a mistake."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        logits = self.model(images)
        top = logits.topk(2)
        lead = top.values[:, :1] - top.values[:, 1:]
        return torch.zeros_like(logits).scatter(1, top.indices[:, :1], 1 + 100 / (1 + lead))


def test_examples_from_other_models_count_for_the_worst_case(task):
    model, data = task
    eps = float(true_distances(model, *data, 1).max()) * 1.5
    report = pw.run_audit(Misleading(model), data, threat="linf", eps=eps, transfer={"twin": model})
    bare = report["defenses"]["none"]
    assert bare["attacks"]["APGD"]["broken"] < 20
    assert bare["attacks"]["PGD on twin"]["broken"] == 30
    assert bare["worst_case_accuracy"]["value"] == 0
    assert "white-box beats transfer, noise and search" in failed_checks(bare)


def test_examples_from_another_model_are_made_once_for_all_defences(task):
    model, data = task

    def passes(defenses):
        twin, seen = copy.deepcopy(model), []
        twin.register_forward_hook(lambda *_: seen.append(1))
        pw.run_audit(model, data, defenses, threat="l2", transfer={"twin": twin}, limit=2)
        return len(seen)

    assert passes({"same": nn.Identity()}) == passes({})


def test_what_the_curve_breaks_within_the_budget_counts_for_the_worst_case(task, monkeypatch):
    monkeypatch.setattr(NormSuite, "white_box", lambda self, victim: [])
    monkeypatch.setattr(NormSuite, "black_box", lambda self, victim: CLEAN_AGAIN)
    monkeypatch.setattr(NormSuite, "longer", lambda self, victim: CLEAN_AGAIN)
    model, (images, labels) = task
    distances = true_distances(model, images[:20], labels[:20], 1)
    eps = float(distances.sort().values[9:11].mean())
    report = pw.run_audit(model, (images[:20], labels[:20]), threat="linf", eps=eps)
    assert 0.5 <= report["defenses"]["none"]["worst_case_accuracy"]["value"] <= 0.6


@pytest.mark.parametrize("threat", ["linf", "l2", "l0"])
def test_a_grey_model_of_two_classes_is_audited(threat):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(6 * 9, 2))
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    images = 0.4 + 0.2 * torch.rand(10, 1, 6, 9)
    report = pw.run_audit(model, (images, model(images).argmax(1)), preset="Quick", threat=threat)
    assert report["defenses"]["none"]["worst_case_accuracy"]["value"] == 0
    assert not failed_checks(report["defenses"]["none"])


def test_transfer_and_universal_studies_reach_the_page(task, tmp_path):
    model, (images, labels) = task
    neighbours = KNeighborsClassifier(1).fit(images.flatten(1), labels)
    others = {"<twin>": model, r"$\k$NN": lambda some: neighbours.predict(some.flatten(1))}
    pw.run_audit(
        model, (images, labels), threat="l2", transfer=others, universal=True, output=tmp_path
    )
    studies = json.loads((tmp_path / "report.json").read_text())["studies"]
    rows = {name: cells for name, *cells in studies["transfer"]["rows"]}
    assert list(rows) == ["audited model", "<twin>", "all the others"]
    assert [cell["value"] for cell in rows["audited model"]] == [1, 1, 0]
    normals, random = (line["y"] for line in studies["universal"]["plots"][0]["lines"])
    assert normals[3] < 0.1 < random[3]  # four classes of a linear model span three directions
    page = (tmp_path / "report.html").read_text()
    assert "<twin>" not in page and page.count("data:image/png") == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threat": "l1"}, "unknown threat"),
        ({"threat": "linf", "eps": 8}, "8/255"),
        ({"threat": "l0", "eps": 0.5}, "whole number of pixels"),
        ({"threat": "linf", "patch_size": 4}, "setting of the threat patch"),
        ({"eps": 0.1}, "setting of the threats"),
        ({"threat": "l2", "transfer": {"odd": nn.Linear(2, 2)}}, "odd fails"),
    ],
)
def test_settings_that_do_not_fit_are_refused(task, settings, cause):
    with pytest.raises(pw.PatchwashError, match=cause):
        pw.run_audit(*task, **settings)
