"""The methods of `patchwash attack` that are commands with options of their own."""

from collections.abc import Callable

from patchwash.cli.attack_figure import attack_figure
from patchwash.cli.attack_flat import attack_flat
from patchwash.cli.attack_mesh import attack_mesh
from patchwash.cli.pattern_options import (
    FORM,
    GARMENT,
    GOAL,
    IN_3D_GOAL,
    LOGO,
    LOOK,
    ON_BOXES,
    ON_FIGURE,
    ON_MESH,
    PRINTING,
    SEARCH,
    Group,
)

_TEXTURE = (SEARCH, GOAL, ON_BOXES, PRINTING, LOOK)
_PATCH = (*_TEXTURE, FORM)
_WORN = (ON_FIGURE, SEARCH, IN_3D_GOAL, PRINTING, LOOK, FORM)

#: Each method's function, the groups of options that it takes, and what its help says.
ROUTES: dict[str, tuple[Callable[..., None], tuple[Group, ...], str]] = {
    "detector-patch": (attack_flat, _PATCH, "Hide objects with a patch worn on their boxes."),
    "thys": (attack_flat, _PATCH, "Thys et al.'s smooth, printable patch on each box."),
    "t-shirt": (attack_flat, _PATCH, "Xu et al.'s patch on folding cloth, through a camera."),
    "rca": (attack_flat, _TEXTURE, "A cloth that works wherever it is cut (Hu et al.)."),
    "tca": (attack_flat, _TEXTURE, "A seamless tile that works wherever it is cut (Hu et al.)."),
    "ega": (attack_flat, _TEXTURE, "An endless texture from a trained generator (Hu et al.)."),
    "tc-ega": (attack_flat, _TEXTURE, "The best seamless tile of such a generator (Hu et al.)."),
    "garment": (attack_figure, (GARMENT, *_WORN), "Clothes that hide a figure from every side."),
    "logo-3d": (attack_figure, (LOGO, *_WORN), "Wang et al.'s logo on a figure's chest and back."),
    "eot-3d": (attack_mesh, (ON_MESH,), "Repaint a mesh against a classifier (Athalye et al.)."),
}
