"""The renderer's speed and its agreement with ray casting, on the built-in figure and one thread.

The section `pytorch3d` needs PYTORCH3D_PYTHON: the path of a Python that has PyTorch3D.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import trimesh
from common import camera_rays, header, row, run_sections
from trimesh.ray.ray_pyembree import RayMeshIntersector

from patchwash.allocator import keep_freed_memory
from patchwash.render import Scene, shade, to_atlas, to_vertex
from patchwash.scene.figure import Figure

torch.set_num_threads(1)
torch.manual_seed(0)
MESHES = Figure().meshes(torch.rand(3, 512, 512))
GARMENTS = MESHES[1]
WHOLE = trimesh.util.concatenate(
    [trimesh.Trimesh(m.vertices, m.faces, process=False) for m in MESHES]
)


def _uv(side):
    return replace(GARMENTS.texture, image=torch.rand(3, side, side))


def _milliseconds(texture, cached, size=416, batch=1, antialias=2):
    """Median CPU time of a view over a photo and its gradient, over 12 azimuths, 3 times each."""
    scene = Scene(MESHES, antialias, cache_mb=256 * cached)
    views = [scene.orbit(30 * step, 10, size=size) for step in range(12)]
    photos, upstream = torch.rand(2, batch, 3, size, size)
    values, times = texture.values.requires_grad_(), []
    for first in range(0, 48 * batch, batch):
        started = time.process_time()
        seen = [scene.rasterise(views[(first + k) % 12]) for k in range(batch)]
        torch.autograd.grad(shade(seen, {1: texture}, background=photos).images, values, upstream)
        times.append(time.process_time() - started)
    return 1000 * statistics.median(times[12:]) / batch


def speed():
    """Forward and backward, in CPU ms a view (targets at 416 px: 30 uncached, 8 cached)"""
    header("Picture", "Texture", "Views a step", "Uncached", "Cached")

    def measure(name, texture, size=416, batch=1):
        timed = partial(_milliseconds, texture, size=size, batch=batch)
        row(size, name, batch, f"{timed(False):.1f}" if batch == 1 else "", f"{timed(True):.1f}")

    measure("UV, 512 px, default allocator", _uv(512))
    keep_freed_memory()
    for side in (256, 512, 1024):
        measure(f"UV, {side} px", _uv(side))
    measure("UV, 512 px, offsets", replace(_uv(512), offsets=torch.rand(2, 16, 16) / 100))
    measure("Atlas, 4 x 4", to_atlas(GARMENTS))
    measure("Vertex", to_vertex(GARMENTS))
    measure("UV, 512 px", _uv(512), batch=4)
    for side in (512, 1024):
        measure(f"UV, {side} px", _uv(side), 256, 8)
    scene = Scene(MESHES)
    for size in (256, 416):
        kept = [scene.rasterise(scene.orbit(30 * step, 10, size=size)).nbytes for step in range(12)]
        print(
            f"\n{len(WHOLE.faces)} faces; a view at {size} px keeps {np.mean(kept) / 2**20:.2f} MB"
        )


def _faces_seen(scene, view):
    seen = scene.rasterise(view)
    faces = np.full(view.size[0] * view.size[1], -1)
    for index, part in seen.parts.items():
        faces[part.pixel] = part.spots.face + seen.geometry.first_face[index]
    return faces


def _agreement(ours, theirs):
    return (ours == theirs)[(ours >= 0) | (theirs >= 0)]


def visibility():
    """Covered pixels that see the same face as Embree's ray (target: 99.9%)"""
    scene, caster = Scene(MESHES, antialias=1), RayMeshIntersector(WHOLE)
    header("Camera", "Pixels", "Agreement, %", "Worst view, %")
    for name, distance, near in (
        ("Whole figure", None, 0.03),
        ("Cut by the near plane", 0.4, 0.35),
    ):
        same = []
        for step in range(8):
            view = replace(scene.orbit(45 * step + 3, 10 * step - 30, distance), near=near)
            hits = caster.intersects_first(*camera_rays(view))
            same.append(_agreement(_faces_seen(scene, view), hits))
        worst, together = min(each.mean() for each in same), np.concatenate(same)
        row(name, len(together), f"{100 * together.mean():.3f}", f"{100 * worst:.3f}")


def pytorch3d():
    """Against PyTorch3D's CPU build: 416 px, a 512 px texture, uncached (target: 500 times)"""
    if not (python := os.environ.get("PYTORCH3D_PYTHON")):
        sys.exit("set PYTORCH3D_PYTHON to a Python that has PyTorch3D")
    scene, texture = Scene(MESHES, antialias=1), GARMENTS.texture
    view = scene.orbit(30, 10)
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "scene.npz"), Path(folder, "result.npz")
        skin = np.zeros_like(MESHES[0].faces.numpy())  # a scene there has one form of texture
        np.savez(
            given,
            vertices=WHOLE.vertices,
            faces=WHOLE.faces,
            image=texture.image.permute(1, 2, 0).numpy(),
            uvs=texture.uvs.numpy(),
            uv_faces=np.concatenate([skin, texture.uv_faces.numpy()]),
            intrinsics=view.intrinsics,
            pose=view.pose,
        )
        subprocess.run(
            [python, Path(__file__).with_name("render_pytorch3d.py"), given, result], check=True
        )
        theirs = dict(np.load(result))
    keep_freed_memory()
    peer, ours = 1000 * theirs["seconds"], _milliseconds(_uv(512), cached=False)
    same = _agreement(_faces_seen(scene, view), theirs["faces"].ravel()).mean()
    header(f"PyTorch3D {theirs['version']}, ms", "patchwash, ms", "Times faster", "Same face, %")
    row(f"{peer:.0f}", f"{ours:.1f}", f"{peer / ours:.0f}", f"{100 * same:.2f}")


if __name__ == "__main__":
    run_sections(speed, visibility, pytorch3d)
