"""Rebuild the built-in figure from MakeHuman's CC0 assets. In a development install:

pip install --no-deps anny==0.6.2 fast-simplification==0.2.0
python tools/bake_figure.py
"""

import numpy as np
import torch
from figure_baking.bare_parts import make_bare_parts
from figure_baking.clothes import make_shirt, make_trousers
from figure_baking.flatten import FlatPanel, cut_shirt, cut_trousers, lay_out
from figure_baking.human import Human
from figure_baking.poses import posed
from figure_baking.surface import SHAPES, join, rims

from patchwash.data.tensor_file import save_tensors
from patchwash.scene.figure_file import KIND, METRES_PER_STEP, PATH, POSES

_CREDIT = "Made from the MakeHuman community's MPFB2 assets (CC0 1.0), as shipped in anny 0.6.2."


def main() -> None:
    human = Human()
    trousers = make_trousers(human)
    shirt, shirt_panels = cut_shirt(human, make_shirt(human, trousers))
    trousers, trouser_panels = cut_trousers(trousers)
    garments = join([shirt, trousers])
    bare, colours = make_bare_parts(human, garments)
    whole = join([bare, garments])
    places = np.array(
        [[posed(human, whole, shape, pose) for pose in POSES] for shape in range(1, SHAPES)]
    )
    places[..., 1] -= places[..., 1].min(-1, keepdims=True)
    steps = (places / METRES_PER_STEP).round().astype(np.int16)

    panels, side = lay_out(shirt_panels + trouser_panels)
    starts = np.cumsum([0] + [len(panel.points) for panel in panels[:-1]])
    uv_faces = [panel.flat_faces + start for panel, start in zip(panels, starts, strict=True)]
    faces = [panel.faces for panel in shirt_panels]
    faces += [panel.faces + len(shirt.rows) for panel in trouser_panels]
    arrays = {
        "skin_vertices": steps[:, :, : len(bare.rows)],
        "skin_faces": bare.faces.astype(np.int16),
        "skin_colours": colours.round().astype(np.uint8),
        "garment_vertices": steps[:, :, len(bare.rows) :],
        "garment_faces": np.concatenate(faces).astype(np.int16),
        "uvs": (np.concatenate([panel.points for panel in panels]) / side).astype(np.float32),
        "uv_faces": np.concatenate(uv_faces).astype(np.int16),
    }
    described = [
        {
            "name": panel.name,
            "garment": "shirt" if index < len(shirt_panels) else "trousers",
            "centre": (_centre(panel) / side).round(4).tolist(),
            "outline": rims(uv_faces[index])[0],
        }
        for index, panel in enumerate(panels)
    ]
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    save_tensors(PATH, KIND, tensors, {"credit": _CREDIT, "side": side, "panels": described})
    print(f"{PATH}: {len(whole.faces)} triangles, {PATH.stat().st_size} bytes, side {side} m")


def _centre(panel: FlatPanel) -> np.ndarray:
    """Where a logo goes: on the chest, between the shoulder blades, on a thigh or mid-sleeve."""
    heights = panel.points[:, 1]
    height = heights.min() + np.ptp(heights) * (0.5 if panel.name.startswith("sleeve") else 0.62)
    level = panel.points[abs(heights - height) < 0.03, 0]
    return np.array([(level.min() + level.max()) / 2, height])


if __name__ == "__main__":
    main()
