"""What the `certify` commands share: a row for each image, the accuracies, and the JSON file."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from patchwash.cli import options
from patchwash.cli.console import format_share, progress_bar
from patchwash.data.atomic import write_atomically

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

    def certify(self, method: Callable[..., Mapping[str, Any]], batch_size: int) -> None:
        """`method(images, labels)` gives columns by name, with `prediction` and `certified`."""
        import torch
        from torch.utils.data import DataLoader

        from patchwash.models.fit import load_data_for

        dataset = load_data_for(self.classifier, self._data, self._limit)
        names = iter(dataset.names)
        with progress_bar("Certifying", len(dataset)) as update, torch.no_grad():
            for images, labels in DataLoader(dataset, batch_size):
                columns = {"label": labels, **method(images, labels)}
                lists = [c if isinstance(c, list) else c.tolist() for c in columns.values()]
                for row in zip(*lists, strict=True):
                    self.rows.append({"name": next(names), **dict(zip(columns, row, strict=True))})
                update(len(self.rows))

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
