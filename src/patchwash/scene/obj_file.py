"""Read OBJ and MTL files as Blender and MeshLab write them.

trimesh parses the materials. It passes over missing files in silence and knows one spelling of
each line, so the text is tidied first, and the materials' files are found here.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trimesh.exchange.obj import parse_mtl

from patchwash.data.pictures import describe_failure, read_image
from patchwash.data.text_file import read_text
from patchwash.errors import PatchwashError
from patchwash.scene.mesh import Mesh
from patchwash.scene.obj_geometry import Part, read_parts
from patchwash.scene.textures import Texture, UVTexture, VertexTexture

_GREY = 0.7
_CREASE_COSINE = 0.77
_FARTHEST_UV = 1e7
_TINY = 1e-30
# From the start of a line, or set off by spaces, since a file's name may hold a "#".
_COMMENT = re.compile(r"#(?:(?<![^\n]#).*|(?<=[ \t]#)(?: .*|$))", re.M)
_MAP_OPTION = re.compile(r"-(\w+)((?: (?:on|off|[rgbmlz]|[-+]?[\d.]+)(?= ))+) ")


def load_meshes(path: Path | str, materials: bool = True) -> list[Mesh]:
    """One mesh for each material. Without `materials`, the MTL and its pictures are not needed.

    A mesh with UV coordinates gets a `UVTexture`, of one texel if it has no picture.
    """
    path = Path(path)
    try:
        if path.suffix.lower() != ".obj":
            raise PatchwashError("only OBJ files are supported: export it as one")
        text = _tidy(path)
        known = _materials(path, text) if materials else None
        picture = cache(read_image)
        meshes = []
        for name, part in read_parts(text).items():
            if known is not None and name not in (*known, "", "(null)", "None"):
                raise PatchwashError(f"its MTL file has no material {name!r}")
            meshes.append(_mesh(part, (known or {}).get(name, {}), picture))
    except Exception as error:  # NumPy and trimesh have many ways to refuse a number
        raise PatchwashError(f"cannot read {path}: {describe_failure(error)}") from error
    return meshes


def _tidy(path: Path) -> str:
    """Lines without comments, indents, tabs or continuations."""
    text = _COMMENT.sub("", read_text(path)).replace("\\\n", " ")
    for blank in "\t\v\f\xa0\u3000":
        text = text.replace(blank, " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").strip(" ")


def _materials(path: Path, text: str) -> dict[str, dict[str, Any]] | None:
    """By name, or None if the file names no library."""
    libraries, found = re.findall(r"\nmtllib (.+)", "\n" + text), {}
    for names in libraries:
        for name in re.split(r"(?i)(?<=\.mtl) ", names):
            library = _beside(path, name)
            # Under another key, trimesh hands back the picture's name and does not open it.
            lines = re.sub(r"(?im)^map_kd ", "picture ", _tidy(library))
            for key, material in parse_mtl(lines).items():
                found[key] = material | {"library": library}
    return found if libraries else None


def _map_statement(text: str) -> tuple[str, list[float], list[float]]:
    """A picture's file name, and the scale and offset of its UV coordinates."""
    given = {}
    while option := _MAP_OPTION.match(text):
        given[option[1]], text = option[2].split(), text[option.end() :]
    scale, offset = [*given.get("s", []), 1, 1][:2], [*given.get("o", []), 0, 0][:2]
    return text, [float(each) for each in scale], [float(each) for each in offset]


def _beside(path: Path, name: str) -> Path:
    """A file that `path` names, perhaps in another letter case or by another machine's path."""
    named = path.parent / name.strip('"').replace("\\", "/")
    if named.is_file():
        return named
    for folder in filter(Path.is_dir, (named.parent, path.parent)):
        for other in sorted(folder.iterdir()):
            if other.name.lower() == named.name.lower() and other.is_file():
                return other
    raise PatchwashError(
        f"{path.name} needs {name}, which is missing: add it, or leave out the materials"
    )


