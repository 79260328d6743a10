"""What the `certify` commands share: a row for each image, the accuracies, and the JSON file."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.console import format_share, progress_bar
from patchwash.data.atomic import hidden_stem, write_atomically

if TYPE_CHECKING:
    from torch import Size, Tensor

    from patchwash.data.labelled import LabelledImages
    from patchwash.threats.ball import Norm

Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", help="Write each image's result as JSON. A stopped run then resumes."
    ),
]

#: From images and labels to columns by name, with `prediction` and `certified`.
Columns = Callable[["Tensor", "Tensor"], Mapping[str, Any]]

_FORMAT_VERSION = 1
_PROBES = 8


class Run:
    def __init__(
        self,
        model: str,
        data: Path,
        limit: int | None,
        output: Path | None,
        overwrite: bool,
        device: str,
    ) -> None:
        if output:
            options.check_output(output, overwrite)
        from patchwash.data.journal import Journal
        from patchwash.models.hardware import pick_device
        from patchwash.models.load import load_classifier

        self._model, self._data, self._limit, self._output = model, data, limit, output
        self._journal = Journal(output and output.with_name(f"{hidden_stem(output)}.progress"))
        self.device = pick_device(device)
        self.classifier = load_classifier(model).to(self.device)
        self.rows: list[dict[str, Any]] = []

    @cached_property
    def _dataset(self) -> "LabelledImages":
        from patchwash.models.fit import load_data_for

        return load_data_for(self.classifier, self._data, self._limit)

    @property
    def shape(self) -> "Size":
        return self._dataset[0][0].shape

    def budget(self, eps: float | None, norm: "Norm") -> float:
        """As in training and in attacks, but 0 will do."""
        from patchwash.threats.ball import chosen_eps

        return 0.0 if eps == 0 else chosen_eps(eps, norm, self.shape)

    def certify(self, run: Columns, batch_size: int, **settings: Any) -> None:
        """`settings` go into the file. Only a run with the same ones reuses finished batches."""
        from patchwash.attacks.batch import read_batch
        from patchwash.data.digest import digest

        dataset, self._settings = self._dataset, settings
        # The model's code may have been edited while its weights stayed.
        behaviour = self.logits(dataset.stack(range(len(dataset))[:_PROBES]))
        key = digest(settings, self.device.type, self.classifier, behaviour)
        with progress_bar("Certifying", len(dataset)) as update:
            for first in range(0, len(dataset), batch_size):
                positions = range(len(dataset))[first : first + batch_size]
                batch = read_batch(dataset, positions, self.device)
                piece = digest(key, first, batch.images.shape, batch.images, batch.labels)
                rows = self._journal.value(piece, partial(_rows, run, batch.images, batch.labels))
                for position, row in zip(positions, rows, strict=True):
                    self.rows.append({"name": dataset.names[position], **row})
                update(len(self.rows))

    def logits(self, images: "Tensor") -> "Tensor":
        """The bare model's, and the same at every call even if it is random."""
        from patchwash.attacks.victim import Victim
        from patchwash.certify.running import as_certified, run_model
        from patchwash.models.hardware import weight_of

        model, images = self.classifier, images.to(self.device, copy=True)
        with Victim(model).session(0, self.device), as_certified(model, self.device):
            return run_model(model, images.to(weight_of(model, images)))

    def curve(self, eps: float) -> list[dict[str, Any]]:
        """The certified accuracy at radii around `eps`, from a `radius` column."""
        from patchwash.audit.intervals import share

        return [
            {"radius": radius, "accuracy": share(row["radius"] > radius for row in self.rows)}
            for radius in sorted({eps * quarters / 4 for quarters in (1, 2, 3, 4, 6, 8)})
        ]

    def report(self, title: str, threat: str, **findings: Any) -> None:
        """An `undefended` column, where there is one, holds the bare model's prediction."""
        from patchwash.audit.intervals import share

        rows, columns = self.rows, {"clean": "prediction"}
        if "undefended" in rows[0]:
            columns = {"clean": "undefended", "defended": "prediction"}
        accuracy = {
            name: share([row[column] == row["label"] for row in rows])
            for name, column in columns.items()
        }
        accuracy["certified"] = share([row["certified"] for row in rows])
        print(f"{title} on {len(rows)} images, against {threat}")
        for name, figure in accuracy.items():
            print(format_share(f"{name} accuracy", figure))
        for point in findings.get("curve", ()):
            print(format_share(f"certified at {point['radius']:.3g}", point["accuracy"]))
        if self._output:
            report = {
                "format_version": _FORMAT_VERSION,
                "model": self._model,
                "data": str(self._data),
                "device": str(self.device),
                **self._settings,
                **findings,
                "accuracy": accuracy,
                "images": rows,
            }
            write_atomically(self._output, json.dumps(report, indent=2).encode())
            self._journal.discard()


def _rows(run: Columns, images: "Tensor", labels: "Tensor") -> list[dict[str, Any]]:
    from patchwash.images import check_images

    check_images(images)
    columns = {"label": labels, **run(images, labels)}
    lists = [each if isinstance(each, list) else each.tolist() for each in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
