"""One run of `patchwash attack`: what its methods share, and the files that all of them write."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.victim import Victim
from patchwash.data.atomic import atomic_path, write_atomically
from patchwash.data.digest import digest
from patchwash.data.journal import Journal
from patchwash.data.patch_file import save_patch, save_printable
from patchwash.images import to_picture

FORMAT_VERSION = 1
EXAMPLES = 8


@dataclass(frozen=True)
class Run:
    victim: Victim
    device: torch.device
    output: Path  #: where the files wait until the run is finished
    journal: Journal
    recipe: dict[str, Any]  #: stored with the results
    print_size: float | None
    on_progress: Callable[[float, float, str], None]

    @contextmanager
    def training(
        self, steps: int, *trained_on: Any, before: str = "Preparing"
    ) -> Iterator[Callable[[int], None]]:
        """A training inside resumes where it was stopped. Yields its `on_step`."""

        def on_step(step: int) -> None:
            self.on_progress(step, steps, "Training" if step < steps else "Measuring")

        self.on_progress(0, steps, before)
        with self.journal.training(digest(*trained_on)):
            yield on_step

    def save_image(self, number: int, image: Tensor) -> None:
        with atomic_path(self.output / "images" / f"{number:05d}.png") as partial:
            to_picture(image).save(partial, "PNG", compress_level=1)

    def save_examples(self, views: int, image_of: Callable[[int], Tensor]) -> None:
        """A few of the views, evenly spread."""
        for number in {n * views // EXAMPLES for n in range(EXAMPLES)}:
            self.save_image(number, image_of(number))

    def save_patches(self, name: str, patch: Tensor, outline: Tensor) -> None:
        """One PNG for each of several patches, and one PDF for all of them."""
        patches = patch.reshape(-1, *patch.shape[-3:])
        for number, colours in enumerate(patches, 1):
            ending = f"-{number}" * (len(patches) > 1)
            save_patch(self.output / f"{name}{ending}.png", colours, outline, self.recipe)
        self.save_print(name, patches, outline)

    def save_print(self, name: str, patches: Tensor, outline: Tensor) -> None:
        """If one was asked for."""
        if self.print_size:
            save_printable(self.output / f"{name}.pdf", patches, outline, self.print_size)

    def save_results(self, results: dict[str, Any]) -> dict[str, Any]:
        """The last file. Returns all that it holds."""
        whole = {"format_version": FORMAT_VERSION, "recipe": self.recipe, **results}
        write_atomically(self.output / "results.json", json.dumps(whole, indent=1).encode())
        return whole
