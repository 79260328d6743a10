"""What every attack promises."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import patchwash as pw
from patchwash.attacks import Camera, GradientError, Pose

SIDE, EPS = 6, 0.25
STILL = Pose(shift=0)


def lavan(model, images, labels, budget=1, **options):
    options.setdefault("steps", 12)
    return pw.attacks.lavan(model, images, labels, patch_size=SIDE * budget, **options)


def lavan_through_a_camera(model, images, labels, **options):
    return lavan(model, images, labels, camera=Camera(), **options)


def universal_patch(model, images, labels, budget=1, **options):
    options = {"steps": 12, "batch_size": 4, "pose": Pose(), **options}
    return pw.attacks.universal_patch(model, images, labels, patch_size=SIDE * budget, **options)


def patch_search(model, images, labels, budget=1, **options):
    options.setdefault("queries", 30)
    return pw.attacks.patch_search(model, images, labels, patch_size=SIDE * budget, **options)


def paste_patch(model, images, labels, budget=1, **options):
    patch = torch.rand(3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    outline = torch.full((SIDE, SIDE), float(budget))
    return pw.attacks.paste_patch(
        model, images, labels, patch, outline=outline, pose=Pose(), **options
    )


def eot_image(model, images, labels, budget=1, **options):
    options = {"steps": 6, "samples": 1, **options}
    return pw.attacks.eot_image(model, images, labels, eps=EPS * budget, **options)


def whole_image(name, size=None, **fixed):
    """`size` is the budget's keyword and value, if the attack has one."""

    def attack(model, images, labels, budget=1, **options):
        if name == "least_likely" and options.pop("target", None) is not None:
            pytest.skip("it chooses its own target")
        if name == "transfer":
            options["source"] = SOURCES[images.shape[1] == 1]
        options |= {size[0]: size[1] * budget} if size else {}
        return getattr(pw.attacks, name)(model, images, labels, **fixed | options)

    attack.__name__ = "-".join([name, *(v for v in fixed.values() if isinstance(v, str))])
    attack.norm, attack.size = fixed.get("norm", "l0" if name == "one_pixel" else "linf"), size
    return attack


LINF, L2 = ("eps", EPS), ("eps", 4 * EPS)
FROM_THE_IMAGE = [
    whole_image("fgsm", LINF),
    whole_image("bim", L2, norm="l2", steps=5),
    whole_image("least_likely", LINF, steps=5),
]
FROM_NOISE = [
    whole_image("pgd", LINF, steps=5, restarts=2),
    whole_image("pgd", L2, norm="l2", steps=5),
    whole_image("apgd", LINF, steps=6),
    whole_image("apgd", L2, norm="l2", loss="dlr", steps=6),
    whole_image("universal_perturbation", LINF, steps=6, batch_size=4),
]
SMALLEST = [
    whole_image("lbfgs", steps=10),
    whole_image("jsma", steps=10),
    whole_image("deepfool", steps=10),
    *(
        whole_image(name, norm=norm, steps=10)
        for name in ("fmn", "carlini_wagner")
        for norm in ("l2", "linf", "l0")
    ),
]
BY_SCORES = [
    whole_image("square", LINF, queries=30),
    whole_image("square", L2, norm="l2", queries=30),
    whole_image("spsa", LINF, queries=30),
    whole_image("bandits", LINF, queries=30),
    whole_image("one_pixel", ("pixels", 2), queries=30),
]
BY_LABELS = [
    whole_image("substitute", LINF, queries=4, steps=3),
    whole_image("transfer", LINF, steps=3),
]
ZOO, BOUNDARY = whole_image("zoo", queries=30), whole_image("boundary", queries=30)
IN_A_BALL = [*FROM_THE_IMAGE, *FROM_NOISE, *BY_SCORES, *BY_LABELS]
PHYSICAL = [lavan, lavan_through_a_camera, universal_patch, eot_image, patch_search, paste_patch]
ALL = [*PHYSICAL, *IN_A_BALL, *SMALLEST, ZOO, BOUNDARY]
every_attack = pytest.mark.parametrize("attack", ALL)
every_gradient_attack = pytest.mark.parametrize(
    "attack", [*PHYSICAL[:4], *FROM_THE_IMAGE, *FROM_NOISE, *SMALLEST]
)


def every_attack_but(*others):
    return pytest.mark.parametrize("attack", [each for each in ALL if each not in others])


def make_case(channels=3, size=(16, 16), classes=4, count=6):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(channels, 6, 3, 2, 1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(96, classes),
    )
    images = torch.randint(256, (count, channels, *size)) / 255
    with torch.no_grad():  # or every image would get the same class
        model[-1].bias -= copy.deepcopy(model).eval()(images).mean(0)
    return model, images, answers(model, images)


def answers(model, images):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(images).argmax(1)


SOURCES = make_case()[0], make_case(channels=1, classes=2)[0]


