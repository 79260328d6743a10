"""`patchwash render`."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchwash.cli import options
from patchwash.cli.console import progress_bar
from patchwash.data.atomic import write_atomically
from patchwash.data.kinds import KIND_OF_ENDING
from patchwash.errors import PatchwashError, check_choice

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from patchwash.scene.mesh import Mesh

_STILL = (".png", ".jpg", ".jpeg", ".webp")
_MOVING = (".gif", ".webp", ".mp4", ".mov", ".mkv", ".webm")
_FRAMES, _FRAMES_A_SECOND = 36, 10
_NOTHING = "nothing is in view: change --distance or the angles"

TextureFile = Annotated[
    Path | None, typer.Option(help="A picture for the garments, or for the meshes' UV maps.")
]
Materials = Annotated[
    bool, typer.Option(help="Read the meshes' MTL files, unless --texture is given.")
]


def render(
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A picture (.png, .jpg), or a turntable (.gif, .mp4, .webm)."
        ),
    ],
    texture: TextureFile = None,
    tile: Annotated[
        float | None, typer.Option(help="Repeat the texture this many times across the UV map.")
    ] = None,
    mesh: Annotated[
        list[Path] | None,
        typer.Option(help="An OBJ file to draw instead of the figure. Repeat it for several."),
    ] = None,
    materials: Materials = True,
    pose: Annotated[str | None, typer.Option(help="The figure's pose, such as walking.")] = None,
    build: Annotated[str | None, typer.Option(help="The figure's build, such as slim.")] = None,
    azimuth: Annotated[float, typer.Option(help="Degrees around; 0 is the front.")] = 0,
    elevation: Annotated[float, typer.Option(help="Degrees above the level.")] = 0,
    distance: Annotated[
        float | None,
        typer.Option(help="From the centre, in metres or the mesh's units. By default all fits."),
    ] = None,
    size: Annotated[str, typer.Option(help="In pixels: one number, or WIDTHxHEIGHT.")] = "416",
    background: Annotated[
        str, typer.Option(help="A photo, cropped to fit, or a colour such as grey or #204060.")
    ] = "white",
    shading: Annotated[str, typer.Option(help="phong or gouraud.")] = "phong",
    frames: Annotated[
        int | None, typer.Option(min=2, help=f"Of a turntable; by default {_FRAMES}.")
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Draw the built-in figure or your own meshes, as a picture or a turntable."""
    ending, sides = output.suffix.lower(), options.parse_size("--size", size)
    height, width = (sides, sides) if isinstance(sides, int) else sides
    check_choice("ending", ending, _MOVING if frames else dict.fromkeys(_STILL + _MOVING))
    count = frames or (1 if ending in _STILL else _FRAMES)
    if mesh and (pose or build):
        raise PatchwashError("--pose and --build are for the built-in figure, not for --mesh")
    if tile is not None and not (texture and 0 < tile <= 1000):
        raise PatchwashError("--tile needs --texture, and a number above 0, up to 1000")
    inputs = [texture or Path(), Path(background), *(mesh or [])]
    if output.exists() and any(path.is_file() and output.samefile(path) for path in inputs):
        raise PatchwashError(f"{output} is an input: choose another name")
    options.check_output(output, overwrite)
    from patchwash.data.animation import save_animation
    from patchwash.images import to_picture
    from patchwash.models.hardware import pick_device
    from patchwash.scene.stage import Scene

    place = pick_device(device)
    behind = _background(background, width, height).to(place)
    meshes = [each.to(place) for each in chosen_meshes(mesh, materials, pose, build, texture, tile)]
    scene = Scene(meshes, antialias=4 if width * height <= 2**20 else 2, cache_mb=0)

    def draw(angle: float) -> tuple["Image", list[float]]:
        view = scene.orbit(angle, elevation, distance, (height, width))
        drawn = scene.render(view, background=behind, shading=shading)
        return to_picture(drawn.images[0]), drawn.boxes[0].tolist()

    picture, box = draw(azimuth)

    def turn() -> Iterator["Image"]:
        yield picture
        seen = any(box)
        with progress_bar("Rendering", count) as update:
            for number in range(1, count):
                frame, outline = draw(azimuth + 360 * number / count)
                seen |= any(outline)
                yield frame
                update(number + 1)
        if not seen:
            raise PatchwashError(_NOTHING)

    if count > 1:
        save_animation(output, turn(), _FRAMES_A_SECOND)
        print(f"{count} frames: see {output}")
        return
    if not any(box):
        raise PatchwashError(_NOTHING)
    # Given a file, Pillow takes a JPEG that a full disk cut short for a whole one.
    picture.save(encoded := io.BytesIO(), KIND_OF_ENDING[ending], quality=95)
    write_atomically(output, encoded.getvalue())
    print(f"box {' '.join(f'{side:g}' for side in box)}: see {output}")


def _background(text: str, width: int, height: int) -> "Tensor":
    from PIL import Image, ImageColor, ImageOps
    from torchvision.transforms.functional import to_tensor

    from patchwash.data.pictures import read_image
    from patchwash.images import to_picture

    if Path(text).is_file():
        return to_tensor(ImageOps.fit(to_picture(read_image(Path(text))), (width, height)))
    try:
        return to_tensor(Image.new("RGB", (width, height), ImageColor.getrgb(text.strip())))
    except ValueError:
        raise PatchwashError(f"the background {text!r} is neither a file nor a colour") from None


def chosen_meshes(
    paths: list[Path] | None,
    materials: bool,
    pose: str | None,
    build: str | None,
    texture: Path | None,
    tile: float | None,
) -> list["Mesh"]:
    from patchwash.data.pictures import read_image
    from patchwash.scene.figure import BUILDS, POSES, Figure
    from patchwash.scene.obj_file import load_meshes
    from patchwash.scene.textures import UVTexture

    if not (paths or materials):
        raise PatchwashError("--no-materials is for --mesh, not for the built-in figure")
    image = read_image(texture) if texture else None
    if paths:
        meshes = [mesh for path in paths for mesh in load_meshes(path, materials and not texture)]
    else:
        meshes = Figure((pose or POSES[0]).lower(), (build or BUILDS[0]).lower()).meshes(image)
    if image is None:
        return meshes
    # Tiles keep the picture's proportions on a square map.
    repeats = (tile, tile * image.shape[2] / image.shape[1]) if tile else (1.0, 1.0)
    mapped = {
        index: replace(mesh, texture=replace(mesh.texture, image=image, repeats=repeats))
        for index, mesh in enumerate(meshes)
        if isinstance(mesh.texture, UVTexture) and (paths or mesh.texture.image is image)
    }
    if not mapped:
        raise PatchwashError("--texture needs UV coordinates, and the meshes have none")
    return [mapped.get(index, mesh) for index, mesh in enumerate(meshes)]
