"""Certified accuracy against the radius, beside what the attacks left."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import Tensor, nn

from patchwash import certify
from patchwash.attacks.batch import Batch, read_batch
from patchwash.attacks.named_defense import NO_DEFENSE
from patchwash.attacks.victim import Victim
from patchwash.audit.intervals import share
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.study import Line, Plot, Study
from patchwash.audit.trials import Trials
from patchwash.certify.noise_radius import Majority, as_pixel_dp
from patchwash.data.digest import digest, seed_from
from patchwash.errors import PatchwashError, check_choice
from patchwash.spelling import usual_spelling

#: For rising radii, whether each image of a batch is certified at each.
Certifier = Callable[[Batch, Sequence[float]], list[list[bool]]]

_SECONDS = 10  # for each image and radius that needs the solver
_METHODS = {
    "ibp": ("linf", "Interval bounds."),
    "exact": ("linf", f"Exact verification. An image undecided after {_SECONDS} s is uncertified."),
    "lipschitz": ("l2", "Lipschitz bounds."),
    "pixel-dp": (
        "l2",
        "PixelDP, from 1,000 draws and with 99.9% confidence for each image. Attacks on such a "
        "model are judged by the prediction that it certifies: the majority of up to 1,024 draws.",
    ),
}
_CHUNK = 32


def plan_certificates(
    campaign: NormCampaign, everything: list[Trials], method: str
) -> Callable[[], Study]:
    """Call it before the attacks, since it changes how those on a PixelDP model are judged."""
    method = usual_spelling(method)
    check_choice("certificate", method, _METHODS)
    if campaign.norm != (norm := _METHODS[method][0]):
        raise PatchwashError(f"{method} certifies against the threat {norm}, not {campaign.norm}")
    able: list[tuple[Trials, Certifier]] = []
    refusals: dict[str, str] = {}
    for trials in everything:
        try:
            able.append((trials, _prepare(method, trials, campaign)))
        except PatchwashError as error:
            refusals[trials.defense.name] = str(error)
    if not able:
        raise PatchwashError(next(iter(refusals.values())))
    return partial(_study, campaign, method, able, refusals)


def _prepare(method: str, trials: Trials, campaign: NormCampaign) -> Certifier:
    victim, sample = trials.defense.victim, campaign.first(1)
    if victim.defense is not None or isinstance(trials.defense.module, certify.PatchCleanser):
        raise PatchwashError(f"{method} certifies a plain classifier, not one behind a defence")
    (model,) = victim.models
    if method == "lipschitz":
        bounds = certify.lipschitz(model, sample.images)
        return _by_radius(lambda batch: bounds.on(batch.images, batch.labels).radius)
    if method == "pixel-dp":
        certify.pixel_dp(model, sample.images, draws=1)
        _judge_by_majority(trials, model)

        def radius(batch: Batch) -> Tensor:
            seed = seed_from(campaign.seed, batch.images)  # each chunk its own noise
            return certify.pixel_dp(model, batch.images, batch.labels, seed=seed).radius

        return _by_radius(radius)
    prove = partial(certify.exact, timeout=_SECONDS) if method == "exact" else certify.ibp
    prove(model, sample.images[:0], sample.labels[:0], 0)
    return _by_budget(partial(prove, model))


def _judge_by_majority(trials: Trials, model: nn.Module) -> None:
    """A few draws may lose a certified image by chance, and an attack would stop at that."""
    victim = Victim(model).standing_in_for(Majority(as_pixel_dp(model)))
    victim.eot_samples = 4  # each is several draws already
    trials.defense = replace(trials.defense, victim=victim)
    trials.key = digest(trials.key, "majority")


def _by_radius(measure: Callable[[Batch], Tensor]) -> Certifier:
    def certifier(batch: Batch, radii: Sequence[float]) -> list[list[bool]]:
        reach = measure(batch)
        return [(reach > radius).tolist() for radius in radii]

    return certifier


def _by_budget(prove: Callable[[Tensor, Tensor, float], certify.Certificate]) -> Certifier:
    def certifier(batch: Batch, radii: Sequence[float]) -> list[list[bool]]:
        left, found = batch.rows(), []
        for radius in radii:
            left = left[prove(batch.images[left], batch.labels[left], radius).certified]
            found.append((left.bincount(minlength=len(batch)) > 0).tolist())
        return found

    return certifier


def _certify(
    campaign: NormCampaign, trials: Trials, run: Certifier, radii: list[float], among: range
) -> dict[float, list[bool]]:
    found: dict[float, list[bool]] = {radius: [] for radius in radii}
    for first in among[::_CHUNK]:
        campaign.report_progress(first, campaign.count, f"Certifying {trials.defense.name}")
        chunk = read_batch(campaign.images, range(first, among.stop)[:_CHUNK], campaign.device)
        columns = trials.remember(("certificate", radii), chunk, partial(run, chunk, radii))
        for radius, column in zip(radii, columns, strict=True):
            found[radius] += column
    return found


def _attacked(trials: Trials, studied: int) -> dict[float, list[bool]]:
    """Whether each studied image stood, at each budget."""
    curve = {0.0: trials.of("clean")[0]}
    curve |= {t.attack.budget: t for t in trials.of("budget") if t.attack.budget and t.records}
    return {size: [r.correct for r in trial.records[:studied]] for size, trial in curve.items()}


def _study(
    campaign: NormCampaign,
    method: str,
    able: list[tuple[Trials, Certifier]],
    refusals: dict[str, str],
) -> Study:
    studied, eps = min(campaign.preset.studied, campaign.count), campaign.eps
    lines, rows, figures, broken = [], [], [], 0
    for trials, certifier in able:
        name, attacked = trials.defense.name, _attacked(trials, studied)
        radii = sorted({*attacked, eps})
        trials.key = digest(trials.key, method)  # a resumed run may ask for another method
        certified = _certify(campaign, trials, certifier, radii, range(studied))
        rest = _certify(campaign, trials, certifier, [eps], range(studied, campaign.count))
        trials.certified = certified[eps] + rest[eps]
        behind = "without a defence" if name == NO_DEFENSE else f"with {name}"
        figures.append(f"{fmean(trials.certified):.0%} {behind}")
        for kind, curve in (("attacked", attacked), ("certified", certified)):
            shares = [fmean(each) for each in curve.values()]
            lines.append(Line(f"{name}, {kind}", list(curve), shares, dashed=kind == "certified"))
        for radius, stood in attacked.items():
            fell = sum(c and not s for c, s in zip(certified[radius], stood, strict=True))
            rows.append([name, f"{radius:.3g}", share(certified[radius]), share(stood), fell])
            broken += fell
    campaign.report_progress(campaign.count, campaign.count, "Certified")
    finding = f"Certified accuracy by {method} is {', '.join(figures)}."
    if broken:
        finding += f" Do not trust it: attacks broke {broken} of the curve's certificates."
    if refusals:
        finding += f" It cannot certify {', '.join(refusals)}."
    reasons = "".join(f" No certificate for {name}: {why}." for name, why in refusals.items())
    return Study(
        "Certificates",
        finding,
        f"{_METHODS[method][1]} The true robust accuracy lies between the two curves, which are "
        f"of the first {studied} images.{reasons}",
        ["Defence", "Radius", "Certified", "Attacked", "Certified, yet broken"],
        rows,
        [Plot("Radius", "Accuracy", lines)],
    )
