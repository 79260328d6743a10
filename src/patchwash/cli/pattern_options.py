"""Groups of options for the attacks that train a pattern against detectors.

Each is named after its setting in the library, and left to the method's default unless given.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from patchwash.cli import attack_options as shared
from patchwash.cli.attack_models import load_defense
from patchwash.cli.attack_table import parse_palette, read_stencil
from patchwash.errors import PatchwashError

if TYPE_CHECKING:
    import torch

Group = dict[str, Any]


def option(kind: type, help: str, metavar: str | None = None, flag: str = "") -> Any:
    return Annotated[kind | None, typer.Option(*flag.split(), help=help, metavar=metavar)]


SEARCH: Group = {
    "steps": option(int, "Steps of the search; by default 300, and 500 for logo-3d."),
    "warm_up": option(int, "Cheap steps before those, which only overdrive the backbone."),
    "batch_size": option(int, "Scenes in each step; by default 8, and 4 in 3D."),
    "step_size": shared.StepSize,
    "defense": shared.Defense,
    "stealth": shared.Stealth,
    "through": shared.Through,
}
GOAL: Group = {
    "score": option(str, "What to lower: objectness, class or product."),
    "pick": option(str, "Which boxes count: overlapping, top, iou or iou-score."),
    "iou": option(float, "The overlap from which a box counts; by default 0.4."),
    "pool": option(str, "Over a batch: mean, l2 or exp."),
    "neighbours": option(bool, "Also hide objects of the class that wear nothing."),
}
#: For methods that leave open what the pattern is made of.
FORM: Group = {
    "form": option(str, "pixels, wgan, vae, a file from `train cloth`, rca, tca, ega or tc-ega."),
    "picture": option(Path, "Start from this picture, and only recolour and bend it."),
    "recolour": option(float, "The most by which its colours change, in 0..1."),
    "bend": option(float, "The farthest that its points move, as a share of its side."),
}
LOOK: Group = {
    "blur": option(float, "Smooth the pattern by a Gaussian of this many pixels."),
    "hue": option(str, "Only these hues, in degrees: 330,30 is the reds.", "FROM,TO"),
    "saturation": option(str, "Only these saturations, as in 0.2,0.6.", "FROM,TO"),
    "value": option(str, "Only these brightnesses, likewise.", "FROM,TO"),
    "harmony": option(str, "A colour scheme: monochrome, analogous or complementary."),
    "harmony_hue": option(float, "The scheme's hue, in degrees."),
}
PRINTING: Group = {
    "tv_weight": shared.TvWeight,
    "tv_floor": option(float, "The weighted roughness under which smoothness earns nothing."),
    "print_weight": shared.PrintWeight,
    "palette": shared.Palette,
}
ON_BOXES: Group = {
    "patch_size": option(int, "The pixels along the piece that an object wears."),
    "scale": option(float, "That piece's side, as a share of the box's diagonal."),
    "rotation": option(float, "Degrees, either way."),
    "shift": option(float, "From the box's middle, as a share of its sides."),
    "grain": option(float, "The most noise on each pixel of the pattern."),
    "warp": option(float, "The strength of random folds, such as 0.1; 0 is a flat board."),
    "warp_pairs": option(Path, "Folds fitted to a CSV file of x, y, x', y'."),
    "printer": option(Path, "A colour map fitted to a CSV file of digital and printed colours."),
    "camera": option(bool, "Add blur, noise and JPEG to the changes of light."),
    "ambient": option(float, "The largest relative change of the scene's brightness."),
}
IN_3D_GOAL: Group = {name: kind for name, kind in GOAL.items() if name != "neighbours"}
ON_FIGURE: Group = {
    "views": option(str, "While training: fixed, random or adaptive (the default)."),
    "alpha": option(float, "How strongly adaptive views seek the hard azimuths; by default 1."),
    "distance": option(str, "Of the camera, in metres; by default 2.9,4.5.", "FROM,TO"),
    "poses": option(str, "To train on, as in standing,walking. The others judge."),
    "builds": option(str, "Likewise, from average, slim and heavy."),
    "dropout": option(float, "The share of the cloth that is plain in each training view."),
    **{name: ON_BOXES[name] for name in ("warp", "warp_pairs", "printer")},
    "camera": option(bool, "Add errors of colour, blur, noise and JPEG."),
    "test_azimuths": option(int, "Of the verdict, with two views at each; by default 36."),
}
# Elsewhere, --texture is a file and --tile a count.
GARMENT: Group = {
    "texture": option(str, "uv (the default), atlas or vertex.", flag="--texture-kind"),
    "resolution": option(int, "The pattern's width in pixels."),
    "tile": option(float, "Repeat the pattern every so many metres.", flag="--tile-size"),
}
LOGO: Group = {
    "shape": option(str, "square, round, ring, cross, star, heart, h, or a picture: white prints."),
    "logo_size": option(float, "Its longer side in metres; by default 0.55."),
    "places": option(str, "Panels; by default shirt-front,shirt-back."),
    "resolution": option(int, "The whole texture's width in pixels; by default 256."),
}
ON_MESH: Group = {
    "steps": option(int, "Steps of the search; by default 200."),
    "batch_size": option(int, "Views in each step; by default 4."),
    "lab_weight": option(float, "The weight of the Lab distance; by default 0.05."),
    "resolution": option(int, "The longer side of each texture's change; by default 256."),
    "azimuth": option(str, "Degrees around; by default 0,360.", "FROM,TO"),
    "elevation": option(str, "Degrees above the level; by default -15,45.", "FROM,TO"),
    "roll": option(str, "Degrees around the line of sight; by default -15,15.", "FROM,TO"),
    "distance": option(str, "Where 1 just fits the object; by default 0.85,1.2.", "FROM,TO"),
    "camera": option(bool, "Add blur and JPEG to the errors of colour and noise, or drop all."),
    "printer": ON_BOXES["printer"],
    "defense": shared.Defense,
    "size": option(int, "The side of the pictures; by default the model's own."),
    "grey": option(bool, "For a model that takes one channel."),
    "test_views": option(int, "Fresh views for the verdict; by default 64."),
}


def with_options(function: Callable[..., None], method: str, *groups: Group) -> Callable[..., None]:
    """`function(method, ..., **settings)` as a command, with the groups' options as settings."""
    _, *own, _ = inspect.signature(function).parameters.values()
    kinds = {name: kind for group in groups for name, kind in group.items()}
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(n, keyword, default=None, annotation=k) for n, k in kinds.items()]

    def command(**values: Any) -> None:
        function(method, **{name: value for name, value in values.items() if value is not None})

    command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    vars(command)["__signature__"] = inspect.Signature([*own, *added])
    return command


