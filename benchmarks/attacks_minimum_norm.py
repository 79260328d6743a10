"""The rows of attacks.py for the smallest change, and for universal perturbations.

Foolbox's step sizes are the best of a few, tried on training images. Slow peers get fewer images.
"""

from dataclasses import replace

import foolbox.attacks as fb
import numpy as np
import torch
from art.attacks import evasion
from peers import Contest

from patchwash.attacks import box_lbfgs, carlini, deep_fool, fast_minimum_norm, saliency, universal


def _row(name, case, norm, steps, ours, foolbox=None, art=None, target=None, **options):
    """`foolbox` and `art` are the peers' attacks, ready to run."""
    model, images, labels = case.model, case.images, case.labels
    classes = (labels if target is None else target).cpu().numpy()
    torch.autograd.grad(x := torch.ones(1, requires_grad=True), x, x.detach())  # loads a library
    yield Contest(
        name,
        case,
        norm,
        steps,
        lambda steps: ours(model, images, labels, steps=steps, target=target, **options).images,
        foolbox and (lambda: foolbox.run(case.foolbox, images, labels)),
        art and (lambda: art.generate(images.numpy(), classes)),
        target=target,
    )


def _in_norm(attack, norm):
    return lambda *arguments, **options: attack(*arguments, norm=norm, **options)


def _art(attack, case, **options):
    return attack(case.art, **{"batch_size": len(case.images), "verbose": False, **options})


def lbfgs(case):
    yield from _row("L-BFGS, l2", case, "l2", 100 if case.small else 30, box_lbfgs.lbfgs)


def deepfool(case):
    # ART takes the gradient of every class that any image of a batch ranks high.
    size = len(case.images) if case.small else 1
    art = _art(evasion.DeepFool, case, max_iter=50, epsilon=0.02, batch_size=size)
    ours = deep_fool.deepfool
    yield from _row("DeepFool, l2", case, "l2", 50, ours, fb.L2DeepFoolAttack(), art)
    yield from _row(
        "DeepFool, linf", case, "linf", 50, _in_norm(ours, "linf"), fb.LinfDeepFoolAttack()
    )


def carlini_wagner_l2(case):
    """ART's iterations cost two gradients and a line search each, so it gets fewer."""
    rounds, each, rate, c = (5, 100, 0.1, 1) if case.small else (3, 25, 0.001, 0.1)
    foolbox = fb.L2CarliniWagnerAttack(rounds, each, rate, initial_const=c)
    settings = {"binary_search_steps": rounds, "max_iter": each // 5, "initial_const": c}
    art = _art(evasion.CarliniL2Method, case, learning_rate=0.1, **settings)
    yield from _row(
        "Carlini-Wagner, l2", case, "l2", rounds * each, carlini.carlini_wagner, foolbox, art
    )


def carlini_wagner_linf(case):
    """ART attacks one image at a time, and stops at a distance of 1/256."""
    case = case.first(10 if case.small else 1)
    settings = {"max_iter": 50, "learning_rate": 0.05, "initial_const": 1, "largest_const": 20}
    if not case.small:
        settings = {"max_iter": 10, "learning_rate": 0.001, "initial_const": 1, "largest_const": 2}
    art = _art(evasion.CarliniLInfMethod, case, const_factor=4.0, **settings)
    ours = _in_norm(carlini.carlini_wagner, "linf")
    yield from _row("Carlini-Wagner, linf", case, "linf", 100 if case.small else 30, ours, art=art)


def carlini_wagner_l0(case):
    """ART freezes one value a round, for as many rounds as there are channels plus one."""
    case = case.first(50 if case.small else 1)
    rounds, each, c = (5, 10, 1.0) if case.small else (2, 5, 0.1)
    settings = {"binary_search_steps": rounds, "max_iter": each, "initial_const": c}
    art = _art(evasion.CarliniL0Method, case, learning_rate=0.1, **settings)
    steps = rounds * each * (case.images.shape[1] + 1)
    yield from _row(
        "Carlini-Wagner, l0", case, "l0", steps, _in_norm(carlini.carlini_wagner, "l0"), art=art
    )


def jsma(case):
    """ART needs a target, so both aim at the runner-up."""
    case = case.first(50 if case.small else 1)
    with torch.no_grad():
        target = case.model(case.images).topk(2).indices[:, 1]
    theta, values = (0.3, 400) if case.small else (1.0, 300)
    art = _art(evasion.SaliencyMapMethod, case, theta=theta, gamma=values / case.images[0].numel())
    yield from _row("JSMA, l0, targeted", case, "l0", 100, saliency.jsma, art=art, target=target)


def fmn(case):
    steps = 100 if case.small else 40
    for norm, peer, size in [
        ("l2", fb.L2FMNAttack, 0.1 if case.small else 0.03),
        ("linf", fb.LInfFMNAttack, 10 if case.small else 1),
        ("l0", fb.L0FMNAttack, 20 if case.small else 100),
    ]:
        ours = _in_norm(fast_minimum_norm.fmn, norm)
        yield from _row(
            f"FMN, {norm}", case, norm, steps, ours, peer(steps=steps, max_stepsize=size)
        )


def universal_perturbation(case):
    """Trained on half of the images, in as many visits, and judged on the other half."""
    half, eps, passes = len(case.images) // 2, *((0.2, 2) if case.small else (10 / 255, 1))
    if not half:
        return
    training = case.images[:half], case.labels[:half]
    unseen = replace(case, images=case.images[half:], labels=case.labels[half:])
    inner = {"max_iter": 50, "epsilon": 0.02, "verbose": False}
    settings = {"attacker_params": inner, "delta": 0.0, "max_iter": passes, "eps": eps}
    art = _art(evasion.UniversalPerturbation, case, norm=np.inf, **settings)

    def run_ours(steps):
        options = {"eps": eps, "steps": steps, "batch_size": min(half, 16), "held_out": 0}
        change = universal.universal_perturbation(case.model, *training, **options).perturbation
        return (unseen.images + change).clamp(0, 1)

    def run_art():
        art.generate(*(each.numpy() for each in training))
        return (unseen.images + torch.as_tensor(art.noise)).clamp(0, 1)

    # One of ART's visits takes the gradients of ten classes, at least once.
    steps = 10 * passes * half // min(half, 16)
    yield Contest("Universal, linf", unseen, "linf", steps, run_ours, art=run_art, eps=eps)


ROWS = [
    lbfgs,
    deepfool,
    carlini_wagner_l2,
    carlini_wagner_linf,
    carlini_wagner_l0,
    jsma,
    fmn,
    universal_perturbation,
]
