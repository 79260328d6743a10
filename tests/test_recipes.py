"""The blocks of docs/deploy.md, run as written, and the MAITE adapter."""

import re
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from maite.protocols import image_classification, object_detection
from PIL import Image
from skimage import data
from torch import nn
from torchvision import tv_tensors

import patchwash as pw
from patchwash.audit.demo import PATCH
from patchwash.clean.maite import CleanerAugmentation

PAGE = (Path(__file__).parents[1] / "docs" / "deploy.md").read_text()
RECIPES = {
    section.partition("\n")[0]: "".join(re.findall(r"```python\n(.*?)```", section, re.S))
    for section in PAGE.split("\n## ")
}
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
ON_PATCH, NEAR_PATCH = np.s_[..., 60:110, 100:150], np.s_[..., 40:130, 80:170]

PLAIN = data.chelsea()[:224, :224].transpose(2, 0, 1).copy()
PATCHED = PLAIN.copy()
PATCHED[ON_PATCH] = np.array(Image.open(PATCH)).transpose(2, 0, 1)
IMAGES = np.stack([PATCHED, PLAIN]).astype(np.float32) / 255


def run(title, **names):
    exec(RECIPES[title], names)
    return SimpleNamespace(**names)


def assert_patch_removed(seen):
    """`seen` is what arrived of PATCHED or of a top left part of it: C x H x W, in 0..255."""
    seen = np.round(np.asarray(seen, float))
    part = np.s_[:, : seen.shape[1], : seen.shape[2]]
    changed = (seen != PATCHED[part]).any(0)
    assert changed[ON_PATCH].mean() > 0.98
    assert changed.sum() == changed[NEAR_PATCH].sum()
    error, error_before = (
        np.abs(image[ON_PATCH] - PLAIN[ON_PATCH].astype(float)).mean() for image in (seen, PATCHED)
    )
    assert error < error_before / 2


def assert_only_the_patch_was_removed(normalised):
    patched, plain = (normalised.detach().cpu().numpy() * STD + MEAN) * 255
    assert_patch_removed(patched)
    assert np.array_equal(plain.round(), PLAIN)


def assert_no_gradient_reaches_the_patch(gradient):
    mask = pw.Cleaner().locate(torch.from_numpy(IMAGES[0]))[0].bool().numpy()
    assert mask.any()
    assert not gradient[0][:, mask].any()
    assert gradient[0][:, ~mask].all()


def watch(module):
    seen = []
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return seen


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 1000))


def test_every_block_of_the_page_has_a_test():
    tested = re.findall(r'\brun\(\s*"(.+?)"', Path(__file__).read_text())
    tested.append("ONNX Runtime alone")  # by test_docs.py, after the export that it needs
    assert set(tested) == {title for title, code in RECIPES.items() if code}


def test_art(network):
    seen = watch(network)
    recipe = run("ART and Foolbox", network=network, images=IMAGES)
    assert_only_the_patch_was_removed(seen[-2])
    assert np.array_equal(recipe.art_logits, network(seen[-2]).detach().cpu())
    labels = np.eye(2, 1000, dtype=np.float32)
    assert_no_gradient_reaches_the_patch(recipe.in_art.loss_gradient(IMAGES, labels))

    recipe.in_art.set_params(preprocessing=(MEAN.ravel(), STD.ravel()))
    with pytest.raises(pw.PatchwashError, match="normalised"):
        recipe.in_art.predict(IMAGES)


def test_foolbox(network):
    seen = watch(network)
    recipe = run("ART and Foolbox", network=network, images=IMAGES)
    assert_only_the_patch_was_removed(seen[-1])
    assert torch.equal(recipe.foolbox_logits, network(seen[-1]))
    images = torch.from_numpy(IMAGES).requires_grad_()
    recipe.in_foolbox(images.to(recipe.in_foolbox.device))[:, 0].sum().backward()
    assert_no_gradient_reaches_the_patch(images.grad.numpy())

    normalisation = {"mean": MEAN.ravel().tolist(), "std": STD.ravel().tolist(), "axis": -3}
    wrong = recipe.foolbox.PyTorchModel(recipe.defended, (0, 1), preprocessing=normalisation)
    with pytest.raises(pw.PatchwashError, match="normalised"):
        wrong(images.to(wrong.device))