def snapshot(model):
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [
            (p.requires_grad, None if p.grad is None else p.grad.tolist())
            for p in model.parameters()
        ],
        [module.training for module in model.modules()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


@every_attack
@pytest.mark.parametrize("crash", [False, True])
def test_model_and_random_state_are_left_as_they_were(attack, crash):
    model, images, labels = make_case()
    model(images).sum().backward()
    model[1].eval()
    model[0].bias.requires_grad_(False)

    def hook(module, inputs):
        assert not module.training
        torch.rand(1), random.random(), np.random.rand()
        if crash:
            raise KeyboardInterrupt

    model[3].register_forward_pre_hook(hook)
    before, original = snapshot(model), images.clone()
    if crash:
        with pytest.raises(KeyboardInterrupt):
            attack(model, images, labels)
    else:
        attack(model, images, labels)
    assert snapshot(model) == before
    assert torch.equal(images, original)


@pytest.mark.parametrize("attack", [lavan, universal_patch, patch_search, paste_patch, eot_image])
def test_the_result_is_inside_its_budget(attack):
    model, images, labels = make_case()
    result = attack(model, images, labels)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    change = (result.images - images).abs()
    assert change.any()
    if attack is eot_image:
        assert change.max() <= EPS
        assert torch.equal(result.distance, change.amax((1, 2, 3)))
    else:
        assert not change[(result.mask == 0).expand_as(change)].any()
        assert result.mask.sum((1, 2, 3)).tolist() == [SIDE * SIDE] * len(images)
        assert result.distance.tolist() == [SIDE * SIDE / 256] * len(images)


@pytest.mark.parametrize("attack", IN_A_BALL)
@pytest.mark.parametrize("eight_bit", [False, True])
def test_the_result_is_inside_its_ball(attack, eight_bit):
    model, images, labels = make_case()
    result = attack(model, images, labels, eight_bit=eight_bit)
    change = result.images - images
    sizes = {
        "linf": change.abs().amax((1, 2, 3)),
        "l2": change.flatten(1).norm(dim=1),
        "l0": change.any(1).sum((1, 2)).float(),
    }[attack.norm]
    assert 0 <= result.images.min() <= result.images.max() <= 1
    assert 0 < sizes.max() <= attack.size[1]
    assert torch.allclose(result.distance, sizes)
    assert not eight_bit or torch.equal(result.images, (result.images * 255).round() / 255)


@every_attack_but(*SMALLEST, ZOO, BOUNDARY)
def test_a_budget_of_zero_changes_nothing(attack):
    model, images, labels = make_case()
    result = attack(model, images, labels, budget=0)
    assert torch.equal(result.images, images)
    assert not result.success.any()


@every_attack
@pytest.mark.parametrize("target", [None, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_success_is_the_real_models_verdict_in_its_own_precision(attack, target, dtype):
    model, images, labels = make_case()
    model, images = model.to(dtype), images.to(dtype)
    result = attack(model, images, labels, target=target)
    found = answers(model, result.images)
    assert result.images.dtype == dtype
    assert torch.equal(result.success, found != labels if target is None else found == target)
    assert result.queries.shape == result.distance.shape == labels.shape


@every_attack
def test_a_seed_fixes_the_result(attack):
    model, images, labels = make_case()
    first, again, other = (attack(model, images, labels, seed=seed).images for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert torch.equal(first, other) == (attack in [*FROM_THE_IMAGE, *SMALLEST])


@every_attack
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_makes_no_difference(attack, mode):
    model, images, labels = make_case(channels=1, size=(12, 21), classes=2)
    expected = attack(model, images, labels)
    with mode():
        result = attack(model, images.clone(), labels.clone())
    assert result.images.shape == images.shape
    assert torch.equal(result.images, expected.images)


class Before(nn.Module):
    def __init__(self, change, model):
        super().__init__()
        self.change, self.model = change, model

    def forward(self, images):
        return self.model(self.change(images))


@every_gradient_attack
@pytest.mark.parametrize(
    "change",
    [torch.detach, lambda x: (x * 255).round() / 255, lambda x: x + (x * 0).sqrt()],
    ids=["missing", "zero", "NaN"],
)
def test_a_useless_gradient_is_an_error_and_not_robustness(attack, change):
    model, images, labels = make_case()
    model[-1].bias.data[0] += 100
    with pytest.raises(GradientError, match="no sign of robustness") as error:
        attack(Before(change, model), images, torch.zeros_like(labels))
    assert error.value.result.inconclusive.all()


@pytest.mark.parametrize("term", [{"tv_weight": 1}, {"stealth": 1, "defense": pw.Cleaner("lgs")}])
def test_other_loss_terms_do_not_cover_for_a_useless_gradient(term):
    model, images, labels = make_case()
    model[-1].bias.data[0] += 100
    with pytest.raises(GradientError):
        lavan(Before(torch.round, model), images, torch.zeros_like(labels), **term)


@every_attack
def test_a_model_that_works_in_place_changes_nothing(attack):
    model, images, labels = make_case()
    model[0].bias.data += 0.5 * model[0].weight.sum((1, 2, 3))
    in_place, plain = Before(lambda x: x.sub_(0.5), model), Before(lambda x: x - 0.5, model)
    assert torch.equal(
        attack(in_place, images, labels).images, attack(plain, images, labels).images
    )


@every_attack
def test_nan_answers_are_neither_success_nor_robustness(attack):
    model, images, labels = make_case()
    with pytest.raises(GradientError) as error:
        attack(Before(lambda x: x * torch.nan, model), images, labels)
    assert not error.value.result.success.any()


@every_attack_but(*BY_LABELS, BOUNDARY)
def test_probabilities_are_reported_and_attacked_all_the_same(attack):
    model, images, labels = make_case()
    expected = attack(model, images, labels).success
    with pytest.warns(UserWarning, match="probabilities"):
        result = attack(nn.Sequential(model, nn.Softmax(1)), images, labels)
    assert result.success.sum() >= expected.sum() - 1


def linear_case(reachable):
    """Two classes, where only `reachable` times the best possible change flips the answer."""
    torch.manual_seed(0)
    weight = torch.randn(3, 12, 12).sign() * (0.5 + torch.rand(3, 12, 12))
    images = torch.full((1, 3, 12, 12), 0.5)
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 2))
    model[1].weight.data = torch.stack([torch.zeros(432), weight.flatten()])
    model[1].bias.data = torch.stack([reachable(weight), -0.5 * weight.sum()])
    return model, images, torch.tensor([0])


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (lavan, {"steps": 40}),
        (universal_patch, {"steps": 40}),
        (patch_search, {"queries": 4000}),
        (eot_image, {"steps": 40, "camera": None, "lab_weight": 0}),
    ],
)
@pytest.mark.parametrize("share", [0.98, 1.02])
def test_the_known_optimum_of_a_linear_model_is_reached_and_not_passed(attack, options, share):
    def best(weight):
        return (
            EPS * weight.abs().sum() if attack is eot_image else weight[:, 3:9, 3:9].abs().sum() / 2
        )

    model, images, labels = linear_case(lambda weight: share * best(weight))
    assert attack(model, images, labels, pose=STILL, **options).success.item() == (share < 1)


