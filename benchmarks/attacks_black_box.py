"""The rows of attacks.py for attacks that only ask the model. The budget is queries per image."""

import contextlib
import sys

import foolbox
import numpy as np
import torch
from art.attacks import evasion
from common import photos
from peers import Contest, art_classifier

import patchwash as pw

_ART_POPULATION = 400  # fixed in its one-pixel attack


class OutOfQueries(Exception):
    pass


class Counter:
    """Counts the images that a model sees, and refuses to go past `limit`."""

    def __init__(self, model, limit):
        self.model, self.limit, self.seen = model, limit, 0

    def __enter__(self):
        # ART calls the layers of a Sequential itself, past a hook on the whole.
        first = next(each for each in self.model.modules() if isinstance(each, torch.nn.Conv2d))
        self.hook = first.register_forward_pre_hook(self.count)
        return self

    def __exit__(self, *_):
        self.hook.remove()

    def count(self, _, inputs):
        if self.seen + len(inputs[0]) > self.limit:
            raise OutOfQueries(f"a peer went past its {self.limit} queries")
        self.seen += len(inputs[0])


def counted(case, queries, attack):
    """A peer's run, held to the budget. What it really used goes to standard error."""
    case.art, case.foolbox  # noqa: B018  (built before the clock and the count start)

    def run():
        np.random.seed(0)
        with Counter(case.model, queries * len(case.images)) as counter, torch.no_grad():
            images = attack()
        print(f"a peer used {counter.seen / len(case.images):.0f} of {queries}", file=sys.stderr)
        return images

    return run


def ours(attack, case, **options):
    return lambda queries: (
        attack(case.model, case.images, case.labels, queries=queries, **options).images
    )


def queries_for(case):
    return 1000 if case.small else 120


def eps_for(case, norm):
    """So few queries break nothing on ResNet-18 within the gradient attacks' budgets."""
    return case.eps[norm] if case.small else {"linf": 8 / 255, "l2": 10}[norm]


def arrays(case):
    return case.images.numpy(), case.labels.numpy()


def square(case):
    queries = queries_for(case)
    for norm in ("linf", "l2"):
        eps = eps_for(case, norm)
        # ART asks three times in a step.
        peer = evasion.SquareAttack(
            case.art,
            np.inf if norm == "linf" else 2,
            max_iter=queries // 3 - 1,
            eps=eps,
            verbose=False,
        )
        art = counted(case, queries, lambda peer=peer: peer.generate(*arrays(case)))
        attack = ours(pw.attacks.square, case, eps=eps, norm=norm)
        yield Contest(f"Square, {norm}", case, norm, queries, attack, art=art, eps=eps)


def one_pixel(case):
    case, generations = (case.first(50), 4) if case.small else (case.first(1), 1)
    queries = (generations + 1) * (_ART_POPULATION + 1)
    # ART lowers the true class's output, which must be a probability for that to make sense.
    model = torch.nn.Sequential(case.model, torch.nn.Softmax(1))
    estimator = art_classifier(model, case.images)
    for pixels in (1, 5) if case.small else (5,):
        peer = evasion.PixelAttack(estimator, th=pixels, max_iter=generations)
        art = counted(case, queries, lambda peer=peer: peer.generate(*arrays(case)))
        attack = ours(pw.attacks.one_pixel, case, pixels=pixels)
        yield Contest(f"One pixel, {pixels}", case, "l0", queries, attack, art=art, eps=pixels)


