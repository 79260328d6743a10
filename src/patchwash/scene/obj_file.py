"""Read OBJ and MTL files as Blender and MeshLab write them.

trimesh parses them. It passes over missing files in silence and knows one spelling of each line,
so the text is tidied first, and the materials' files are found here.
"""

import io
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh
from trimesh.exchange.obj import load_obj, parse_mtl

from patchwash.data.pictures import describe_failure, read_image
from patchwash.errors import PatchwashError
from patchwash.scene.mesh import Mesh
from patchwash.scene.polygon import triangulate
from patchwash.scene.textures import Texture, UVTexture, VertexTexture

_GREY = 0.7
_CREASE_COSINE = 0.77
_FARTHEST_UV = 1e7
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
        for name, part in _parts(text).items():
            if known is not None and name not in (*known, "", "(null)", "None"):
                raise PatchwashError(f"its MTL file has no material {name!r}")
            meshes.append(_mesh(part, (known or {}).get(name, {}), picture))
    except Exception as error:  # trimesh raises whatever NumPy does
        raise PatchwashError(f"cannot read {path}: {describe_failure(error)}") from error
    return meshes


def _tidy(path: Path) -> str:
    """Lines without comments, indents, tabs or continuations."""
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace"))
    text = re.sub(r"(^|[ \t])#( .*|$)|^#.*", "", text, flags=re.M).replace("\\\n", " ")
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def _parts(text: str) -> dict[str, dict[str, Any]]:
    """trimesh's arrays for the faces of each material."""
    points: dict[str, list[str]] = {"v": [], "vt": [], "vn": []}
    faces: dict[str, list[str]] = {}
    material = ""
    for line in text.split("\n"):
        key, _, rest = line.partition(" ")
        if key == "v" and rest.count(" ") < 2:
            raise PatchwashError("a vertex is not three finite numbers")
        if key in points:
            points[key].append(line)
        elif key == "usemtl":
            material = rest
        elif key == "f":
            faces.setdefault(material, []).append(_face(rest, points))
    if not faces:
        raise PatchwashError("it has no faces")
    # Each material becomes an object, since trimesh keeps the names of those.
    blocks = [f"o {number}\n" + "\n".join(lines) for number, lines in enumerate(faces.values())]
    tidied = "\n".join([*points["v"], *points["vt"], *points["vn"], *blocks])
    parts = load_obj(io.StringIO(tidied), skip_materials=True, split_objects=True)["geometry"]
    return {name: parts[str(number)] for number, name in enumerate(faces)}


def _face(corners: str, points: dict[str, list[str]]) -> str:
    """A face's line with positive indices. A negative one counts back from this line."""
    counts, checked = [len(lines) for lines in points.values()], []
    for corner in corners.split():
        indices = corner.split("/")
        for place, index in enumerate(indices):
            if index and not 0 < abs(int(index)) <= counts[place]:
                raise PatchwashError(f"a face uses {list(points)[place]} {index}, which is missing")
            if index.startswith("-"):
                indices[place] = str(counts[place] + 1 + int(index))
        checked.append("/".join(indices))
    if len(checked) < 3:
        raise PatchwashError("a face has fewer than three corners: is the file cut short?")
    if len(checked) == 3:
        return "f " + " ".join(checked)
    # trimesh would fill in a concave polygon, and misreads some mixes of polygons.
    outline = [points["v"][int(corner.split("/")[0]) - 1].split()[1:4] for corner in checked]
    return "\n".join(
        f"f {checked[a]} {checked[b]} {checked[c]}"
        for a, b, c in triangulate([tuple(map(float, point)) for point in outline])
    )


def _materials(path: Path, text: str) -> dict[str, dict[str, Any]] | None:
    """By name, or None if the file names no library."""
    libraries, found = re.findall(r"^mtllib (.+)", text, re.M), {}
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


def _mesh(part: dict[str, Any], material: dict[str, Any], picture: Any) -> Mesh:
    vertices, faces = part["vertices"], part["faces"]
    if not np.isfinite(vertices).all():
        raise PatchwashError("a vertex is not three finite numbers")
    uvs, painted = getattr(part["visual"], "uv", None), part.get("vertex_colors")
    normals = part.get("vertex_normals")
    if normals is None or not np.isfinite(normals).all():
        normals = _corner_normals(vertices, faces)
    else:
        normals = normals[faces]

    # trimesh splits vertices along the seams of the UV map. They are joined again here.
    colour = np.broadcast_to(material.get("kd", _GREY), vertices.shape)
    if painted is not None:
        colour = painted / (255 if painted.max() > 1.001 else 1)
    if np.isnan(colour).any():
        raise PatchwashError("a colour is not a number")
    corners = np.concatenate([vertices[faces], normals, colour.clip(0, 1)[faces]], 2)
    rows, welded = np.unique(corners.reshape(-1, 9), axis=0, return_inverse=True)
    positions, directions, colours = torch.from_numpy(rows).float().split(3, 1)
    texture: Texture = VertexTexture(colours)
    if uvs is not None and ("picture" in material or painted is None):
        image = colours[0].view(3, 1, 1)
        if "picture" in material:
            name, scale, offset = _map_statement(" ".join(material["picture"]))
            image, uvs = picture(_beside(material["library"], name)), uvs * scale + offset
        if not (abs(uvs) < _FARTHEST_UV).all():
            raise PatchwashError("a texture coordinate is not finite, or far outside 0 to 1")
        texture = UVTexture(image, torch.tensor(uvs).float(), torch.tensor(faces))
    elif "picture" in material and painted is None:
        raise PatchwashError(f"material {material['name']!r} has a picture, but faces without UVs")
    finish = {
        name: float(np.mean(material[key]))
        for name, key in (("specular", "ks"), ("shininess", "ns"))
        if key in material
    }
    if material.get("illum") in (["0"], ["1"]) or finish.get("shininess") == 0:
        finish["specular"] = 0.0
    return Mesh(positions, torch.from_numpy(welded).view(-1, 3), texture, directions, **finish)


def _corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """F x 3 x 3: smooth, except at sharp edges."""
    positions, welded = np.unique(vertices, axis=0, return_inverse=True)
    surface = trimesh.Trimesh(positions, welded.ravel()[faces], process=False)
    smooth, flat = surface.vertex_normals[surface.faces], surface.face_normals[:, None]
    return np.where((smooth * flat).sum(2, keepdims=True) > _CREASE_COSINE, smooth, flat)
