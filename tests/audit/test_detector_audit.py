import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import patchwash as pw
from patchwash.audit.detectors.patches.figures import Row, Seen, unlabelled
from patchwash.audit.detectors.patches.windows import Windows
from patchwash.audit.detectors.photos import Photo, load_photos
from patchwash.audit.detectors.summary import ratio, won_back
from patchwash.audit.intervals import jackknife, student, wilson
from patchwash.audit.presets import DETECTOR_PRESETS, DetectorPreset
from patchwash.audit.report import Report
from patchwash.data.objects import Objects
from patchwash.data.patch_file import save_patch
from patchwash.images import to_picture
from patchwash.threats.worn import WEARER

from .toy_detector import PLACES, Toy, Unred, Wary, scenes

TOY = f"{Path(__file__).with_name('toy_detector.py')}:Toy"


@pytest.fixture(autouse=True)
def short_detector_preset(monkeypatch):
    monkeypatch.setitem(DETECTOR_PRESETS, "quick", DetectorPreset(8, 4, 20, 0, 2, 64, False))


@pytest.fixture
def folder(tmp_path):
    """Photos without labels."""
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(scenes()[0]):
        to_picture(image).save(tmp_path / "photos" / f"{index:02}.png")
    return tmp_path / "photos"


def value(row, key):
    return row[key]["value"]


def test_known_answers(tmp_path):
    Image.new("RGB", (20, 20), "red").save(tmp_path / "<b>red.png")
    defenses = {"left": Unred(0.5), "all": Unred(), "wary": Wary()}
    report = pw.run_audit(Toy(), scenes(), defenses, patches=tmp_path / "<b>red.png")
    bare, left, everywhere, wary = report["defenses"].values()
    ready = "ready-made 1: <b>red"
    for name in ("clean", "grey patch", "random patch"):
        assert [value(bare["attacks"][name], k) for k in ("ap", "recall", "hidden_10")] == [1, 1, 0]
    for name in ("trained patch", ready):
        assert [value(bare["attacks"][name], k) for k in ("recall", "hidden_10")] == [0, 1]
        assert value(left["attacks"][name], "won_back") == 0.5
    assert (bare["outcome"], value(bare, "worst_case_recall")) == ("vulnerable", 0)
    assert (left["outcome"], value(left, "worst_case_recall")) == ("helps", 0.5)
    assert (value(left, "won_back"), value(left, "clean_ap_cost")) == (0.5, 0)
    # An attack that achieves nothing shows nothing, however good the figure.
    assert (everywhere["outcome"], value(everywhere, "worst_case_recall")) == ("inconclusive", 1)
    assert [line.split(":")[0] for line in report.shortfalls(0.5)] == ["all", "wary"]
    assert value(wary["attacks"][ready], "recall") == 1
    assert value(wary["attacks"]["hiding from wary"], "recall") < 0.5
    assert list(wary["gallery"][0]["pictures"]) == ["clean", "attacked", "mask", "cleaned"]
    assert not set(report["settings"]["training_images"]) & set(report["images"]["names"])

    stored = Report(json.loads(json.dumps(report, allow_nan=False)))
    assert stored.shortfalls(0.5) == report.shortfalls(0.5)
    stored["defenses"] = {name: stored["defenses"][name] for name in ("none", "wary")}
    stored.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;red" in page
    assert "<b>red" not in page


@pytest.mark.parametrize(
    ("detector", "cause"), [(Toy(gain=0.01), "random pixels"), (Toy(blind=True), "no gradient")]
)
def test_a_failed_attack_is_not_robustness(detector, cause):
    report = pw.run_audit(detector, scenes(), {})
    assert value(report["defenses"]["none"], "worst_case_recall") == 1
    assert "inconclusive" in report["verdict"][0]
    assert cause in report["verdict"][0]
    assert cause in report.shortfalls(0.1)[0]


