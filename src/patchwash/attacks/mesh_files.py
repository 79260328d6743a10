"""Repaint an object against a classifier, and save it."""

from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.run import Run
from patchwash.attacks.textured_mesh import STEPS, eot_3d
from patchwash.data.atomic import write_atomically
from patchwash.scene.mesh import Mesh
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


def save_obj(path: Path, mesh: Mesh, picture: str) -> None:
    """With its MTL file. It has vertex colours, or UVs into the `picture` beside it."""
    texture, library = mesh.texture, path.with_suffix(".mtl")
    material = f"newmtl painted\nKd 1 1 1\nKs{f' {mesh.specular}' * 3}\nNs {mesh.shininess}\n"
    if isinstance(texture, UVTexture):
        material += f"map_Kd {picture}\n"
        text = _lines("v {} {} {}", mesh.vertices) + _lines("vt {} {}", texture.uvs)
        corners = torch.stack([mesh.faces, texture.uv_faces, mesh.faces], 2)
        face = "f" + " {}/{}/{}" * 3
    else:
        text = _lines("v" + " {}" * 6, torch.cat([mesh.vertices, texture.values], 1))
        corners, face = torch.stack([mesh.faces] * 2, 2), "f" + " {}//{}" * 3
    text += _lines("vn {} {} {}", mesh.vertex_normals()) + "usemtl painted\n"
    text += _lines(face, corners.flatten(1) + 1)
    write_atomically(library, material.encode())
    write_atomically(path, f"mtllib {library.name}\n{text}".encode())


def _lines(form: str, rows: Tensor) -> str:
    return "".join(form.format(*(f"{x:.9g}" for x in row)) + "\n" for row in rows.tolist())
