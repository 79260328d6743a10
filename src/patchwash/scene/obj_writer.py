"""Write a mesh as OBJ and MTL files."""

from pathlib import Path

import torch
from torch import Tensor

from patchwash.data.atomic import write_atomically
from patchwash.scene.mesh import Mesh
from patchwash.scene.textures import UVTexture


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