def _mesh(part: Part, material: dict[str, Any], picture: Any) -> Mesh:
    used, faces = _compact(part.corners[..., 0])
    vertices, painted = part.vertices[used, :3], part.vertices[used, 3:]
    normal_faces, normals = part.corners[..., 2], part.normals
    if normals is None or not np.isfinite(normals[normal_faces]).all():
        normals, normal_faces = _corner_normals(vertices, faces)
    colour = np.broadcast_to(material.get("kd", _GREY), vertices.shape)
    if painted.size:
        colour = painted / (255 if painted.max() > 1.001 else 1)
    if np.isnan(colour).any():
        raise PatchwashError("a colour is not a number")

    # Corners share a vertex if they agree in all but their UVs.
    pairs, pair_faces = _compact(faces * len(normals) + normal_faces)
    vertex, normal = np.divmod(pairs, len(normals))
    rows, welded = _welded(
        np.hstack([vertices[vertex], normals[normal], colour.clip(0, 1)[vertex]])
    )
    positions, directions, colours = torch.from_numpy(rows).float().split(3, 1)
    texture: Texture = VertexTexture(colours)
    if part.uvs is not None and ("picture" in material or not painted.size):
        used, uv_faces = _compact(part.corners[..., 1])
        image, uvs = colours[0].view(3, 1, 1), part.uvs[used]
        if "picture" in material:
            name, scale, offset = _map_statement(" ".join(material["picture"]))
            image, uvs = picture(_beside(material["library"], name)), uvs * scale + offset
        if not (abs(uvs) < _FARTHEST_UV).all():
            raise PatchwashError("a texture coordinate is not finite, or far outside 0 to 1")
        texture = UVTexture(image, torch.tensor(uvs).float(), torch.from_numpy(uv_faces))
    elif "picture" in material and not painted.size:
        raise PatchwashError(f"material {material['name']!r} has a picture, but faces without UVs")
    finish = {
        name: float(np.mean(material[key]))
        for name, key in (("specular", "ks"), ("shininess", "ns"))
        if key in material
    }
    if material.get("illum") in (["0"], ["1"]) or finish.get("shininess") == 0:
        finish["specular"] = 0.0
    return Mesh(positions, torch.from_numpy(welded[pair_faces]), texture, directions, **finish)


def _compact(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices in use, and each one's place among those."""
    used, places = np.unique(indices, return_inverse=True)
    return used, places.reshape(indices.shape)


def _welded(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(rows, axis=0, return_inverse=True)`, several times faster."""
    order = np.lexsort(rows.T[::-1])
    rows, places = rows[order], np.empty_like(order)
    is_new = np.append(True, (rows[1:] != rows[:-1]).any(1))
    places[order] = is_new.cumsum() - 1
    return rows[is_new], places


def _corner_normals(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normals, and F x 3 rows of them: smooth, except at sharp edges."""
    positions, welded = _welded(vertices)
    # Axes: x, y or z; the corner; the face.
    corners = np.ascontiguousarray(welded[faces].T)
    points = positions.T.take(corners, 1)
    ahead = np.roll(points, -1, 1) - points
    flat = np.cross(ahead[:, 0], ahead[:, 1], axis=0)
    area = np.linalg.norm(flat, axis=0)
    flat /= np.maximum(area, _TINY)
    angles = np.arctan2(area, -(ahead * np.roll(ahead, 1, 1)).sum(0))
    sums = np.stack([np.bincount(corners.ravel(), (angles * each).ravel()) for each in flat])
    smooth = sums / np.maximum(np.linalg.norm(sums, axis=0), _TINY)
    is_smooth = (smooth.take(corners, 1) * flat[:, None]).sum(0) > _CREASE_COSINE
    chosen = np.where(is_smooth, corners, len(positions) + np.arange(len(faces)))
    return np.hstack([smooth, flat]).T, chosen.T