def test_hugging_face_pipeline(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification, ViTImageProcessor

    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor = ViTImageProcessor(image_mean=MEAN.ravel().tolist(), image_std=STD.ravel().tolist())
    processor.save_pretrained(tmp_path)
    paths = [str(tmp_path / name) for name in ("patched.png", "plain.png")]
    for path, image in zip(paths, (PATCHED, PLAIN), strict=True):
        Image.fromarray(image.transpose(1, 2, 0)).save(path)
    seen = []

    def note(module, inputs):
        if type(module).__name__ == "ResNetEmbeddings":
            seen.append(inputs[0])

    with nn.modules.module.register_module_forward_pre_hook(note):
        recipe = run("Hugging Face pipelines", checkpoint=str(tmp_path), paths=paths)
    assert_only_the_patch_was_removed(torch.cat(seen))
    assert [sum(label["score"] for label in answer) for answer in recipe.answers] == pytest.approx(
        [1, 1]
    )


def test_opencv_loop(tmp_path, capsys):
    source = str(tmp_path / "camera.avi")
    frames = [image.transpose(1, 2, 0) for image in (PLAIN, PATCHED, PATCHED)]
    lossless = cv2.VideoWriter(source, cv2.VideoWriter.fourcc(*"FFV1"), 10, (224, 224))
    for rgb in frames:
        lossless.write(rgb[..., ::-1].copy())
    lossless.release()
    handled = []
    run("An OpenCV capture loop", source=source, handle=handled.append)

    plain, *patched = (bgr.transpose(2, 0, 1)[::-1] for bgr in handled)
    assert np.array_equal(plain, PLAIN)
    for image in patched:
        assert_patch_removed(image)
    assert capsys.readouterr().out.count("patch at") == 2
    # A cleaner that was shown BGR would paint other values.
    for bgr, expected in zip(handled, pw.Cleaner().stream(frames), strict=True):
        assert np.array_equal(bgr[..., ::-1], expected.image)

    with pytest.raises(OSError, match="cannot open"):
        run("An OpenCV capture loop", source=str(tmp_path / "none.avi"), handle=handled.append)


class Dataset(list):
    metadata = {"id": "photos"}  # noqa: RUF012


class Recorder:
    """A MAITE model and metric that keep what they are given."""

    def __init__(self, prediction):
        self.metadata, self.prediction = {"id": "recorder"}, prediction

    def reset(self):
        self.images, self.truth = [], []

    def __call__(self, images):
        self.images += images
        return [self.prediction] * len(images)

    def update(self, predictions, targets, metadata):
        self.truth += zip(targets, metadata, strict=True)

    def compute(self):
        return {"count": len(self.truth)}


BOXES = SimpleNamespace(boxes=np.array([[5, 5, 90, 90]]), labels=np.zeros(1), scores=np.ones(1))


@pytest.mark.parametrize(
    ("task", "target"), [(image_classification, np.eye(3)[1]), (object_detection, BOXES)]
)
def test_maite_evaluate(task, target):
    images = [PATCHED, PLAIN, torch.from_numpy(IMAGES[0, :, :160, :200])]
    dataset = Dataset((image, target, {"id": index}) for index, image in enumerate(images))
    recorder = Recorder(target)
    recipe = run("MAITE", model=recorder, dataset=dataset, metric=recorder)

    assert isinstance(recipe.augmentation, task.Augmentation)
    assert recipe.augmentation.metadata == {"id": "patchwash-learned"}
    assert recipe.results == {"count": 3}
    patched, plain, smaller = recorder.images
    assert_patch_removed(patched)
    assert np.array_equal(plain, PLAIN)
    assert smaller.shape == (3, 160, 200)
    assert_patch_removed(smaller.numpy() * 255)
    for given, arrived in zip(dataset, recorder.truth, strict=True):
        assert arrived[0] is given[1] and arrived[1] is given[2]


@pytest.fixture(scope="module")
def augmentation():
    return CleanerAugmentation(pw.Cleaner())


def doubles(image):
    return image.detach().double().numpy() if torch.is_tensor(image) else image.astype(float)


FORMS = {
    "uint8": (PATCHED, 255),
    "uint16": (PATCHED.astype(np.uint16) * 257, 65535),
    "float16": (IMAGES[0].astype(np.float16), 1),
    "float64": (PATCHED / 255, 1),
    "read-only": (np.broadcast_to(PATCHED, PATCHED.shape), 255),
    "view of BGR": (PATCHED[::-1].transpose(1, 2, 0).copy().transpose(2, 0, 1)[::-1], 255),
    "torch uint8": (torch.from_numpy(PATCHED), 255),
    "torch bfloat16": (torch.from_numpy(IMAGES[0]).bfloat16(), 1),
    "torch with gradient": (torch.from_numpy(IMAGES[0]).requires_grad_(), 1),
    "torchvision": (tv_tensors.Image(PATCHED), 255),
}


@pytest.mark.parametrize(("image", "white"), FORMS.values(), ids=FORMS)
def test_an_image_comes_back_as_a_cleaned_copy_in_its_own_form(augmentation, image, white):
    before = doubles(image)
    (cleaned,), _, _ = augmentation(([image], [0], [{"id": 0}]))
    assert type(cleaned) is type(image) and cleaned.dtype == image.dtype
    assert not getattr(cleaned, "requires_grad", False)
    assert np.array_equal(doubles(image), before)
    assert_patch_removed(doubles(cleaned) * 255 / white)
    assert np.array_equal(doubles(cleaned)[:, 130:], before[:, 130:])


@pytest.mark.parametrize("method", ["learned", "tvr", "lgs"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_stacked_batch_stays_stacked_and_is_the_cleaners_result_rounded(method, channels):
    cleaner = pw.Cleaner(method)
    augmentation = CleanerAugmentation(cleaner, name="ours")
    cleaned, _, _ = augmentation((np.stack([PATCHED, PLAIN])[:, :channels], [0, 1], [{}, {}]))
    expected = cleaner(torch.from_numpy(IMAGES[:, :channels])).numpy() * 255
    assert cleaned.dtype == np.uint8 and np.abs(cleaned - expected).max() < 0.501
    assert augmentation.metadata == {"id": "ours"}


def test_a_mixed_batch_keeps_its_order_over_several_passes(monkeypatch):
    monkeypatch.setattr("patchwash.clean.maite._PIXELS_PER_PASS", 32 * 32)
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (3, 32, 32 + index % 2), np.uint8) for index in range(9)]
    images[4] = images[4] / np.float32(255)
    augmentation = CleanerAugmentation(pw.Cleaner("lgs"))
    passes = watch(augmentation.cleaner)
    cleaned, _, _ = augmentation((images, None, None))
    assert max(map(len, passes)) == 2
    for image, result in zip(images, cleaned, strict=True):
        (alone,), _, _ = augmentation(([image], None, None))
        assert not np.array_equal(result, image) and np.allclose(result, alone, atol=1e-6)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (PATCHED.transpose(1, 2, 0), "channels-last"),
        (PATCHED[0], "must be C x H x W"),
        (PATCHED.astype(np.int64), "not int64"),
        (PATCHED.astype(np.float32), "divide by 255"),
        ((IMAGES[0] - MEAN) / STD, "normalised"),
        (IMAGES[0] * np.nan, "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_images_are_refused_by_name(augmentation, image, cause):
    with pytest.raises(pw.PatchwashError, match=cause):
        augmentation(([image], [0], [{"id": 0}]))


def test_only_a_cleaner_is_taken():
    with pytest.raises(pw.PatchwashError, match="must be a Cleaner, not str"):
        CleanerAugmentation("tvr")