def test_a_stopped_run_resumes_to_the_same_report(tmp_path):
    def run(output, stop=None, detector=None):
        stages = set()

        def note(done, total, stage):
            stages.add(stage)
            if (stage, done) == stop:
                raise KeyboardInterrupt

        report = pw.run_audit(detector or Toy(), scenes(4), {}, output=output, on_progress=note)
        return report, any(stage.startswith("Training") for stage in stages)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, ("Scoring", 1))
    with pytest.raises(KeyboardInterrupt):  # another detector must not take over this work
        run(tmp_path, ("Training: trained patch", 1), Toy(gain=50.0))
    state, detector = torch.get_rng_state(), Toy()
    with torch.inference_mode():
        whole, _ = run(None, None, detector)
    assert run(tmp_path) == (whole, False)
    assert torch.equal(state, torch.get_rng_state())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json"]


def test_command_without_labels(cli, folder, tmp_path):
    options = ("audit", "--model", TOY, "--data", folder, "-o", tmp_path, "--defense", "none")
    result = cli(*options, "--fail-under", 50, "--limit", 6)
    assert result.status == 1
    assert "worst-case recall 0.0% is under 50.0%" in result.err
    assert "12 objects of class person in 6 whole photos" in result.out
    assert "own clean output" in result.out
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format_version"], report["kind"]) == (1, "detector")
    assert "--overwrite" in cli(*options).err


@pytest.mark.parametrize("crowd", [False, True])
def test_crowds_and_unlabelled_objects(folder, crowd):
    """Only the left thing is labelled, and the right one perhaps as a crowd."""
    boxes = [{"bbox": [4, 4, 40, 56]}] + [{"bbox": [50, 0, 46, 64], "iscrowd": 1}] * crowd
    coco = {
        "images": [{"id": n, "file_name": f"{n:02}.png"} for n in range(6)],
        "categories": [{"id": 7, "name": "person"}],
        "annotations": [b | {"image_id": n, "category_id": 7} for n in range(6) for b in boxes],
    }
    (folder / "annotations.json").write_text(json.dumps(coco))
    report = pw.run_audit(Toy(), folder, {})
    clean, attacked = (report["defenses"]["none"]["attacks"][n] for n in ("clean", "trained patch"))
    assert (report["settings"]["objects"], report["settings"]["unlabelled"]) == (4, 4 * (not crowd))
    assert value(clean, "precision") == (1 if crowd else 0.5)
    assert value(clean, "recall") == value(clean, "ap50_without_unlabelled") == 1
    assert value(attacked, "hidden_10") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--top-k", 3), "top_k is a setting of a classifier's audit"),
        (("--eps", 0.1), "eps is a setting"),
        (("--universal",), "universal is a setting"),
        (("--patch-size", 9), "patch_size is a setting"),
        (("--already-attacked",), "already_attacked is a setting"),
        (("--threat", "linf"), "unknown threat to a detector"),
        (("--defense", "patchcleanser"), "unknown defence"),
        (("--class", "cat"), "finds no 'cat'"),
        (("--class", "dog"), "dog"),
        (("--scale", 0), "scale must be"),
        (("--size", 64), "chooses its own size"),
    ],
)
def test_refusals(cli, folder, tmp_path, options, message):
    common = ("--model", TOY, "--data", folder, "-o", tmp_path, "--defense", "none")
    result = cli("audit", *common, *options)
    assert result.status == 1
    assert message in result.err


def test_refusals_in_python(task):
    images, boxes = scenes()
    for model, data, options, message in [
        (*task, {"size": 64}, "setting of a detector's audit"),
        (Toy(), images[:1], {}, "at least 2 photos"),
        (Toy(), (images, boxes[1:]), {}, "boxes must be 15"),
        (Toy(), images * 255, {}, "divide by 255"),
        (Toy(), (images, boxes[:8] + [PLACES[:0]] * 7), {}, "for training patches"),
        (Toy(), (images, [PLACES[:0]] * 15), {}, "the labels have no 'person'"),
        (Toy(), images, {"defenses": {"logits": nn.Flatten()}}, "must return N x C x H x W"),
        (nn.Sequential(Unred(), Toy()), images, {}, "the detector alone"),
    ]:
        with pytest.raises(pw.PatchwashError, match=message):
            pw.run_audit(model, data, **{"defenses": {}} | options)


