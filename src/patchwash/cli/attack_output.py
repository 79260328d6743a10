"""The folder that an attack writes to.

A run works in a hidden folder inside it, from which it resumes. Its files replace the earlier ones
only once all are written, so the folder holds finished results exactly when it has results.json.
"""

import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchwash.cli.console import print_note, progress_bar
from patchwash.cli.options import check_writable
from patchwash.errors import PatchwashError
from patchwash.version import __version__

if TYPE_CHECKING:
    import torch

    from patchwash.attacks.run import Run
    from patchwash.attacks.victim import Victim

#: What the attacks in 3D write besides. Users name their own files so too.
IN_3D = ("texture.png", "texture-[0-9]*.png", "panels.pdf", "mesh.*", "mesh-[0-9]*.*")
_RESULTS, _UNFINISHED, _FILES = "results.json", ".patchwash-attack", "files"
_SECONDS_WORTH_KEEPING = 10


class Destination:
    """Checked at once, before any model loads. No file of the user's own is ever touched."""

    def __init__(
        self, folder: Path, inputs: list[Path], overwrite: bool, also: tuple[str, ...] = ()
    ) -> None:
        check_writable(folder)
        self.folder, self.inputs, self.overwrite, self.also = folder, inputs, overwrite, also
        self._unfinished = folder / _UNFINISHED
        self._earlier = self._find_earlier()

    @contextmanager
    def run(
        self,
        victim: "Victim",
        device: "torch.device",
        recipe: dict[str, Any],
        depends_on: Sequence[Any],
        print_size: float | None = None,
    ) -> Iterator["Run"]:
        """`depends_on` is whatever decides the result, besides the recipe, models and inputs."""
        from patchwash.attacks.run import Run
        from patchwash.data.digest import digest, hash_of
        from patchwash.data.journal import Journal

        # An ONNX file's weights and a user's code are no part of a module's state.
        named = (Path(name.rpartition(":")[0] or name) for name in recipe["models"])
        files = [hash_of(path) for path in (*self.inputs, *named) if path.is_file()]
        settings = __version__, sorted(recipe.items()), print_size, files
        own = self._unfinished / digest(settings, *victim.given, victim.defense, *depends_on)
        stopped = {path.parent for path in self._unfinished.glob("*/*.safetensors")}
        if own in stopped:
            print_note("resuming a stopped run")
        elif stopped and not self.overwrite:
            raise PatchwashError(
                f"{self.folder} holds a stopped run with other settings, models or data: "
                "repeat its command, or pass --overwrite to start afresh"
            )
        journal, started, is_new = Journal(own), time.monotonic(), not self.folder.exists()
        try:
            with progress_bar("Preparing") as update:
                yield Run(victim, device, own / _FILES, journal, recipe, print_size, update)
        except Exception:
            # A quick refusal must not stand in the way of the corrected command.
            brief = own not in stopped and time.monotonic() - started < _SECONDS_WORTH_KEEPING
            if brief or not any(own.glob("*.safetensors")):
                journal.discard()
                with suppress(OSError):  # only if they are empty
                    self._unfinished.rmdir()
                    if is_new:
                        self.folder.rmdir()
            raise
        self._publish(own / _FILES)

    def _publish(self, waiting: Path) -> None:
        for path in self._earlier:
            path.unlink(missing_ok=True)
        for path in sorted(_visible(waiting, "**/*"), key=lambda p: (p.name == _RESULTS, p)):
            if path.is_file():
                place = self.folder / path.relative_to(waiting)
                place.parent.mkdir(exist_ok=True)
                shutil.move(path, place)
        shutil.rmtree(self._unfinished)

    def _find_earlier(self) -> list[Path]:
        """The files that this run replaces, results.json first."""
        folder, shared = self.folder, ("patch*.png", "patch.pdf", "perturbation.safetensors")
        patterns = (_RESULTS, *shared, *self.also, "images/*", "patches/*")
        found = [path for pattern in patterns for path in _visible(folder, pattern)]
        # A run that has written its results may have been stopped while it moved them in.
        moving = [*self._unfinished.glob(f"*/{_FILES}/{_RESULTS}")]
        ours = r"results.json|patch-texture.png|labels.csv|perturbation.*"
        ours += r"|(patch|\d{5,})(-\d+)?.(png|pdf)"
        if any(map(_made_in_3d, [folder / _RESULTS, *moving])):
            ours += r"|panels.pdf|texture(-\d+)?.png|mesh(-\d+)?.(obj|mtl)"
        taken = {path.resolve() for path in (*found, folder, folder / "images")}
        if taken & {path.resolve() for path in self.inputs} or not all(
            re.fullmatch(ours, path.name) for path in found
        ):
            raise PatchwashError(
                f"{folder} holds inputs or other files of yours: choose a new folder"
            )
        if found and not (self.overwrite or moving):
            raise PatchwashError(
                f"{folder} holds earlier results: pass --overwrite to replace them"
            )
        return found


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Without a file manager's litter, and what a kill left of an unfinished write."""
    return [path for path in folder.glob(pattern) if not path.name.startswith(".")]


def _made_in_3d(results: Path) -> bool:
    """Of all results, only those list their views."""
    return results.is_file() and b'\n "views": [' in results.read_bytes()
