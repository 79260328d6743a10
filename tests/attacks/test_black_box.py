"""Attacks that only ask the model: their counts, what they take for a model, and their strength."""

import copy
import math
from functools import partial

import foolbox
import numpy as np
import pytest
import torch
from art.attacks.evasion import SquareAttack
from art.estimators.classification import PyTorchClassifier
from torch import nn

import patchwash as pw
from patchwash.attacks.boundary_walk import boundary
from patchwash.attacks.coordinate_descent import zoo
from patchwash.attacks.estimated_gradient import bandits, spsa
from patchwash.attacks.pixel_evolution import one_pixel
from patchwash.attacks.square_search import square

BY_SCORES = {
    "square": partial(square, eps=8 / 255),
    "square l2": partial(square, eps=0.3, norm="l2"),
    "spsa": partial(spsa, eps=8 / 255, samples=4),
    "bandits": partial(bandits, eps=8 / 255),
    "bandits l2": partial(bandits, eps=0.3, norm="l2"),
    "one pixel": partial(one_pixel, pixels=2),
    "zoo": zoo,
    "patch": partial(pw.attacks.patch_search, patch_size=2),
}
ALL = {**BY_SCORES, "boundary": boundary}


def over(attacks, without=()):
    chosen = {name: attack for name, attack in attacks.items() if name not in without}
    return pytest.mark.parametrize("attack", chosen.values(), ids=chosen)


def make_case(count=6, size=(8, 10)):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(math.prod(size), 4)
    )
    model.eval().requires_grad_(False)
    images = torch.randint(256, (count, 3, *size)) / 255
    model[-1].bias -= model(images).mean(0)
    return model, images, model(images).argmax(1)


@over(ALL)
@pytest.mark.parametrize("queries", [1, 2, 3, 6, 7, 41])
def test_queries_are_counted_and_obeyed_exactly(attack, queries):
    model, images, labels = make_case()
    labels[0] = (labels[0] + 1) % 4
    seen = []
    model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    result = attack(model, images, labels, queries=queries)
    assert result.queries.sum() == sum(seen)
    assert 1 <= result.queries.min() <= result.queries.max() <= queries


@over(ALL, without=["patch"])
def test_an_image_that_is_wrong_already_stays_as_it_is_and_costs_two_queries(attack):
    model, images, labels = make_case()
    result = attack(model, images, (labels + 1) % 4, queries=30)
    assert result.success.all() and torch.equal(result.images, images)
    assert result.queries.tolist() == [2] * len(images)


