"""Athalye et al., "Synthesizing Robust Adversarial Examples" (2018), in three dimensions."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch
from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import Fool
from patchwash.attacks.result import PASS_AS_DEFENSE, Result
from patchwash.attacks.victim import Model, Victim
from patchwash.data.patch_file import save_patch
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import round_to_8_bits, to_grey
from patchwash.models.classifier import Classifier
from patchwash.scene.backdrops import Backdrops, Photos
from patchwash.scene.camera import Camera
from patchwash.scene.mesh import Mesh
from patchwash.scene.obj_file import load_meshes
from patchwash.scene.printer import PrinterMap
from patchwash.scene.studio import picture_size
from patchwash.scene.textures import UVTexture
from patchwash.threats.ball import check_eps
from patchwash.threats.conditions import Conditions
from patchwash.threats.repainted import Orbit, Repainted, lab_distance, seen_distance

STEPS = 200
_NAMING_VIEWS = 16
_ORBIT = Orbit()
_CAMERA = Camera(contrast=0.15, brightness=0.05, blur=(0, 0), jpeg=None)


@dataclass(frozen=True)
class MeshResult(Result):
    """One entry per fresh view. `distance` is the Lab distance that the view shows."""

    REMEDY = PASS_AS_DEFENSE

    meshes: list[Mesh]  #: with the 8-bit textures that were judged
    success_clean: Tensor  #: the original meshes meet the goal in the same view
    success_random: Tensor  #: and those changed by eps at random
    lab_distance: float  #: from the original textures, over all their colours
    recipe: dict[str, Any]

    def save_texture(self, path: str | Path, mesh: int = 0) -> None:
        """One mesh's UV picture as a PNG with its recipe, to replace the one in its MTL file."""
        texture = self.meshes[mesh].texture
        if not isinstance(texture, UVTexture):
            raise PatchwashError(f"mesh {mesh} has no UV picture: bake one with `render.to_uv`")
        save_patch(Path(path), texture.image, torch.ones(texture.image.shape[1:]), self.recipe)


def eot_3d(
    model: Model,
    meshes: str | os.PathLike[str] | Mesh | Sequence[Mesh],
    label: int | None = None,
    *,
    target: int | None = None,
    backgrounds: Photos = None,
    eps: float = 48 / 255,
    lab_weight: float = 0.05,
    steps: int = STEPS,
    batch_size: int = 4,
    resolution: int = 256,
    orbit: Orbit = _ORBIT,
    camera: Camera | None = _CAMERA,
    printer: PrinterMap | None = None,
    defense: nn.Module | None = None,
    size: int | Sequence[int] | None = None,
    grey: bool = False,
    test_views: int = 64,
    seed: int = 0,
    on_step: Callable[[int], None] | None = None,
) -> MeshResult:
    """Change an object's textures so that it fools a classifier from every side, yet looks alike.

    `meshes` may be an OBJ file. `label` is the object's true class, by default the model's most
    frequent answer. No colour moves by more than `eps`.
    Pictures are `size` pixels; by default the loaded model's own size, or else 224.
    """
    check_at_least(0, eps=eps, lab_weight=lab_weight, steps=steps)
    check_at_least(1, batch_size=batch_size, resolution=resolution, test_views=test_views)
    check_eps(eps or 1, "linf")
    victim = Victim.of(model, defense)
    device = victim.device
    shape = picture_size(_own_size(victim) if size is None else size)
    with victim.session(seed, device) as generator:
        if isinstance(meshes, str | os.PathLike):
            meshes = load_meshes(Path(meshes).expanduser())
        parts = [mesh.to(device) for mesh in ([meshes] if isinstance(meshes, Mesh) else meshes)]
        threat = Repainted(parts, eps, lab_weight, resolution, orbit, Conditions(printer, camera))
        training = Backdrops(backgrounds, shape, "train", steps * batch_size)
        testing = Backdrops(backgrounds, shape, "test", test_views)

        def backdrop(photos: Backdrops, count: int) -> Tensor:
            images = photos.pick(torch.rand(count, generator=generator).tolist(), device)
            return to_grey(images) if grey else images

        def sample(photos: Backdrops = training, count: int = batch_size) -> Batch:
            return Batch.checked(backdrop(photos, count), true_class, target)

        first = backdrop(training, batch_size)[:1]
        victim.try_out(first, "the model fails on the rendered pictures")
        start = threat.init(first, generator)
        if label is None:
            images = backdrop(training, _NAMING_VIEWS)
            draws = threat.draw(len(images), generator, device)
            answers = victim.logits(threat.apply(start, images, images, draws).images).argmax(2)
            label = int(answers.flatten().mode().values)
        true_class = label
        if target == label:
            raise PatchwashError(f"the target {target} is the object's own class: choose another")
        descent = Descent(victim, threat, Fool(), steps, eps / 4, on_step=on_step)
        found = descent.in_expectation(start, sample, generator)
        colours, judged = threat.finished(found.parameters[0]), []
        signs = torch.randint(2, start.shape[1:], generator=torch.Generator().manual_seed(seed))
        paints = colours, threat.originals, threat.finished(eps * (2 * signs.to(start) - 1))
        for rows in torch.arange(test_views).split(batch_size):
            batch, draws = sample(testing, len(rows)), threat.draw(len(rows), generator, device)
            shown = [threat.render(each, batch.images, draws) for each in paints]
            taken = [threat.photograph(each, batch.images.shape[1], draws) for each in shown]
            pictures = [round_to_8_bits(each.images) for each in taken]
            verdicts = (victim.judge(each, batch)[1] for each in pictures)
            judged.append((pictures[0], seen_distance(*shown[:2]), *verdicts))
        images, distance, success, clean, random = map(torch.cat, zip(*judged, strict=True))
        flat = (torch.cat([c.flatten(1) for c in each], 1) for each in (colours, threat.originals))
        recipe = {"method": "eot-3d", "label": int(label), "eps": eps, "lab_weight": lab_weight}
        recipe |= {"target": None if target is None else int(target), "steps": steps, "seed": seed}
        return MeshResult(
            images=images,
            success=success,
            distance=distance,
            queries=(3 + found.queries // test_views).repeat(test_views),
            inconclusive=~success & found.blind & (eps > 0),
            meshes=threat.meshes(colours),
            success_clean=clean,
            success_random=random,
            lab_distance=float(lab_distance(*flat)),
            recipe=recipe,
        ).checked()


def _own_size(victim: Victim) -> int | tuple[int, int]:
    loaded = (m for model in victim.models for m in model.modules() if isinstance(m, Classifier))
    return next((each.preprocess.size for each in loaded if each.preprocess), 224)
