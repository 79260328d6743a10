"""What is asked of any audit, whatever the model and the threat."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from patchwash.audit.defenses import Defenses
from patchwash.audit.parts import OnPrepared
from patchwash.audit.report import Json, Report
from patchwash.data.journal import Journal

Progress = Callable[[float, float, str], None]


@dataclass(frozen=True)
class Request:
    data: Any
    defenses: Defenses | None
    preset: str
    threat: str
    patches: Path | None
    limit: int | None
    seed: int
    journal: Journal
    progress: Progress
    on_prepared: OnPrepared | None

    def settings(self, model: str, effort: Any, device: torch.device) -> Json:
        """What every report says of its run."""
        is_path = isinstance(self.data, str | os.PathLike)
        return {
            "model": model,
            "data": str(self.data) if is_path else f"a {type(self.data).__name__} in memory",
            "preset": {"name": self.preset, **asdict(effort)},
            "seed": self.seed,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        }

    def conclude(self, report: Report) -> Report:
        """Save the report in the output folder, if there is one, and only then drop the pieces."""
        if self.journal.folder:
            report.save(self.journal.folder.parent)
            self.journal.discard()
        return report
