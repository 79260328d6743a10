"""The renderer. Embree only finds the face that each sample sees, and draws nothing."""

import numpy as np
import torch
import trimesh
from common import camera_rays

import patchwash as pw
from patchwash.scene.figure import Figure
from timed import inputs
from timed.job import SETTING, Job, command, fresh, row

SIZE = 311, 417


def figure():
    return [mesh.to(SETTING.device) for mesh in Figure().meshes()]


def globe(faces):
    """Of about so many faces, with a picture on it."""
    sphere = trimesh.creation.uv_sphere(count=[round((faces / 4) ** 0.5)] * 2)
    vertices = torch.tensor(sphere.vertices, dtype=torch.float32)
    indices, image = torch.tensor(sphere.faces), inputs.pictures(1)[0].cpu()
    texture = pw.render.UVTexture(image, vertices[:, :2] / 2 + 0.5, indices)
    return pw.render.Mesh(vertices, indices, texture).to(SETTING.device)


def embree(meshes, views, samples):
    """Builds its scene, and casts ready-made rays: `samples` along each side of a pixel."""
    from embreex import mesh_construction, rtcore_scene

    arrays = [(m.vertices.cpu().numpy(), m.faces.int().cpu().numpy()) for m in meshes]
    # One view's rays serve for all, to spare memory.
    rays = [each.astype(np.float32) for each in camera_rays(views[0], samples)]

    def cast():
        scene = rtcore_scene.EmbreeScene()
        for vertices, faces in arrays:
            mesh_construction.TriangleMesh(scene, vertices, faces)
        for _ in views:
            scene.run(*rays)

    return {"Embree": cast}


@row("render.Scene", "building, and one view of {} faces", 20_000)
def build(faces):
    meshes = [globe(faces)]
    view = pw.render.Scene(meshes).orbit(31, 11, size=SIZE)
    return Job(lambda: pw.render.Scene(meshes).rasterise(view), peers=embree(meshes, [view], 2))


def _turn(scene, count, size=SIZE):
    return [scene.orbit(360 * step / count + 7, 11, size=size) for step in range(count)]


@row("render.Scene", "rendering {} new views of the figure", 3)
def render(count):
    scene = pw.render.Scene(figure(), cache_mb=0)
    views = _turn(scene, count)
    return Job(lambda: scene.render(views), peers=embree(scene.meshes, views, 2))


@row("render.shade", "with its gradient, {} views of the figure", 3)
def shade(count):
    scene = pw.render.Scene(figure())
    seen = [scene.rasterise(view) for view in _turn(scene, count)]
    colours = scene.meshes[1].texture.values.requires_grad_()
    return Job(lambda: torch.autograd.grad(pw.render.shade(seen).images.sum(), colours))


@row("render.to_vertex", "{} faces", 5000, convert=pw.render.to_vertex)
@row("render.to_uv", "{} faces", 5000, convert=pw.render.to_uv, size=1201)
@row("render.to_atlas", "{} faces", 5000, convert=pw.render.to_atlas)
def conversion(faces, convert, **options):
    mesh = globe(faces)
    return Job(lambda: convert(mesh, **options))


@row("render.load_meshes", "an OBJ file of {} faces", 10_000)
def load_meshes(faces):
    mesh, path = globe(faces).to("cpu"), fresh(".obj")
    visual = trimesh.visual.TextureVisuals(mesh.texture.uvs.numpy(), image=inputs.picture(0))
    trimesh.Trimesh(mesh.vertices, mesh.faces, visual=visual, process=False).export(path)
    peers = {"trimesh": lambda: trimesh.load(path, process=False)}
    return Job(lambda: pw.render.load_meshes(path), peers=peers)


@row("patchwash render", "a turntable of {} frames", 2)
def turntable(count):
    scene = pw.render.Scene(figure())
    run = command("render", frames=count, size="418x312", ending=".mp4")
    return Job(run, peers=embree(scene.meshes, _turn(scene, count, (312, 418)), 4))
