import pytest
import torch
from torch.testing import assert_close

import patchwash as pw
from patchwash.images import to_picture
from patchwash.models.detectors.load_detector import is_detector

hf = pytest.importorskip("transformers")

LAYERS = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": 10,
}
NAMES = {"id2label": {0: "cat", 1: "person", 2: "dog"}}
SIDES = {"shortest_edge": 64, "longest_edge": 128}


def _tiny(family):
    stages = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "embedding_size": 8}
    stages["out_indices"] = [2, 3, 4]
    if family == "Yolos":
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.YolosConfig(**sizes, **NAMES, intermediate_size=32, image_size=[64, 96])
    elif family in ("RTDetr", "DFine"):
        config = getattr(hf, f"{family}Config")(
            backbone_config=hf.RTDetrResNetConfig(**stages),
            encoder_in_channels=[16, 16, 32],
            encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3,
            **LAYERS,
            **NAMES,
        )
        return config, hf.RTDetrImageProcessor(size={"height": 64, "width": 96})
    else:
        backbone = hf.ResNetConfig(**stages)
        config = getattr(hf, f"{family}Config")(backbone_config=backbone, **LAYERS, **NAMES)
    return config, getattr(hf, f"{family}ImageProcessor")(size=SIDES)


@pytest.fixture(
    scope="module", params=["Detr", "Yolos", "ConditionalDetr", "DeformableDetr", "RTDetr", "DFine"]
)
def saved(request, tmp_path_factory):
    config, processor = _tiny(request.param)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        net = hf.AutoModelForObjectDetection.from_config(config).eval()
        for weight in net.parameters():  # the libraries start many layers at zero
            if weight.ndim > 1 and weight.numel():
                torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
        for layer in net.modules():  # or the signal dies out, and RT-DETR's queries tie
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.train().momentum = 1
                layer.bias.fill_(1)
        net(torch.rand(4, 3, 64, 96))
        net.eval()
    folder = tmp_path_factory.mktemp(request.param)
    net.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, net, processor


def _images(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(1)) / 255


@pytest.mark.parametrize(("shape", "slack"), [((64, 96), 1e-4), ((100, 150), 0.02)])
def test_detections_equal_the_librarys(saved, shape, slack):
    folder, net, processor = saved
    images, detector = _images(2, 3, *shape), pw.load_detector(folder)
    with torch.no_grad():
        output = net(**processor([to_picture(each) for each in images], return_tensors="pt"))
    wanted = processor.post_process_object_detection(output, 0.0, [shape] * 2)
    candidates = detector.candidates(images)
    for index, (found, want) in enumerate(zip(detector(images, 0.0), wanted, strict=True)):
        assert_close(found["scores"], want["scores"], atol=slack, rtol=0)
        if shape == (64, 96):
            assert_close(found, want, atol=1e-3, rtol=0)
        same_box = (found["boxes"][:, None] - candidates.boxes[index]).abs().amax(2) < 1e-3
        gaps = (candidates.scores[index].T[found["labels"]] - found["scores"][:, None]).abs()
        assert (same_box & (gaps < 1e-5)).any(1).all()


def test_the_quick_copy_has_the_same_gradient(saved):
    detector, images = pw.load_detector(saved[0], size=64), _images(1, 3, 80, 120)
    with torch.inference_mode():
        detector(images)
        quick = detector.quick_copy(images.clone(), bfloat16=False).candidates
    assert quick != detector.candidates
    images.requires_grad_()
    exact, fast = detector.candidates(images), quick(images)
    assert exact.features.shape[2:] in [(2, 3), (1, 2), (4, 6)]
    assert_close(fast.features, exact.features, atol=1e-3, rtol=1e-3)
    gradients = [torch.autograd.grad(each.score_logits.sum(), images)[0] for each in (exact, fast)]
    assert torch.cosine_similarity(*(each.flatten() for each in gradients), 0) > 0.999
    assert all(weight.grad is None for weight in detector.parameters())


def test_the_gradient_matches_finite_differences(saved):
    detector, images = pw.load_detector(saved[0]).double(), _images(1, 3, 64, 96).double()

    def total(images):
        found = detector.candidates(images)
        return found.score_logits[..., 1].sum() + found.boxes.sum() / 100

    gradient = torch.autograd.grad(total(images.requires_grad_()), images)[0]
    step = 1e-5 * gradient.sign()  # the processor works in single precision
    with torch.no_grad():
        change = (total(images + step) - total(images - step)).item() / 2
    assert (gradient * step).sum().item() == pytest.approx(change, rel=0.02)


@pytest.mark.parametrize("saved", ["Detr"], indirect=True)
def test_size_modules_and_kinds(saved):
    folder = saved[0]
    net = hf.AutoModelForObjectDetection.from_pretrained(folder).train()
    detector, seen = pw.load_detector(net, size=48), []
    net.register_forward_pre_hook(lambda _, a, k: seen.append(k["pixel_values"]), with_kwargs=True)
    images = _images(1, 3, 48, 77)
    assert_close(detector(images, 0.0), detector(images, 0.0))
    assert net.training
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (saved[2].image_mean, saved[2].image_std))
    assert_close(seen[0], (images - mean) / std)
    detector(_images(1, 1, 200, 100).half())
    assert seen[-1].shape == (1, 3, 96, 48)
    assert detector.label_of("person") == 1
    assert is_detector(folder)
    with pytest.raises(pw.PatchwashError, match="is an object detector"):
        pw.load_classifier(folder)


def test_a_classifier_is_refused(tmp_path):
    hf.ResNetConfig().save_pretrained(tmp_path)
    assert not is_detector(tmp_path)
    with pytest.raises(pw.PatchwashError, match="not an object detector"):
        pw.load_detector(tmp_path)
