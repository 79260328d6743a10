"""Repaint an object against a classifier, and save it."""

from statistics import fmean
from typing import Any

from patchwash.attacks.run import Run
from patchwash.attacks.textured_mesh import STEPS, eot_3d
from patchwash.scene.mesh import Mesh
from patchwash.scene.obj_writer import save_obj
from patchwash.scene.textures import UVTexture


def attack_meshes(run: Run, meshes: list[Mesh], options: dict[str, Any]) -> dict[str, Any]:
    """Write each mesh with its texture, a few views and results.json; return what that holds."""
    with run.training(options.get("steps", STEPS)) as on_step:
        result = eot_3d(run.victim, meshes, on_step=on_step, **options)
    run.recipe.update(result.recipe | run.recipe)
    result.recipe.update(run.recipe)
    fooled = {"plain": result.success_clean, "random": result.success_random}
    fooled["attacked"] = result.success
    results: dict[str, Any] = {kind: {"success": fmean(v.tolist())} for kind, v in fooled.items()}
    results["lab_distance"] = result.lab_distance
    results["views"] = [
        {kind: bool(each[view]) for kind, each in fooled.items()} | {"lab_distance": distance}
        for view, distance in enumerate(result.distance.tolist())
    ]
    for number, mesh in enumerate(result.meshes):
        ending = f"-{number + 1}" * (len(meshes) > 1)
        picture = run.output / f"texture{ending}.png"
        if isinstance(mesh.texture, UVTexture):
            result.save_texture(picture, number)
        save_obj(run.output / f"mesh{ending}.obj", mesh, picture.name)
    run.save_examples(len(result.images), result.images.__getitem__)
    return run.save_results(results)
