"""What each pixel of a view sees. It depends on neither textures nor lights, so it can be kept."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from patchwash.scene.mesh import Mesh
from patchwash.scene.mipmap import Taps
from patchwash.scene.raster import Triangles, cross, face_and_nearness, nearest
from patchwash.scene.textures import Spots, Texture, pick
from patchwash.scene.view import View

# Samples of one pixel are shaded as one unless their faces differ by more than these.
_CREASE_COSINE = 0.7
_GAP_IN_PIXELS = 4.0
_UNIT = 32000
_TAP_BYTES = 64  # for a fragment: eight indices and eight weights


class Geometry(NamedTuple):
    """The meshes of a scene as one, with coordinates first."""

    meshes: tuple[Mesh, ...]
    vertices: Tensor  #: 3 x V
    normals: Tensor  #: 3 x V
    faces: Tensor  #: 3 x F
    face_normals: Tensor  #: 3 x F
    owner: Tensor  #: F indices of meshes
    first_vertex: list[int]
    first_face: list[int]

    @classmethod
    def of(cls, meshes: tuple[Mesh, ...]) -> Self:
        counts = torch.tensor([[0, 0], *([len(m.vertices), len(m.faces)] for m in meshes)])
        first_vertex, first_face = counts.cumsum(0).T.tolist()
        vertices = torch.cat([mesh.vertices.detach().float().T for mesh in meshes], 1)
        normals = torch.cat([mesh.vertex_normals().detach().float().T for mesh in meshes], 1)
        faces = torch.cat([m.faces.T + first_vertex[i] for i, m in enumerate(meshes)], 1)
        first, second, third = pick(vertices, faces).unbind(1)
        flat = unit(cross(unit(second - first), unit(third - first)))
        owner = torch.repeat_interleave(counts[1:, 1]).int().to(faces.device)
        return cls(meshes, vertices, normals, faces, flat, owner, first_vertex, first_face)


class Fragments(NamedTuple):
    """The P pieces of pixels that one mesh covers."""

    pixel: Tensor  #: P, counted along the rows
    coverage: Tensor  #: P shares of a pixel
    spots: Spots
    packed: Tensor  #: `directions` in 16 bits

    def directions(self) -> Tensor:
        """2 x 3 x P in the camera's axes: normals of the side seen, and its rays' reflections."""
        return self.packed.float().mul_(1 / _UNIT).view(2, 3, -1)


@dataclass(frozen=True, eq=False)
class Visibility:
    geometry: Geometry
    view: View
    parts: dict[int, Fragments]  #: by index, for the meshes that are seen
    box: Tensor  #: x1, y1, x2, y2 of all that is seen; zeros if nothing is
    #: For each mesh: a layout's stamp, its taps, and the layout, so that its ids stay unique.
    _latest: dict[int, tuple[object, Taps, object]] = field(default_factory=dict, repr=False)

    @property
    def meshes(self) -> tuple[Mesh, ...]:
        return self.geometry.meshes

    @property
    def nbytes(self) -> int:
        """With room for the taps that it will keep."""
        parts = self.parts.values()
        own = sum(t.nbytes for p in parts for t in (p.pixel, p.coverage, p.packed, *p.spots))
        return own + _TAP_BYTES * sum(len(part.pixel) for part in parts)

    def taps(self, index: int, texture: Texture) -> Taps:
        """Where a mesh's fragments read this texture. Kept while only the colours change."""
        where, layout = (self.meshes[index].faces, self.parts[index].spots), texture.layout()
        # Tensors made in inference mode do not count their changes.
        if layout is None or any(isinstance(t, Tensor) and t.is_inference() for t in layout):
            return texture.taps(*where)
        stamp = [(id(t), t._version) if isinstance(t, Tensor) else t for t in layout]
        if index not in self._latest or self._latest[index][0] != stamp:
            with torch.inference_mode(False):  # or a later backward pass could not use them
                self._latest[index] = stamp, texture.taps(*where), layout
        return self._latest[index][1]