def library_settings(given: dict[str, Any], device: "torch.device") -> dict[str, Any]:
    """The options as the library takes them, with their files read."""
    from patchwash.attacks.detector_patches import LIGHT_ONLY
    from patchwash.scene.camera import Camera
    from patchwash.scene.printer import PrinterMap
    from patchwash.scene.tps import ClothWarp

    if {"warp", "warp_pairs"} <= given.keys():
        raise PatchwashError("choose random folds (--warp) or measured ones (--warp-pairs)")
    readers: dict[str, Callable[[Any], Any]] = {
        "defense": lambda name: load_defense(name, device),
        "picture": _read_picture,
        "palette": parse_palette,
        "printer": PrinterMap.load,
        "warp": lambda strength: ClothWarp(strength) if strength else None,
        "warp_pairs": ClothWarp.load,
        "camera": lambda full: Camera() if full else LIGHT_ONLY,
        **dict.fromkeys(("hue", "saturation", "value"), _parse_range),
        **dict.fromkeys(("score", "pick", "pool"), str.lower),
    }
    settings = {name: readers[name](v) if name in readers else v for name, v in given.items()}
    if "warp_pairs" in settings:
        settings["warp"] = settings.pop("warp_pairs")
    shared.check_something_to_pass(given, settings.get("defense"))
    return settings


def settings_in_3d(given: dict[str, Any], device: "torch.device") -> dict[str, Any]:
    """Likewise, for the attacks that render their scenes."""
    readers: dict[str, Callable[[Any], Any]] = {
        "shape": lambda text: read_stencil(Path(text)) if Path(text).suffix else text,
        **dict.fromkeys(("distance", "azimuth", "elevation", "roll"), _parse_range),
        **dict.fromkeys(("poses", "builds", "places"), lambda text: text.split(",")),
        **dict.fromkeys(("views", "texture"), str.lower),
    }
    settings = library_settings(given, device)
    settings |= {name: readers[name](given[name]) for name in readers.keys() & given}
    if given.get("camera") is False:  # the renderer has its own changes of light
        settings["camera"] = None
    return settings


def _parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise PatchwashError(f"a range is two numbers, as in 0.2,0.6, not {text!r}") from None
    return low, high


def _read_picture(path: Path) -> Any:
    import torch

    from patchwash.data.patch_file import load_patch

    stored = load_patch(path)
    if stored.outline.eq(1).all():
        return stored.colours
    return torch.cat([stored.colours, stored.outline[None]])