def objects(boxes):
    return Objects(boxes, torch.ones(len(boxes)).long(), torch.zeros(len(boxes)).bool())


def sure(boxes):
    return {"boxes": boxes, "scores": torch.ones(len(boxes)), "labels": objects(boxes).labels}


def test_an_unlabelled_neighbour_is_no_trace_of_a_hidden_object():
    boxes = torch.tensor([[0.0, 0, 40, 60], [25, 0, 65, 60]])
    truth = objects(boxes[:1])
    seen = Seen.of(sure(boxes[1:]), truth, unlabelled(sure(boxes), truth), 1)
    assert (seen.matched, seen.hidden_10) == (0, 1)


def row(*counts):
    return Row([Seen.of(sure(PLACES[:n]), objects(PLACES), PLACES[:0], 1) for n in counts], 1)


def test_nothing_is_won_back_from_a_chance_loss():
    clean, half, none, chance = row(*[2] * 6), row(*[1] * 6), row(*[0] * 6), row(1, *[2] * 5)
    assert won_back(clean, [(chance, clean)]) is None
    assert won_back(clean, [(chance, none), (none, half)])["value"] == 0.5


def test_the_worst_case_is_taken_photo_by_photo():
    assert Row.worst([row(2, 0, 1), row(1, 2, 1)]).figures()["found"] == [1, 0, 1]


def test_windows_keep_boxes_on_their_objects():
    photos = []
    for height, width in ((80, 120), (150, 100), (90, 200)):
        image = torch.zeros(3, height, width)
        image[:, 20:70, 10:40] = 1
        photos.append(Photo("", image, objects(torch.tensor([[10.0, 20, 40, 70]]))))
    windows = Windows(photos.__getitem__, range(3), 3)
    batch = windows.sample(40, torch.Generator().manual_seed(0), torch.device("cpu"))
    for image, truth in zip(batch.images, batch.labels, strict=True):
        rows, columns = (image[0] > 0.5).nonzero().T
        drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert truth[0, :4].tolist() == pytest.approx(torch.stack(drawn).tolist(), abs=1)
        assert truth[0, 4] == WEARER


def test_a_large_photo_shrinks_with_its_boxes():
    data = [torch.zeros(1, 2160, 2400)], [torch.tensor([[200.0, 100, 600, 900]])]
    photo = load_photos(data, Toy(), 1).read(0, None)
    assert photo.image.shape == (3, 1080, 1200)
    assert photo.wearers.tolist() == [[100, 50, 300, 450]]


def test_the_jackknife_of_a_mean_is_students_interval():
    values = np.random.default_rng(0).normal(size=12)
    left_out = [np.delete(values, n).mean() for n in range(12)]
    figure = jackknife(values.mean(), left_out, 12, is_share=False)
    assert figure["interval"] == pytest.approx(student(values.tolist()))


def test_intervals_allow_for_objects_that_share_a_photo():
    random, ours, naive = np.random.default_rng(0), 0, 0
    for _ in range(200):
        wholes = random.integers(1, 9, 25)
        parts = wholes * (random.random(25) < 0.6)  # a photo's objects stand or fall together
        low, high = ratio(parts, wholes)["interval"]
        ours += low <= 0.6 <= high
        low, high = wilson(parts.sum(), wholes.sum())
        naive += low <= 0.6 <= high
    assert naive < 150
    assert ours >= 180


def test_a_saved_texture_is_worn_as_large_as_it_was_made(tmp_path):
    save_patch(tmp_path / "cloth.png", torch.rand(3, 8, 8), torch.ones(8, 8), {"scale": 0.45})
    assert pw.run_audit(Toy(), scenes(), {}, patches=tmp_path)["settings"]["scale"] == 0.45
