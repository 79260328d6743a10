"""Redraw the README's picture from the demo: python tools/readme_picture.py

The photo is scikit-image's "Chelsea the cat", CC0 by Stefan van der Walt.
"""

from pathlib import Path

from matplotlib.figure import Figure

from patchwash.audit.demo import STAGES, run_demo
from patchwash.images import to_picture
from patchwash.models.hardware import pick_device

PICTURE = Path(__file__).parents[1] / "docs" / "before-after.jpg"

if __name__ == "__main__":
    (cat,) = (scene for scene in run_demo(pick_device()) if scene.name == "cat")
    figure = Figure((7.2, 2.9), layout="constrained")
    for stage, axes in enumerate(figure.subplots(1, len(STAGES))):
        axes.imshow(to_picture(cat.images[stage]))
        axes.set(title=STAGES[stage].capitalize(), xticks=[], yticks=[], frame_on=False)
        colour = "darkgreen" if cat.unfooled[stage] else "firebrick"
        axes.set_xlabel(cat.answers[stage], color=colour, size=12, weight="bold")
    # Halving the colour's resolution, as JPEG does by default, would smear the patch.
    figure.savefig(PICTURE, dpi=100, pil_kwargs={"quality": 92, "subsampling": 0})
    print(PICTURE, *cat.answers, sep="\n")
