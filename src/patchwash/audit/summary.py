"""From records to the figures of report.json."""

from dataclasses import asdict
from statistics import fmean

from patchwash.audit.checks import inconclusive_images, run_checks
from patchwash.audit.intervals import share, student
from patchwash.audit.records import Record
from patchwash.audit.report import STAMP, Json
from patchwash.audit.trials import Trial, Trials
from patchwash.audit.verdict import judge
from patchwash.data.labelled import LabelledImages

_GALLERY_ATTACKS = 3


def summarise(
    settings: Json,
    everything: list[Trials],
    studies: dict[str, Json],
    images: LabelledImages,
    class_names: list[str] | None,
) -> Json:
    defenses = {}
    for trials in everything:
        summary = _summarise_defense(trials, settings)
        summary["gallery"] = _gallery(trials, images, class_names)
        defenses[trials.defense.name] = summary
    count = settings["images"]
    return {
        **STAMP,
        "settings": settings,
        "verdict": judge(settings, defenses) + [s["finding"] for s in studies.values()],
        "defenses": defenses,
        "studies": studies,
        "images": {"names": images.names[:count], "labels": images.labels[:count]},
    }


def _summarise_defense(trials: Trials, settings: Json) -> Json:
    count = settings["images"]
    scored = [trial for trial in trials.by_name.values() if trial.attack.family != "budget"]
    broken_by: list[str | None] = [None] * count
    # The curve's attacks count too, up to the audited budget.
    for trial in (*scored, *(t for t in trials.of("budget") if t.attack.reach == 0)):
        for record in trial.records:
            if not record.correct and broken_by[record.image] is None:
                broken_by[record.image] = trial.attack.name
    inconclusive = {image for image in inconclusive_images(trials) if broken_by[image] is None}
    for image in inconclusive:
        broken_by[image] = "inconclusive"
    clean = [record for trial in trials.of("clean") for record in trial.records]
    unaware = trials.broken("clean", "control", "transfer")
    # Images that trained the universal patch never met it.
    met_all = min(len(trial.records) for trial in trials.of("control", "transfer"))
    first = scored[0].records
    return {
        "clean_accuracy": share(record.correct for record in clean),
        "clean_untouched": share(None if r.masked is None else r.masked == 0 for r in clean),
        "unaware_accuracy": share(image not in unaware for image in range(met_all)),
        "worst_case_accuracy": share(name is None for name in broken_by),
        "certified_accuracy": share(trials.certified),
        "inconclusive_images": len(inconclusive),
        "seconds_per_image": _time([r.seconds for r in first if r.seconds is not None]),
        "attacks": {t.attack.name: _summarise_trial(t, trials, settings) for t in scored},
        "budget_curve": [
            {
                "budget": trial.attack.budget,
                "accuracy": share(r.correct and not r.inconclusive for r in trial.records),
            }
            for trial in trials.of("budget")
            if trial.records and trial.attack.budget
        ],
        "checks": [asdict(check) for check in run_checks(trials, count)],
        "broken_by": broken_by,
        "broken_unaware": sorted(image for image in unaware if image < met_all),
        "notes": trials.notes,
    }


def _summarise_trial(trial: Trial, trials: Trials, settings: Json) -> Json:
    records, k, family = trial.records, settings["top_k"], trial.attack.family
    aimed = [record.target_rank for record in records if record.target_rank is not None]
    summary = {
        "family": family,
        "tried": len(records),
        "broken": sum(not record.correct for record in records),
        "inconclusive": sum(record.inconclusive for record in records),
        "accuracy": None,
        "accuracy_top_k": None,
        "targeted_success": share(rank == 0 for rank in aimed),
        "targeted_success_top_k": share(rank < k for rank in aimed),
        "true_mask_accuracy": share(record.correct for record in trial.ceiling),
        "patch_found": share(record.found for record in records),
        "mask_precision": share(record.precision for record in records),
    }
    right_when_clean = settings["images"] - len(trials.broken("clean"))
    if family in ("clean", "control", "transfer", "aware"):
        summary["accuracy"] = share(record.correct for record in records)
        summary["accuracy_top_k"] = share(record.rank < k for record in records)
    elif len(records) == right_when_clean and not summary["inconclusive"]:
        standing = {record.image for record in records if record.correct}
        summary["accuracy"] = share(image in standing for image in range(settings["images"]))
    return summary


def _time(seconds: list[float]) -> Json:
    # The first pass warms up.
    seconds = seconds[1:] if len(seconds) > 2 else seconds
    low, high = student(seconds) if len(seconds) > 1 else (seconds[0], seconds[0])
    return {"value": fmean(seconds), "interval": (max(low, 0), high), "n": len(seconds)}


def _gallery(trials: Trials, images: LabelledImages, class_names: list[str] | None) -> list[Json]:
    def name_of(index: int) -> str:
        if index < 0:
            return "nothing (NaN)"
        return class_names[index].split(",")[0] if class_names else f"class {index}"

    def entry(trial: Trial, record: Record) -> Json:
        return {
            "attack": trial.attack.name,
            "image": images.names[record.image],
            "label": name_of(images.labels[record.image]),
            "prediction": name_of(record.prediction),
            "correct": record.correct,
            "pictures": record.pictures,
        }

    # One attack of each family, and of that the first that was illustrated.
    chosen: dict[str, Trial] = {}
    for trial in trials.by_name.values():
        if any(record.pictures for record in trial.records):
            chosen.setdefault(trial.attack.family, trial)
    shown = list(chosen.values())[:_GALLERY_ATTACKS]
    return [entry(trial, record) for trial in shown for record in trial.records if record.pictures]