def find_visibility(geometry: Geometry, view: View, samples: int) -> Visibility:
    """Test `samples` x `samples` points in each pixel."""
    pose, lens = (geometry.vertices.new_tensor(each) for each in (view.pose, view.intrinsics))
    seen_from_camera = transform(pose[:, :3], geometry.vertices) + pose[:, 3:]
    left, top, width, height = _window(transform(lens, seen_from_camera), view)
    lens[:2, 2] += lens.new_tensor([0.5 - left, 0.5 - top])
    lens[:2] *= samples
    lens[:2, 2] -= 0.5  # now the window's samples lie at whole numbers
    triangles = Triangles.between(pick(transform(lens, seen_from_camera), geometry.faces))
    keys = nearest(triangles, height * samples, width * samples, view.near)
    keys = keys.view(height, samples, width, samples).permute(1, 3, 0, 2).reshape(samples**2, -1)
    pixel = keys.amax(0).nonzero()[:, 0]
    if not len(pixel):
        return Visibility(geometry, view, {}, pose.new_zeros(4))

    face, nearness = face_and_nearness(pick(keys, pixel))
    whole = _is_one_surface(geometry, face, nearness, view.intrinsics[0][0])
    kept = (nearness > 0) & ~whole
    kept[0] |= whole
    sample, which = kept.nonzero().unbind(1)
    face = face.flatten().index_select(0, sample * len(pixel) + which)
    pixel, whole = pixel.index_select(0, which), whole.index_select(0, which).float()
    row = pixel // width
    column = pixel - row * width
    side = whole * (samples - 1) + 1  # of the fragment, in samples
    within = torch.cartesian_prod(*[torch.arange(samples).to(side)] * 2).T.flip(0)
    low = torch.stack([column, row]).float() * samples + pick(within, sample)
    box = torch.cat([low.amin(1), (low + side).amax(1)]) / samples + low.new_tensor([left, top] * 2)
    x, y = low + (side - 1) / 2

    spots = triangles.spots(face, x, y, side)
    normals = _normals(geometry, pose, triangles, spots)
    rays = transform(lens.cpu().inverse().to(x), torch.stack([x, y, torch.ones_like(x)]))
    packed = torch.cat([normals, reflected(unit(rays), normals)]).mul_(_UNIT).round_().short()
    pixel = ((row + top) * view.size[1] + column + left).int()
    coverage, owner, parts = (side / samples).square(), geometry.owner.index_select(0, face), {}
    for index in owner.bincount().nonzero()[:, 0].tolist():
        own = (owner == index).nonzero()[:, 0]
        own_face = face.index_select(0, own) - geometry.first_face[index]
        slopes = pick(spots.slopes.flatten(0, 1), own).view(2, 2, -1)
        own_spots = Spots(own_face, pick(spots.weights, own), slopes)
        parts[index] = Fragments(
            pixel.index_select(0, own), coverage.index_select(0, own), own_spots, pick(packed, own)
        )
    return Visibility(geometry, view, parts, box)


def _window(projected: Tensor, view: View) -> tuple[int, int, int, int]:
    """Left, top, width and height of the pixels that may be covered; one at least."""
    height, width = view.size
    if projected[2].min() < view.near:
        return 0, 0, width, height
    points, last = projected[:2] / projected[2], projected.new_tensor([width - 1, height - 1])
    ends = torch.stack([points.amin(1).floor(), points.amax(1).ceil()]).clamp_min(0).minimum(last)
    (left, top), (right, bottom) = ends.long().tolist()
    return left, top, right - left + 1, bottom - top + 1


def _is_one_surface(geometry: Geometry, face: Tensor, nearness: Tensor, focal: float) -> Tensor:
    """For samples x P faces, whether no outline, overlap or crease runs through the pixel."""
    farthest, closest = nearness.amin(0), nearness.amax(0)
    lowest, highest = face.amin(0), face.amax(0)
    one_mesh = geometry.owner.index_select(0, lowest) == geometry.owner.index_select(0, highest)
    normals = pick(geometry.face_normals, face)
    smooth = (normals * normals[:, :1]).sum(0).amin(0) > _CREASE_COSINE
    joined = closest < farthest * (1 + _GAP_IN_PIXELS / focal)
    return (farthest > 0) & ((lowest == highest) | (one_mesh & smooth & joined))


def _normals(geometry: Geometry, pose: Tensor, triangles: Triangles, spots: Spots) -> Tensor:
    corners = pick(geometry.normals, pick(geometry.faces, spots.face))
    normals = corners.mul_(spots.corner_weights()).sum(1)
    handedness = -torch.linalg.det(pose[:, :3].cpu()).item()
    front = pick(geometry.face_normals * (handedness * triangles.volume.sign()), spots.face)
    # Where the vertices' normals cancel, as on a sheet stored with both sides, the face's decides.
    normals = (normals * (normals * front).sum(0).sign()).add_(front, alpha=1e-4)
    return unit(transform(pose[:, :3], normals))


def transform(matrix: Tensor, points: Tensor) -> Tensor:
    """`matrix @ points`, in full precision even under autocast or TF32."""
    x, y, z = matrix[:, :, None].unbind(1)
    return (x * points[0]).addcmul_(y, points[1]).addcmul_(z, points[2])


def reflected(rays: Tensor, normals: Tensor) -> Tensor:
    return torch.addcmul(rays, normals, (rays * normals).sum(0), value=-2)


def unit(vectors: Tensor) -> Tensor:
    return vectors * vectors.square().sum(0).clamp_min_(1e-30).rsqrt_()
