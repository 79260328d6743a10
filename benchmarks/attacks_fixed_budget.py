"""The rows of attacks.py for gradient attacks inside a ball."""

import foolbox.attacks as fb
import numpy as np
from art.attacks import evasion
from peers import Contest

import patchwash as pw

NORMS = {"linf": np.inf, "l2": 2}


def _rows(name, case, steps, ours, foolbox=None, art=None):
    """`foolbox(norm)` and `art(norm, eps)` build the peers' attacks, or give None."""
    for norm, eps in case.eps.items():

        def run_ours(steps, norm=norm, eps=eps):
            return ours(case.model, case.images, case.labels, steps, eps=eps, norm=norm).images

        def run_foolbox(norm=norm, eps=eps):
            return foolbox(norm)(case.foolbox, case.images, case.labels, epsilons=eps)[1]

        def run_art(norm=norm, eps=eps):
            return art(NORMS[norm], eps).generate(case.images.numpy(), case.labels.numpy())

        peers = foolbox and run_foolbox, art and run_art
        yield Contest(f"{name}, {norm}", case, norm, steps, run_ours, *peers, eps=eps)


def _stepping(attack, **options):
    return lambda model, images, labels, steps, **budget: attack(
        model, images, labels, steps=steps, **budget, **options
    )


def _art_options(case):
    return {"batch_size": len(case.images) if case.small else 8}


def fgsm(case):
    yield from _rows(
        "FGSM",
        case,
        1,
        lambda model, images, labels, _, **budget: pw.attacks.fgsm(model, images, labels, **budget),
        lambda norm: fb.FGSM() if norm == "linf" else fb.FGM(),
        lambda norm, eps: evasion.FastGradientMethod(case.art, norm, eps, **_art_options(case)),
    )


def _art_pgd(case, steps, share, starts):
    return lambda norm, eps: evasion.ProjectedGradientDescent(
        case.art,
        norm,
        eps,
        share * eps,
        max_iter=steps,
        num_random_init=starts,
        verbose=False,
        **_art_options(case),
    )


def bim(case, steps=10):
    peers = {"linf": fb.LinfBasicIterativeAttack, "l2": fb.L2BasicIterativeAttack}
    yield from _rows(
        "BIM",
        case,
        steps,
        _stepping(pw.attacks.bim),
        lambda norm: peers[norm](rel_stepsize=2.5 / steps, steps=steps),
        _art_pgd(case, steps, 2.5 / steps, 0),
    )


def least_likely(case):
    yield from _rows("Least-likely class", case, 10, _stepping(pw.attacks.least_likely))


def pgd(case, steps=40):
    peers = {"linf": fb.LinfPGD, "l2": fb.L2PGD}
    yield from _rows(
        "PGD",
        case,
        steps,
        _stepping(pw.attacks.pgd),
        lambda norm: peers[norm](rel_stepsize=0.1, steps=steps),
        _art_pgd(case, steps, 0.1, 1),
    )


def apgd(case):
    """ART's DLR loss has no targeted form, so that row sets our three targets beside its own."""
    steps = 100 if case.small else 20
    for name, ours, theirs in (
        ("APGD-CE", _stepping(pw.attacks.apgd), "cross_entropy"),
        ("APGD-DLR", _stepping(_three_targets), "difference_logits_ratio"),
    ):

        def art(norm, eps, loss=theirs):
            return evasion.AutoProjectedGradientDescent(
                case.art,
                norm,
                eps,
                2 * eps,
                steps,
                nb_random_init=1,
                loss_type=loss,
                verbose=False,
                **_art_options(case),
            )

        yield from _rows(name, case, steps, ours, art=art)


def _three_targets(*given, steps, **budget):
    return pw.attacks.apgd(*given, steps=max(1, steps // 3), loss="dlr", classes=3, **budget)


ROWS = [fgsm, bim, least_likely, pgd, apgd]
