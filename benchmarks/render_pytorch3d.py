"""PyTorch3D's side of `render.py`, which runs it in PyTorch3D's own environment.

The settings are its quickest: one face a pixel, no blur, hard shading, no gradient for geometry.
"""

import sys
import time

import numpy as np
import pytorch3d
import torch
from pytorch3d import renderer
from pytorch3d.structures import Meshes
from pytorch3d.utils import cameras_from_opencv_projection

torch.set_num_threads(1)
given = {name: torch.from_numpy(array)[None] for name, array in np.load(sys.argv[1]).items()}
pose, lens = given["pose"].float(), given["intrinsics"].float()
lens[:, :2, 2] += 0.5  # its pixels' centres lie at halves
cameras = cameras_from_opencv_projection(
    pose[..., :3], pose[..., 3], lens, torch.tensor([[416, 416]])
)
image = given["image"].requires_grad_()
texture = renderer.TexturesUV(image, given["uv_faces"], given["uvs"])
mesh = Meshes(given["vertices"].float(), given["faces"], texture)


def step(size):
    settings = renderer.RasterizationSettings(size, blur_radius=0, faces_per_pixel=1)
    fragments = renderer.MeshRasterizer(cameras, settings)(mesh)
    torch.autograd.grad(renderer.HardPhongShader(cameras=cameras)(fragments, mesh).sum(), image)
    return fragments.pix_to_face.numpy()


step(8)  # normals and other work that it does once
started = time.process_time()
faces = step(416)
np.savez(
    sys.argv[2], seconds=time.process_time() - started, faces=faces, version=pytorch3d.__version__
)
