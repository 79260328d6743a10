"""A mesh's texture in another form. Each result is differentiable in the original's colours."""

import math

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least
from patchwash.scene.mesh import Mesh
from patchwash.scene.raster import Triangles, face_and_nearness, nearest
from patchwash.scene.textures import (
    AtlasTexture,
    Spots,
    UVTexture,
    VertexTexture,
    colours_at,
    pick,
)

_SPOTS_AT_ONCE = 1 << 18


def to_vertex(mesh: Mesh) -> VertexTexture:
    """Each vertex takes the mean of what its faces show there."""
    corners = torch.eye(3)[1:] * 0.9997 + 1e-4  # just inside, so as not to cross a picture's edge
    colours = _on_every_face(mesh, corners, torch.zeros(2, 2, 3)).flatten(0, 1)
    owners = mesh.faces.flatten()
    total = colours.new_zeros(len(mesh.vertices), 3).index_add(0, owners, colours)
    return VertexTexture(total / owners.bincount(minlength=len(total)).clamp_min(1)[:, None])


def to_atlas(mesh: Mesh, resolution: int = 4) -> AtlasTexture:
    """`resolution` x `resolution` texels for each face."""
    check_at_least(1, resolution=resolution)
    # A picture's coarse levels mix in what lies beside a face, so it is read in smaller spots.
    split = 2 if isinstance(mesh.texture, UVTexture) else 1
    side = resolution * split
    centres = (torch.arange(side) + 0.5) / side
    square = torch.stack(torch.meshgrid(centres, centres, indexing="xy")).flatten(1)
    lesser = torch.stack([square[0] < square[1], square[0] >= square[1]]).float()
    slopes = (torch.eye(2)[:, :, None] - lesser / 2) / side
    colours = _on_every_face(mesh, square - square.amin(0) / 2, slopes)
    return AtlasTexture(colours.unflatten(1, (resolution, split, resolution, split)).mean((2, 4)))


def to_uv(mesh: Mesh, size: int = 1024, layout: UVTexture | None = None) -> UVTexture:
    """A square picture in the UV coordinates of `layout`, or else with a cell for each face.

    Texels outside every face continue their cell's face, or copy the nearest texel of the layout,
    so that filtering draws in no other colour. Where faces overlap, one of them wins.
    """
    check_at_least(1, size=size)
    if layout:
        layout.check_fits(len(mesh.vertices), len(mesh.faces))
        uvs, uv_faces = layout.uvs, layout.uv_faces
        if uvs.min() < -1e-3 or uvs.max() > 1 + 1e-3:
            raise PatchwashError("a layout to bake into must lie within 0 to 1")
        triangles = _flattened(uvs, uv_faces, size)
        face, nearness = face_and_nearness(nearest(triangles, size, size, near=0.5))
        face = face.masked_fill(nearness == 0, -1)
    else:
        uvs, uv_faces, face = _cells(mesh, size)
        triangles = _flattened(uvs, uv_faces, size)
    texel = (face.flatten() >= 0).nonzero()[:, 0]
    if not len(texel):
        raise PatchwashError(f"the layout's faces cover no texel at {size} px")
    spots = triangles.spots(face.flatten()[texel], texel % size, texel // size, 1.0)
    spots = spots._replace(weights=spots.corner_weights()[1:])
    outside = (face < 0).cpu().numpy()
    closest = distance_transform_edt(outside, return_distances=False, return_indices=True)
    source = torch.from_numpy(np.ravel_multi_index(tuple(closest), outside.shape)).to(texel)
    return UVTexture(pick(_colours(mesh, spots), torch.searchsorted(texel, source)), uvs, uv_faces)


def _flattened(uvs: Tensor, uv_faces: Tensor, size: int) -> Triangles:
    u, v = uvs.float().T
    points = torch.stack([u * size - 0.5, (1 - v) * size - 0.5, torch.ones_like(u)])
    return Triangles.between(pick(points, uv_faces.T))


def _cells(mesh: Mesh, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """UVs, their faces, and the face whose cell each texel lies in, or -1."""
    count, device = len(mesh.faces), mesh.faces.device
    across = math.ceil(math.sqrt(count))
    cell = size // across
    if cell < 5:
        raise PatchwashError(f"{count} faces need a size of {5 * across} at least, or a layout")
    number = torch.arange(count, device=device)
    origins = torch.stack([number % across, number // across], 1) * cell
    corners = torch.tensor([[1, 1], [cell - 1, 1], [1, cell - 1]], device=device)
    uvs = (origins[:, None] + corners).flatten(0, 1) / size
    column = torch.arange(size, device=device) // cell
    face = column.flip(0)[:, None] * across + column
    face.masked_fill_((face >= count) | (column >= across), -1)
    return uvs, torch.arange(3 * count, device=device).view(-1, 3), face


def _on_every_face(mesh: Mesh, weights: Tensor, slopes: Tensor) -> Tensor:
    """F x K x 3 colours at the same K spots of each face."""
    count, device = len(mesh.faces), mesh.faces.device
    face = torch.arange(count, device=device).repeat_interleave(weights.shape[1])
    spots = Spots(face, weights.to(device).tile(count), slopes.to(device).tile(count))
    return _colours(mesh, spots).T.reshape(count, -1, 3)


def _colours(mesh: Mesh, spots: Spots) -> Tensor:
    batches = zip(*(each.split(_SPOTS_AT_ONCE, -1) for each in spots), strict=True)
    taps = (mesh.texture.taps(mesh.faces, Spots(*batch)) for batch in batches)
    return torch.cat([colours_at([(mesh.texture, each)])[0] for each in taps], 1)
