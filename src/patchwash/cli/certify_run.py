"""What the `certify` commands share: a row for each image, the accuracies, and the JSON file."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.console import format_share, progress_bar
from patchwash.data.atomic import write_atomically

if TYPE_CHECKING:
    from patchwash.data.labelled import LabelledImages
    from patchwash.threats.ball import Norm

Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write each image's result as JSON.")
]

_FORMAT_VERSION = 1


class Run:
    def __init__(
        self, model: str, data: Path, limit: int | None, output: Path | None, overwrite: bool
    ) -> None:
        if output:
            options.check_output(output, overwrite)
        from patchwash.models.load import load_classifier

        self._model, self._data, self._limit, self._output = model, data, limit, output
        self.classifier = load_classifier(model)
        self.rows: list[dict[str, Any]] = []

    @cached_property
    def _dataset(self) -> "LabelledImages":
        from patchwash.models.fit import load_data_for

        return load_data_for(self.classifier, self._data, self._limit)

    def budget(self, eps: float | None, norm: "Norm") -> float:
        """As in training and in attacks, but 0 will do."""
        from patchwash.threats.ball import chosen_eps

        return 0.0 if eps == 0 else chosen_eps(eps, norm, self._dataset[0][0].shape)

    def certify(self, method: Callable[..., Mapping[str, Any]], batch_size: int) -> None:
        """`method(images, labels)` gives columns by name, with `prediction` and `certified`."""
        import torch
        from torch.utils.data import DataLoader

        dataset = self._dataset
        names = iter(dataset.names)
        with progress_bar("Certifying", len(dataset)) as update, torch.no_grad():
            for images, labels in DataLoader(dataset, batch_size):
                columns = {"label": labels, **method(images, labels)}
                lists = [c if isinstance(c, list) else c.tolist() for c in columns.values()]
                for row in zip(*lists, strict=True):
                    self.rows.append({"name": next(names), **dict(zip(columns, row, strict=True))})
                update(len(self.rows))

    def curve(self, eps: float) -> list[dict[str, Any]]:
        """The certified accuracy at radii around `eps`, from a `radius` column."""
        from patchwash.audit.intervals import share

        return [
            {"radius": radius, "accuracy": share(row["radius"] > radius for row in self.rows)}
            for radius in sorted({eps * quarters / 4 for quarters in (1, 2, 3, 4, 6, 8)})
        ]

    def report(self, method: str, title: str, threat: str, **details: Any) -> None:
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
        for point in details.get("curve", ()):
            print(format_share(f"certified at {point['radius']:.3g}", point["accuracy"]))
        if self._output:
            report = {
                "format_version": _FORMAT_VERSION,
                "method": method,
                "model": self._model,
                "data": str(self._data),
                **details,
                "accuracy": accuracy,
                "images": rows,
            }
            write_atomically(self._output, json.dumps(report, indent=2).encode())
