"""The audit's entry point: refuse what does not apply, and pass the rest on."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from torch import nn

from patchwash.audit.classifiers import audit_classifier
from patchwash.audit.defenses import Defenses
from patchwash.audit.parts import OnPrepared
from patchwash.audit.presets import PRESETS
from patchwash.audit.report import Report
from patchwash.audit.request import Progress, Request
from patchwash.audit.studies import Extras
from patchwash.data.journal import Journal
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.models.detectors.detector import library_of
from patchwash.models.fit import Data
from patchwash.threats.ball import parse_norm

if TYPE_CHECKING:
    from patchwash.audit.detectors.photos import DetectorData


def run_audit(
    model: nn.Module,
    data: "Data | DetectorData",
    defenses: Defenses | None = None,
    preset: str = "quick",
    *,
    threat: str = "patch",
    eps: float | None = None,
    patches: str | os.PathLike[str] | None = None,
    patch_count: int = 1,
    patch_size: int | None = None,
    target: int | None = None,
    top_k: int | None = None,
    limit: int | None = None,
    already_attacked: bool = False,
    label: int | str | None = None,
    size: int | None = None,
    scale: float | None = None,
    seed: int = 0,
    output: str | os.PathLike[str] | None = None,
    on_progress: Progress | None = None,
    on_prepared: OnPrepared | None = None,
    **extras: Unpack[Extras],
) -> Report:
    """Measure how a threat hurts a classifier or a detector, bare and behind each of `defenses`.

    It runs on the model's device. What is given by name or as a file is loaded there, and modules
    must be there already. With `output`, the report is saved in that folder, and a stopped run
    resumes from there. See docs/audit.md and docs/audit-detectors.md for the settings.
    """
    preset, threat = preset.lower(), threat.lower()
    threat = {"patches": "patch", "garments": "garment"}.get(threat, threat)
    check_choice("preset", preset, PRESETS)
    check_at_least(1, patch_count=patch_count, top_k=top_k, patch_size=patch_size, limit=limit)
    for name in extras:
        check_choice("option", name, Extras.__annotations__)
    request = Request(
        data,
        defenses,
        preset,
        threat,
        Path(patches).expanduser() if patches else None,
        limit,
        seed,
        Journal(Path(output).expanduser() / ".patchwash-progress" if output else None),
        on_progress or (lambda *_: None),
        on_prepared,
    )
    of_patches = {"patch_size": patch_size, "target": target, "patch_count": patch_count > 1}
    of_patches["already_attacked"] = already_attacked
    if _detects(model):
        from patchwash.audit.detectors.run import audit_detector

        owner = "a classifier's audit, and this is a detector"
        _refuse(owner, eps=eps, top_k=top_k, **of_patches, **extras)
        check_choice("threat to a detector", threat, ("patch", "garment"))
        if threat == "garment":
            _refuse("the threat patch", scale=scale)
        return audit_detector(model, request, "person" if label is None else label, size, scale)
    named = {"class (label)": label, "the threat garment": threat == "garment"}
    _refuse("a detector's audit, and this is a classifier", **named, size=size, scale=scale)
    norm = None
    if threat == "patch":
        _refuse("the threats linf, l2 and l0", eps=eps, **extras)
    else:
        norm = parse_norm(threat, ("linf", "l2", "l0"), "threat (or patch)")
        _refuse("the threat patch", patches=patches, **of_patches)
    return audit_classifier(
        model, request, norm, eps, patch_count, patch_size, target, top_k, already_attacked, extras
    )


def _detects(model: nn.Module) -> bool:
    if isinstance(model, nn.Sequential) and any(map(library_of, model)):
        raise PatchwashError("give the detector alone, and what stands before it in `defenses`")
    return library_of(model) is not None


def _refuse(owner: str, **settings: Any) -> None:
    for name, value in settings.items():
        if value is not None and value is not False:
            raise PatchwashError(f"{name} is a setting of {owner}")
