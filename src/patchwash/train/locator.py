"""Train the learned locator from photos alone, or fine-tune it on a user's own."""

import random
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from patchwash.clean.learned import KIND, LearnedLocator
from patchwash.clean.locator_net import LocatorNet
from patchwash.clean.weights_file import load_weights, save_weights
from patchwash.data.digest import digest
from patchwash.data.patch_file import load_patches
from patchwash.data.tensor_file import load_tensors, save_tensors
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import to_picture
from patchwash.models.classifier import Classifier
from patchwash.models.load import load_classifier
from patchwash.models.random_state import kept_random_state, reseed
from patchwash.train import team
from patchwash.train.checkpoint import stored_state
from patchwash.train.evaders import Evaders
from patchwash.train.locator_fit import fit, new_net
from patchwash.train.mining import alarm_levels
from patchwash.train.patch_pool import make_patches, with_shares
from patchwash.train.photos import Photos, find_photos
from patchwash.train.portraits import find_portraits
from patchwash.train.rounds import Rounds
from patchwash.train.scenes import Scenes

_POOL_KIND = "a pool of training patches"
_PHOTO_SIDE = 720
_LEARNING_RATE, _FINE_TUNING_RATE = 3e-3, 1e-3
_OWN_PATCH_SHARE = 0.3
_HOLD_OUT_ONE_IN = 7
_FALSE_ALARMS = 0.007  # of the held-out views, at the default sensitivity
_LEAST_THRESHOLD = 0.75  # under this, easy held-out photos would make it jumpy on all others

Progress = Callable[[float, float, str], None]


def train_locator(
    data: Sequence[Path],
    output: Path,
    *,
    steps: int,
    pool_size: int,
    batch_size: int,
    rounds: int,
    evaders: int,
    models: Sequence[str],
    own_patches: Path | None,
    start: Path | None,
    seed: int,
    device: torch.device,
    on_progress: Progress,
) -> dict[str, Any]:
    """Train on the photos under `data`, and return what is stored beside the weights.

    Repeating a stopped call resumes it.
    """
    check_at_least(1, steps=steps, batch_size=batch_size, evaders=evaders)
    check_at_least(0, rounds=rounds)
    if rounds > steps or (rounds and not start):
        raise PatchwashError("rounds need trained weights to attack, and a step each at least")
    training, held_out = split_photos(find_photos(data))
    own = [_as_picture(p.colours) for p in load_patches(own_patches)] if own_patches else []
    if not pool_size and not own:
        raise PatchwashError("there are no patches to learn from: allow a pool, or give your own")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        net, earlier = load_weights(LocatorNet, start, KIND) if start else (new_net(), {})
    photos, held_out_photos = Photos(training, _PHOTO_SIDE), Photos(held_out, _PHOTO_SIDE)
    held_out_photos.survey()
    pool_recipe = {
        "inputs": photos.survey(),
        "pool": pool_size,
        "models": list(models),
        "seed": seed,
    }
    recipe = pool_recipe | {"photos": len(photos), "steps": steps, "start": start and digest(net)}
    recipe |= {"batch_size": batch_size, "rounds": rounds, "evaders": evaders if rounds else 0}
    recipe["own_patches"] = digest([each.tobytes() for each in own]) if own else None
    stored_state(output, recipe)  # a mistyped resume must not replace the saved pool
    pool_path = output.with_name(f"{output.name}.pool")
    photos.favour_busy()
    attacked = models if pool_size else models[: bool(rounds)]  # each may need a download
    classifiers = [_attackable(name).to(device) for name in attacked]
    pool = _pool(pool_path, pool_recipe, classifiers, photos, on_progress)
    portraits = find_portraits(classifiers[0], photos, seed) if pool else {}

    scenes = Scenes(photos, [*with_shares(pool), (own, _OWN_PATCH_SHARE)], portraits)
    least = earlier.get("threshold", _LEAST_THRESHOLD)
    with kept_random_state(device):
        reseed(seed + team.rank(), device)
        sparring = None
        if rounds:
            own_share = len(range(evaders)[team.share(evaders)])
            rng = random.Random(f"evaders {seed} {team.rank()}")
            attackers = Evaders(classifiers[0], scenes, own_share, rng, device)
            sparring = Rounds(attackers, steps // rounds, least)
        checkpoint = fit(
            net.to(device),
            scenes,
            output,
            recipe,
            _FINE_TUNING_RATE if start else _LEARNING_RATE,
            lambda step, loss: on_progress(step, steps, f"Training, loss {loss:.2f}"),
            sparring,
        )
    info = recipe | calibrate(net, held_out_photos, least)
    info["attacks"] = [each._asdict() for each in sparring.evaders.history] if sparring else []
    checkpoint.finish(lambda: save_weights(net, output, KIND, info))
    team.by_leader(lambda: pool_path.unlink(missing_ok=True))
    return info


def split_photos(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Photos to train on, and photos held out by their names to set the threshold."""
    held_out = {p for p in paths if zlib.crc32(bytes(Path(p.name))) % _HOLD_OUT_ONE_IN == 0}
    if len(held_out) == len(paths):
        held_out = set()
    return [p for p in paths if p not in held_out], sorted(held_out)


def calibrate(net: LocatorNet, held_out: Photos, least: float) -> dict[str, Any]:
    levels = alarm_levels(LearnedLocator(net.snapshot(), 0), held_out)
    threshold = max(least, float(levels.quantile(1 - _FALSE_ALARMS))) if len(levels) else least
    return {"threshold": threshold, "views": len(levels), "alarms": int((levels > threshold).sum())}


def _as_picture(colours: torch.Tensor) -> Image.Image:
    """A user's patch at the size that the pool's have, whatever resolution it was printed from."""
    side = min(max(colours.shape[1:]), 96)
    return to_picture(colours).resize((side, side))


def _attackable(name: str) -> Classifier:
    model = load_classifier(name)
    if not model.differentiable:
        raise PatchwashError(f"{model.name} has no gradients to make patches with")
    return model


def _pool(
    path: Path,
    recipe: dict[str, Any],
    classifiers: list[Classifier],
    photos: Photos,
    on_progress: Progress,
) -> list[Image.Image]:
    """Made by the leader, and kept on disk until the training is done."""
    if not (count := recipe["pool"]):
        return []

    def make() -> None:
        with suppress(PatchwashError):  # the seed gives a missing or damaged one again
            if load_tensors(path, _POOL_KIND)[1] == recipe:
                return
        report = lambda done: on_progress(done, count, "Making patches")  # noqa: E731
        pool = make_patches(classifiers, photos, count, recipe["seed"], report)
        tensors = {str(row): torch.from_numpy(np.array(each)) for row, each in enumerate(pool)}
        save_tensors(path, _POOL_KIND, tensors, recipe)

    team.by_leader(make)
    stored = load_tensors(path, _POOL_KIND)[0]
    return [Image.fromarray(stored[str(row)].numpy()) for row in range(count)]