@pytest.mark.parametrize("name", ["fgsm", "bim", "least_likely", "pgd", "apgd"])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("share", [0.99, 1.01])
def test_a_ball_is_searched_to_its_linear_optimum(name, norm, dual, share):
    model, images, labels = linear_case(lambda weight: share * EPS * weight.norm(dual))
    result = getattr(pw.attacks, name)(model, images, labels, eps=EPS, norm=norm)
    assert result.success.item() == (share < 1)


@pytest.mark.parametrize("attack", [*FROM_THE_IMAGE, *FROM_NOISE, *SMALLEST])
def test_bpda_and_eot_get_through_a_defence(attack):
    class Blocking(nn.Module):
        def forward(self, images):
            return (images * 255).round() / 255

    class Noisy(nn.Module):
        """The answer is steady, but one draw's gradient is mostly noise."""

        def forward(self, images):
            return images + 4 * torch.randn_like(images) * (images - images.detach())

    model, images, labels = linear_case(lambda weight: 0.3 * weight.norm())
    images, labels = images.expand(4, -1, -1, -1), labels.expand(4)
    assert attack(model, images, labels, defense=Blocking()).success.all()
    assert attack(nn.Sequential(Noisy(), model), images, labels, eot_samples=64).success.all()


def test_an_images_chances_do_not_depend_on_its_batch():
    model, image, label = linear_case(lambda weight: 0.49 * weight[:, 3:9, 3:9].abs().sum())
    company = torch.rand(30, 3, 12, 12)
    images, labels = torch.cat([image, company]), torch.cat([label, answers(model, company)])
    alone = lavan(model, image, label, steps=40, pose=STILL)
    together = lavan(model, images, labels, steps=40, pose=STILL)
    assert alone.success[0] and together.success[0]
    assert alone.queries[0] == together.queries[0]


def test_the_best_iterate_is_kept():
    class Ridge(nn.Module):
        """Nearest to being fooled at a mean of 0.52; every step this large overshoots it."""

        def forward(self, images):
            miss = (images.mean((1, 2, 3)) - 0.52).abs()
            return torch.stack([miss + 1, -miss], 1)

    images = torch.full((1, 3, SIDE, SIDE), 0.5)
    result = lavan(Ridge(), images, [0], steps=2, step_size=0.4)
    assert result.images.mean() == pytest.approx(0.5, abs=0.01)


@every_attack
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, y: (x * 255, y), "0..255"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), "channels-last"),
        (lambda x, y: (x, y[:2]), "one for each"),
        (lambda x, y: (x, y + 7), "classes 0..3"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
    ],
)
def test_bad_input_is_named(attack, spoil, cause):
    model, images, labels = make_case()
    with pytest.raises(pw.PatchwashError, match=cause):
        attack(model, *spoil(images, labels))
