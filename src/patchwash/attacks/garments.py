"""Whole garments and logos that hide the built-in figure from detectors, from every side.

Wang et al., "Can 3D Adversarial Logos Cloak Humans?" (2020).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from patchwash.attacks.fitting import GarmentResult, fit
from patchwash.data.patch_file import StoredPatch
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.models.detectors.detector import Detector
from patchwash.scene.backdrops import Backdrops, Photos
from patchwash.scene.figure import BUILDS
from patchwash.scene.studio import Names, listed
from patchwash.threats.baked import Baked
from patchwash.threats.layouts import AllOver, Logo
from patchwash.threats.look import Look
from patchwash.threats.pattern import Pattern, Size

TEXTURES = ("uv", "atlas", "vertex")
_SEAMLESS = ("tca", "tc-ega")
_SIDE, _BAKED_SIDE, _TILE_SIDE, _TILE_METRES = 128, 192, 64, 0.8
LOGO_DEFAULTS = {"builds": BUILDS[:2], "tv_weight": 0.5, "steps": 500}


@dataclass(frozen=True)
class _BakedLook(Look):
    kind: str = "atlas"

    def pattern(self, size: Size, generator: Tensor | None = None) -> Pattern:
        return Baked(self.kind, size)


def garment(
    detector: Detector | Sequence[Detector],
    backgrounds: Photos | Backdrops = None,
    *,
    texture: str = "uv",
    resolution: int | None = None,
    tile: float | None = None,
    **options: Any,
) -> GarmentResult:
    """Train the whole T-shirt and trousers, and judge them in poses and photos not trained on.

    `texture` says what is optimised: a "uv" picture, an "atlas" of faces or "vertex" colours.
    `resolution` is the pattern's width in pixels. With `tile`, it repeats every so many metres.
    See docs/garments.md and `patchwash attack garment --help` for the other options.
    """
    check_choice("texture", texture, TEXTURES)
    check_at_least(1, resolution=resolution)
    look = _look(options)
    if texture != "uv":
        if look.picture is not None or look != Look() or tile is not None:
            raise PatchwashError(
                f"tiles, forms and colour limits need texture='uv', not {texture!r}"
            )
        look, resolution = _BakedLook(kind=texture), resolution or _BAKED_SIDE
    if look.form == "tc-ega" and resolution not in (None, _TILE_SIDE):
        raise PatchwashError(f"tc-ega's tile is {_TILE_SIDE} px wide: leave resolution out")
    if look.form in ("rca", "ega") and tile is not None:
        raise PatchwashError(f"{look.form} does not repeat: leave tile out, or use tca or tc-ega")
    if look.form in _SEAMLESS and tile is None:
        tile = _TILE_METRES
    height = width = resolution or (_SIDE if tile is None else _TILE_SIDE)
    if look.picture is not None:
        height = max(1, round(width * look.picture.shape[-2] / look.picture.shape[-1]))
    recipe = {"method": "garment", "texture": texture, "resolution": width, "tile": tile}
    return fit(detector, backgrounds, look, AllOver((height, width), tile), recipe, options)


def logo_3d(
    detector: Detector | Sequence[Detector],
    backgrounds: Photos = None,
    *,
    shape: str | Tensor | None = None,
    logo_size: float = 0.55,
    places: Names = ("shirt-front", "shirt-back"),
    resolution: int = 256,
    **options: Any,
) -> GarmentResult:
    """Train one logo, `logo_size` metres long, and judge it on a build that it was not trained on.

    `shape` is a name or an H x W mask; by default a square, or the shape of a given `picture`.
    `places` are panels of the plain clothes, whose texture is `resolution` pixels wide.
    """
    look = _look(options)
    if shape is None:
        shape = "square" if look.picture is None else look.picture.new_ones(look.picture.shape[-2:])
    layout = Logo(shape, logo_size, places, resolution)
    recipe = {
        "method": "logo-3d",
        "shape": shape if isinstance(shape, str) else "free",
        "logo_size": logo_size,
        "places": listed(places),
    }
    return fit(detector, backgrounds, look, layout, recipe, LOGO_DEFAULTS | options)


def is_garment(stored: StoredPatch) -> bool:
    """Whether a picture is the figure's UV texture, by its recipe."""
    return stored.recipe.get("method") in ("garment", "logo-3d")


def _look(options: dict[str, Any]) -> Look:
    return Look(**{name: options[name] for name in vars(Look()) if name in options})