def spsa(case, samples=32):
    """Neither peer has SPSA. Foolbox's PGD on Gaussian differences (NES) is its near twin."""
    case, queries, eps = case.first(40), queries_for(case), eps_for(case, "linf")
    estimating = foolbox.gradient_estimators.es_gradient_estimator(
        foolbox.attacks.LinfPGD, samples=samples, sigma=eps / 2, bounds=(0, 1), clip=True
    )
    peer = estimating(rel_stepsize=0.25, steps=queries // (samples + 1), random_start=False)

    def nes():  # one by one, since its estimate mixes up the losses of a batch
        pairs = zip(case.images.split(1), case.labels.split(1), strict=True)
        return torch.cat([peer.run(case.foolbox, *pair, epsilon=eps) for pair in pairs])

    attack = ours(pw.attacks.spsa, case, eps=eps)
    yield Contest("SPSA, linf", case, "linf", queries, attack, counted(case, queries, nes), eps=eps)


def bandits(case):
    for norm in ("linf", "l2"):
        eps = eps_for(case, norm)
        attack = ours(pw.attacks.bandits, case, eps=eps, norm=norm)
        yield Contest(f"Bandits, {norm}", case, norm, queries_for(case), attack, eps=eps)


def zoo(case):
    case, queries, coordinates = case.first(30), queries_for(case), 64 if case.small else 16
    peer = evasion.ZooAttack(
        case.art,
        learning_rate=0.1,
        max_iter=(queries - 2) // (2 * coordinates + 1),
        initial_const=100.0,
        abort_early=False,
        use_resize=False,  # it takes images to be channels-last
        use_importance=False,
        nb_parallel=coordinates,
        variable_h=0.01,
        verbose=False,
    )
    art = counted(case, queries, lambda: peer.generate(*arrays(case)))
    yield Contest("ZOO, l2", case, "l2", queries, ours(pw.attacks.zoo, case), art=art)


def boundary(case):
    case, queries = case.first(60), queries_for(case)

    def by_foolbox():
        blend = foolbox.attacks.LinearSearchBlendedUniformNoiseAttack(directions=20, steps=20)
        with Counter(case.model, np.inf) as counter:
            starts = blend.run(case.foolbox, case.images, case.labels)
        found = case.model(starts).argmax(1) != case.labels  # it refuses to go on without
        left = queries - 2 - counter.seen / len(starts)
        # Its default steps suit 25,000 queries, and adapt too slowly for these.
        walk = foolbox.attacks.BoundaryAttack(None, int(left / 1.1), spherical_step=0.2)
        starts[found] = walk.run(
            case.foolbox, case.images[found], case.labels[found], starting_points=starts[found]
        )
        return starts

    def by_art():
        """Its queries per step vary, so it is stopped when an image's run out."""
        results = []
        for image, label in zip(*arrays(case), strict=True):
            peer = evasion.BoundaryAttack(
                case.art, targeted=False, epsilon=0.1, sample_size=5, verbose=False
            )
            peer.delta = np.float32(0.1)  # with a Python float, NumPy 2 makes its images double
            with contextlib.suppress(OutOfQueries), Counter(case.model, queries - 5):
                peer.generate(image[None], label[None])
            results.append(image if peer.curr_adv is None else peer.curr_adv)
        return np.stack(results)

    peers = (counted(case, queries, peer) for peer in (by_foolbox, by_art))
    yield Contest("Boundary, l2", case, "l2", queries, ours(pw.attacks.boundary, case), *peers)


def substitute(case):
    seeds = None if case.small else photos(16, "photos-train")[0]
    for norm in ("linf", "l2"):
        eps = eps_for(case, norm)
        attack = ours(pw.attacks.substitute, case, eps=eps, norm=norm, seed_images=seeds)
        yield Contest(f"Substitute, {norm}", case, norm, 30, attack, eps=eps)


def transfer(case, steps=10):
    """The budget is steps on the source: a substitute, or a ResNet-18 of another recipe."""
    if case.small:
        source = pw.attacks.train_substitute(case.model, case.images, queries=3000)
    else:
        source = pw.load_classifier("timm/resnet18.a1_in1k")
    on_source = type(case)(case.name, source, case.images, case.labels, case.eps)
    for norm, kind in (("linf", foolbox.attacks.LinfPGD), ("l2", foolbox.attacks.L2PGD)):
        eps = eps_for(case, norm)
        first = kind(rel_stepsize=2.5 / steps, steps=steps)
        second = evasion.ProjectedGradientDescent(
            on_source.art,
            np.inf if norm == "linf" else 2,
            eps,
            2.5 * eps / steps,
            max_iter=steps,
            verbose=False,
        )
        yield Contest(
            f"Transfer, {norm}",
            case,
            norm,
            steps,
            lambda steps, eps=eps, norm=norm: (
                pw.attacks.transfer(
                    case.model,
                    case.images,
                    case.labels,
                    source=source,
                    eps=eps,
                    norm=norm,
                    steps=steps,
                ).images
            ),
            lambda peer=first, eps=eps: peer.run(
                on_source.foolbox, case.images, case.labels, epsilon=eps
            ),
            lambda peer=second: peer.generate(*arrays(case)),
            eps,
        )


ROWS = [square, one_pixel, spsa, bandits, zoo, boundary, substitute, transfer]