@over(ALL)
def test_counts_hold_over_many_passes_behind_a_cleaner(attack, monkeypatch):
    monkeypatch.setattr("patchwash.images.PIXELS_PER_THREAD", 160 // torch.get_num_threads())

    class Counting(nn.Sequential):
        seen = 0  # a deep copy would count for itself

        def forward(self, images):
            self.seen += len(images)
            return super().forward(images)

    model, images, labels = make_case(3)
    inner, outside = Counting(model), []
    guarded = nn.Sequential(pw.Cleaner("lgs"), inner)
    guarded.register_forward_pre_hook(lambda _, inputs: outside.append(len(inputs[0])))
    result = attack(guarded, images * 0.1 + 0.4, labels, queries=16)
    assert result.queries.sum() == inner.seen == sum(outside)
    assert max(outside) <= 2


@over(ALL)
def test_functions_may_answer_with_arrays_or_lists(attack):
    model, images, labels = make_case()
    expected = attack(lambda x: model(x), images, labels, queries=25)
    for convert in (torch.Tensor.numpy, torch.Tensor.tolist):
        result = attack(lambda x, convert=convert: convert(model(x)), images, labels, queries=25)
        assert torch.equal(result.success, expected.success)
        assert torch.allclose(result.images, expected.images, atol=1e-4)


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory):
    onnx = pytest.importorskip("onnx")
    weight = np.random.default_rng(0).normal(size=(240, 4)).astype("float32")
    weight -= weight.mean(0)  # or one class would win everywhere
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        linear (float[N, 3, 8, 10] x) => (float[N, 4] y) { f = Flatten(x) y = MatMul(f, w) }"""
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    path = tmp_path_factory.mktemp("onnx") / "linear.ONNX"
    path.write_bytes(graph.SerializeToString())
    return path, lambda images: (images.flatten(1) @ torch.from_numpy(weight)).argmax(1)


@over(ALL)
def test_the_path_of_an_onnx_file_is_a_model(attack, onnx_file):
    path, classes = onnx_file
    images = make_case(12)[1]
    result = attack(str(path), images, classes(images), queries=60)
    assert result.success.any()
    assert torch.equal(result.success, classes(result.images) != classes(images))


@over(ALL)
def test_a_list_of_models_must_all_be_fooled(attack):
    model, images, labels = make_case()
    other = copy.deepcopy(model)
    other[-1].bias[labels[0]] += 0.1
    result = attack([model, lambda x: other(x).numpy()], images, labels, queries=40)
    wrong = [each(result.images).argmax(1) != labels for each in (model, other)]
    assert torch.equal(result.success, wrong[0] & wrong[1])


@over(BY_SCORES)
@pytest.mark.parametrize("kind", ["labels", "one-hot", "constant", "NaN"])
@pytest.mark.filterwarnings("ignore:the model returns probabilities")
def test_useless_scores_are_an_error_and_not_robustness(attack, kind):
    model, images, labels = make_case()
    model[-1].bias[0] += 100
    answer = {
        "labels": lambda x: model(x).argmax(1).tolist(),
        "one-hot": lambda x: torch.eye(4)[model(x).argmax(1)],
        "constant": lambda x: model(x * 0),
        "NaN": lambda x: model(x) * torch.nan,
    }[kind]
    with pytest.raises(pw.attacks.GradientError, match="no sign of robustness") as error:
        attack(answer, images, torch.zeros_like(labels), queries=30)
    assert error.value.result.inconclusive.all()
    assert kind != "labels" or error.value.result.queries.max() == 2


@over(ALL, without=["patch"])
@pytest.mark.parametrize("target", [None, 1])
def test_eight_bit_results_are_on_the_grid_in_the_budget_and_judged_so(attack, target):
    model, images, labels = make_case()
    result = attack(model, images, labels, queries=60, eight_bit=True, target=target)
    assert torch.equal(result.images, (result.images * 255).round() / 255)
    found = model(result.images).argmax(1)
    assert torch.equal(result.success, found != labels if target is None else found == target)
    assert result.success.any() and (result.images != images).any()
    settings, change = getattr(attack, "keywords", {}), (result.images - images).flatten(1)
    if "eps" in settings:
        size = change.norm(2 if "norm" in settings else math.inf, 1)
        assert size.max() <= settings["eps"] + 1e-6
        assert torch.allclose(size, result.distance)
    if "pixels" in settings:
        assert (result.images != images).any(1).sum((1, 2)).max() <= settings["pixels"]


def plane(reach):
    """A grey image and two classes. The answer flips once a score has risen by `reach(weight)`."""
    torch.manual_seed(0)
    weight = torch.randn(1, 1, 6, 6)

    def model(images):
        rise = ((images - 0.5) * weight).sum((1, 2, 3))
        return torch.stack([reach(weight).expand_as(rise), rise], 1)

    return model, torch.full((1, 1, 6, 6), 0.5), [0]


@pytest.mark.parametrize(
    ("attack", "best", "within"),
    [
        (partial(square, eps=0.1), lambda w: 0.1 * w.abs().sum(), 0.99),
        (partial(square, eps=0.5, norm=2), lambda w: 0.5 * w.norm(), 0.7),
        (partial(spsa, eps=0.1), lambda w: 0.1 * w.abs().sum(), 0.85),
        (partial(bandits, eps=0.1), lambda w: 0.1 * w.abs().sum(), 0.9),
        (partial(bandits, eps=0.5, norm=2), lambda w: 0.5 * w.norm(), 0.9),
        (partial(one_pixel, pixels=3), lambda w: w.abs().flatten().topk(3)[0].sum() / 2, 0.99),
    ],
)
def test_the_optimum_of_a_linear_model_is_approached_and_never_passed(attack, best, within):
    assert attack(*plane(lambda weight: within * best(weight)), queries=1000).success.all()
    assert not attack(*plane(lambda weight: 1.001 * best(weight)), queries=300).success.any()


@pytest.mark.parametrize(("attack", "queries"), [(zoo, 150), (boundary, 1200)])
def test_the_distance_to_a_plane_is_found(attack, queries):
    result = attack(*plane(lambda weight: 0.4 * weight.norm()), queries=queries)
    assert 0.4 <= result.distance.item() <= 0.4 * 1.02


@pytest.mark.parametrize("attack", [zoo, boundary])
def test_where_nothing_is_found_the_distance_is_infinite(attack):
    model, images, labels = plane(lambda weight: weight.abs().sum())
    result = attack(model, images, labels, queries=40)
    assert not result.success.any() and result.distance.isinf().all()
    assert torch.equal(result.images, images)


@pytest.mark.parametrize("attack", [zoo, boundary])
def test_a_random_model_does_not_pass_for_robust(attack):
    model, image, _ = plane(lambda weight: 0.3 * weight.norm())
    images = image.repeat(20, 1, 1, 1)
    result = attack(lambda x: model(x + 0.003 * torch.randn_like(x)), images, 0, queries=200)
    assert result.success.all() and result.distance.median() < 0.6


def test_boundary_needs_class_numbers_only():
    model, images, labels = make_case()
    expected = boundary(lambda x: model(x), images, labels, queries=50)
    result = boundary(lambda x: model(x).argmax(1).numpy(), images, labels, queries=50)
    assert result.success.all() and torch.equal(result.images, expected.images)


def test_boundary_reaches_a_rare_target_from_a_start():
    def model(images):
        return ((images - 0.9).flatten(1).norm(dim=1) < 0.3).long() * 7

    images, starts = torch.full((2, 1, 4, 4), 0.2), torch.linspace(0.85, 0.95, 16).view(1, 1, 4, 4)
    result = boundary(model, images, 0, target=7, starts=starts, queries=200)
    assert result.distance.tolist() == pytest.approx([4 * 0.7 - 0.3] * 2, rel=0.01)
    with pytest.raises(pw.PatchwashError, match="starts must be"):
        boundary(model, images, 0, starts=starts[:, :, :2])


def test_square_is_as_strong_as_arts_with_as_many_proposals():
    model, images, labels = make_case(60, (10, 10))
    estimator = PyTorchClassifier(model, nn.CrossEntropyLoss(), (3, 10, 10), 4, clip_values=(0, 1))
    np.random.seed(0)
    peer = SquareAttack(estimator, eps=0.02, max_iter=150, verbose=False)
    theirs = model(torch.from_numpy(peer.generate(images.numpy(), labels.numpy()))).argmax(1)
    ours = square(model, images, labels, eps=0.02, queries=150)
    assert 0 < (theirs != labels).sum() <= ours.success.sum() < len(images)


def test_boundary_comes_nearer_than_foolboxs():
    model, images, labels = make_case()
    starts = torch.stack([images[labels != label][0] for label in labels])
    peer = foolbox.attacks.BoundaryAttack(steps=300, spherical_step=0.2)
    theirs = peer.run(foolbox.PyTorchModel(model, (0, 1)), images, labels, starting_points=starts)
    ours = boundary(model, images, labels, queries=300, starts=starts)
    assert ours.distance.median() < (theirs - images).flatten(1).norm(dim=1).median()


def test_a_model_that_calls_view_gets_contiguous_images():
    model, images, labels = make_case()
    model[0].register_forward_hook(
        lambda _, __, output: output.view(len(output), -1).view_as(output)
    )
    images = images.contiguous(memory_format=torch.channels_last)
    assert square(model, images, labels, eps=0.5, queries=20).success.any()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("resnet18", "path of an .onnx file"),
        ("missing.onnx", "does not exist"),
        ([], "list"),
        (lambda x: ["cat"] * len(x), "must return numbers"),
        (lambda x: None, "must return"),
        (lambda x: x.mean((1, 2, 3)), "whole class numbers"),
        (lambda x: x.flatten(1)[:1], "for 6 images"),
        ([lambda x: x.flatten(1)[:, :4], lambda x: x.flatten(1)[:, :5]], "same classes"),
    ],
)
def test_a_bad_model_is_named(model, cause):
    with pytest.raises(pw.PatchwashError, match=cause):
        square(model, *make_case()[1:], eps=0.1, queries=5)
