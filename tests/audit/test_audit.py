import json
import re

import pytest
import torch
from scipy import stats
from torch import nn

import patchwash as pw
from patchwash.audit.intervals import student, wilson
from patchwash.audit.report import failed_checks
from patchwash.data.patch_file import save_patch


class Rounding(nn.Module):
    """Changes nothing that matters, and has a gradient of zero."""

    def forward(self, images):
        return (images * 255).round() / 255


class Shattering(nn.Module):
    """Changes nothing that matters, and has a gradient of noise."""

    def forward(self, images):
        return images + 1e-3 * (images * 1e6).sin()


class InNumPy(nn.Module):
    def forward(self, images):
        return torch.from_numpy(images.numpy().round(3))


class Grey(nn.Module):
    """Really does protect the picture's lower half."""

    def forward(self, images):
        return torch.cat([images[:, :, :8], torch.full_like(images[:, :, 8:], 0.5)], 2)


def audit(model, data, defenses, **options):
    return pw.run_audit(model, data, defenses, patch_size=6, **options)


def worst(report, name):
    return report["defenses"][name]["worst_case_accuracy"]["value"]


def without_times(report):
    copy = json.loads(json.dumps(report))
    for defense in copy["defenses"].values():
        del defense["seconds_per_image"]
    return copy


def test_a_weak_model_falls_and_every_check_that_applies_passes(task):
    report = audit(*task, {})
    bare = report["defenses"]["none"]
    assert (bare["clean_accuracy"]["value"], worst(report, "none")) == (1, 0)
    assert [check["status"] for check in bare["checks"]] == ["passed"] * 5 + ["not run"]
    assert bare["attacks"]["random patch"]["true_mask_accuracy"]["n"] == 30
    assert "from 100% to 0%" in str(report)


def test_universal_patches_are_scored_on_other_images(task):
    report = audit(*task, {})
    trained_on = set(report["settings"]["training_images"])
    scored = report["images"]["names"][
        : report["defenses"]["none"]["attacks"]["universal"]["tried"]
    ]
    assert len(trained_on) == 10 and len(scored) == 20
    assert not trained_on & set(scored)


def test_the_worst_case_is_taken_per_image(task):
    for defense in audit(*task, {"tvr": "tvr", "grey": Grey()})["defenses"].values():
        figure = defense["worst_case_accuracy"]
        assert figure["value"] == defense["broken_by"].count(None) / 30
        full = [a["accuracy"] for a in defense["attacks"].values() if a["accuracy"]]
        assert all(figure["value"] <= each["value"] for each in full if each["n"] == 30)


@pytest.mark.parametrize("defense", [Rounding(), Shattering(), InNumPy()])
def test_a_defence_that_only_hides_gradients_is_caught_and_beaten(task, defense):
    report = audit(*task, {"hiding": defense})
    assert worst(report, "hiding") == 0
    assert "gradients exist" in failed_checks(report["defenses"]["hiding"])
    assert "hiding gives no clear help" in str(report)


@pytest.mark.parametrize("step", [Rounding(), Shattering()])
def test_gradients_hidden_inside_the_model_never_pass_as_robustness(task, step):
    model, data = task
    # Small, or a walk at random would leave no survivors for the search to expose.
    report = pw.run_audit(nn.Sequential(step, model), data, {}, patch_size=3)
    failed = failed_checks(report["defenses"]["none"])
    assert {"gradients exist", "white-box beats transfer, noise and search"} <= set(failed)
    assert report.shortfalls(0.01)
    if isinstance(step, Rounding):
        assert worst(report, "none") == 0
        assert "success is total without a limit" in failed


def test_a_failed_attack_on_the_bare_model_does_not_flatter_a_defence(task):
    model, (images, labels) = task
    keep = labels == 0
    model[1].bias.data[0] += 1000
    defenses = {"same": model}
    report = audit(nn.Sequential(Rounding(), model), (images[keep], labels[keep]), defenses)
    assert "same gives no clear help" in str(report)


def test_a_defence_that_returns_bytes_is_refused(task):
    class Bytes(nn.Module):
        def forward(self, images):
            return (images * 255).byte()

    with pytest.raises(pw.PatchwashError, match=r"images in \[0, 1\]"):
        audit(*task, {"bytes": Bytes()})


def test_certified_accuracy_is_checked_against_the_attacks():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].weight.data, model[2].bias.data = 9 * torch.eye(3)[:2], torch.zeros(2)
    images, labels = torch.zeros(6, 3, 24, 24), torch.arange(6) % 2
    images[torch.arange(6), labels] = 1
    report = pw.run_audit(model, (images, labels), {"pc": "patchcleanser"}, patch_size=3)
    defense = report["defenses"]["pc"]
    assert defense["certified_accuracy"]["value"] == worst(report, "pc") == 1
    assert defense["checks"][-1]["status"] == "passed"
    assert not report.shortfalls(0.9)


def test_a_killed_run_resumes_to_the_same_result(task, tmp_path):
    model, data = task
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    whole = audit(model, data, {"lgs": "lgs"})
    needed = len(passes)

    def kill(done, total, label):
        if done == 25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(model, data, {"lgs": "lgs"}, output=tmp_path, on_progress=kill)
    passes.clear()
    resumed = audit(model, data, {"lgs": "lgs"}, output=tmp_path)
    assert len(passes) < needed / 2
    assert without_times(resumed) == without_times(whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json"]


def test_a_changed_model_does_not_reuse_a_killed_runs_results(task, tmp_path):
    model, data = task

    def kill(done, total, label):
        if done == 25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit(model, data, {}, output=tmp_path, on_progress=kill)
    model[1].bias.data[0] += 0.5
    assert without_times(audit(model, data, {}, output=tmp_path)) == without_times(
        audit(model, data, {})
    )


def test_ready_made_patches_bring_their_targets(task, tmp_path):
    model, data = task
    # Its class's weights on the whole image: the best patch there is.
    best = (model[1].weight[2].view(3, 16, 16) > 0).float()
    save_patch(tmp_path / "patch.png", best, torch.ones(16, 16), {"target": 2})
    row = audit(model, data, {}, patches=tmp_path)["defenses"]["none"]["attacks"]["ready-made"]
    assert row["targeted_success"]["n"] == (data[1] != 2).sum()
    assert row["targeted_success_top_k"]["value"] >= row["targeted_success"]["value"]


def test_photos_of_a_print_are_scored_as_they_are(task):
    model, (images, labels) = task
    wrong = (labels + 1 + torch.arange(30) % 3) % 4
    with pytest.raises(pw.PatchwashError, match="already-attacked"):
        audit(model, (images, wrong), {})
    report = audit(model, (images, wrong), {"tvr": "tvr"}, already_attacked=True)
    assert list(report["defenses"]["tvr"]["attacks"]) == ["as photographed"]
    assert "right on 0%" in str(report)


def test_the_page_stands_alone_and_keeps_names_as_text(task, tmp_path):
    model, data = task
    model.class_names = ["<script>alert(1)</script>"] * 4
    audit(model, data, {r"<b>$\x$": "tvr"}, output=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and r"<b>$\x$" not in page
    assert "&lt;script&gt;" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="(.*?)"', page))
    assert all(f'alt="{stage}"' in page for stage in ("clean", "attacked", "mask", "cleaned"))


@pytest.mark.parametrize(("hits", "count"), [(0, 7), (3, 10), (81, 100), (5, 5)])
def test_intervals_equal_scipys(hits, count):
    assert wilson(hits, count) == pytest.approx(
        stats.binomtest(hits, count).proportion_ci(method="wilson")
    )
    values = [hits, count, 2.5]
    assert student(values) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
