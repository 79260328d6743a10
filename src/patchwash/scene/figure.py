"""The built-in person, in a T-shirt and trousers that share one texture."""

from dataclasses import dataclass

from torch import Tensor

from patchwash.errors import check_choice
from patchwash.images import as_float
from patchwash.scene.figure_file import BUILDS, METRES_PER_STEP, POSES, stored_figure
from patchwash.scene.mesh import Mesh
from patchwash.scene.panels import plain_texture
from patchwash.scene.textures import UVTexture, VertexTexture, check_shape

__all__ = ["BUILDS", "POSES", "Figure"]


@dataclass(frozen=True)
class Figure:
    """In metres, standing on y = 0 and facing +z. All figures have the same faces and UVs."""

    pose: str = POSES[0]
    build: str = BUILDS[0]

    def __post_init__(self) -> None:
        check_choice("pose", self.pose, POSES)
        check_choice("build", self.build, BUILDS)

    def meshes(self, garment_texture: Tensor | None = None) -> list[Mesh]:
        """[skin, garments], on the device of the 3 x H x W texture. None gives plain clothes."""
        image = plain_texture(256) if garment_texture is None else garment_texture
        check_shape("a garment texture", image, 3, "H", "W")
        stored, build, pose = stored_figure()[0], BUILDS.index(self.build), POSES.index(self.pose)

        def mesh(part: str, texture: UVTexture | VertexTexture) -> Mesh:
            vertices = stored[f"{part}_vertices"][build, pose].float() * METRES_PER_STEP
            return Mesh(vertices, stored[f"{part}_faces"].long(), texture).to(image.device)

        return [
            mesh("skin", VertexTexture(as_float(stored["skin_colours"][build]))),
            mesh("garment", UVTexture(image, stored["uvs"].clone(), stored["uv_faces"].long())),
        ]
