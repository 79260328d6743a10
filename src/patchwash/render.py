"""A renderer whose pictures are differentiable in their textures. See docs/garments.md."""

from patchwash.scene.conversion import to_atlas, to_uv, to_vertex
from patchwash.scene.light import Light
from patchwash.scene.mesh import Mesh
from patchwash.scene.obj_file import load_meshes
from patchwash.scene.shading import shade
from patchwash.scene.stage import Scene
from patchwash.scene.textures import AtlasTexture, UVTexture, VertexTexture
from patchwash.scene.view import View

__all__ = [
    "AtlasTexture",
    "Light",
    "Mesh",
    "Scene",
    "UVTexture",
    "VertexTexture",
    "View",
    "load_meshes",
    "shade",
    "to_atlas",
    "to_uv",
    "to_vertex",
]
