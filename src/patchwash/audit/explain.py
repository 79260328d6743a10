"""Why a cleaner masked what it did, in one picture."""

from typing import Any

import numpy as np
import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from patchwash.clean.cleaner import Cleaner
from patchwash.clean.learned import LearnedLocator
from patchwash.clean.regions import Finding
from patchwash.clean.tvr import TVRLocator, count_levels
from patchwash.images import as_float
from patchwash.models.hardware import device_of

_SHOWN_SIDE = 800


@torch.no_grad()
def explain(cleaner: Cleaner, pixels: np.ndarray) -> tuple[Figure, Finding]:
    """The input, TVR's surface, the cleaner's score, its mask and the result."""
    images = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2).to(device_of(cleaner))
    cleaned, score = pixels.copy(), cleaner.locator.score(images)
    # The learned mask is where the score is positive, which spares the network a second run.
    is_learned = isinstance(cleaner.locator, LearnedLocator)
    finding = cleaner.clean_pixels(cleaned, (lambda _: score > 0) if is_learned else None)
    step = -(-max(pixels.shape[:2]) // _SHOWN_SIDE)
    peaks = functional.max_pool2d(score, step, ceil_mode=True)[0, 0].cpu()

    figure = Figure((17, 3.9), layout="constrained")
    panels: dict[int, tuple[str, Any, dict[str, Any]]] = {
        1: ("Input", _shrunk(pixels, step), {}),
        3: (f"Score ({cleaner.method}): red is suspect", peaks, {"cmap": "RdBu_r"}),
        4: (f"Mask: {finding.share:.1%}", finding.mask[::step, ::step], {"cmap": "gray"}),
        5: ("Result", _shrunk(cleaned, step), {}),
    }
    for place, (title, picture, style) in panels.items():
        axes = figure.add_subplot(1, 5, place, title=title, xticks=[], yticks=[])
        shown = axes.imshow(picture, **style)
        if picture is peaks:
            shown.set_norm(CenteredNorm())
            figure.colorbar(shown, shrink=0.7)
        elif picture.ndim == 2:
            shown.set_clim(0, 255)
    tvr = cleaner.locator if isinstance(cleaner.locator, TVRLocator) else TVRLocator()
    _draw_surface(figure, tvr, images)
    return figure, finding


def _shrunk(pixels: np.ndarray, step: int) -> np.ndarray:
    return as_float(torch.from_numpy(pixels[::step, ::step])).numpy()


def _draw_surface(figure: Figure, tvr: TVRLocator, images: Tensor) -> None:
    tv, fence = (each[0].cpu() / count_levels(images.dtype) for each in tvr.surface(images))
    # Each block shows its worst channel, so that it is above the plane exactly when TVR masks it.
    plane = float(fence.mean())
    heights = ((tv - fence).amax(0) + plane).numpy()
    heights = np.repeat(
        np.repeat(heights, 1 + (len(heights) < 2), 0), 1 + (heights.shape[1] < 2), 1
    )
    height, width = images.shape[2:]
    x, y = np.meshgrid(
        np.linspace(0, width, heights.shape[1]), np.linspace(0, height, len(heights))
    )
    axes = figure.add_subplot(1, 5, 2, projection="3d", computed_zorder=False)
    axes.set_title("Total variation under TVR's fence")
    colours = {"cmap": "coolwarm", "vmin": heights.min(), "vmax": max(heights.max(), plane)}
    axes.plot_surface(x, y, heights, **colours)
    axes.plot_surface(x, y, np.full_like(heights, plane), color="grey", alpha=0.3, linewidth=0)
    above = heights > plane
    axes.scatter(x[above], y[above], heights[above], color="darkred", s=12, depthshade=False)
    axes.invert_yaxis()
    axes.tick_params(labelsize=7, pad=0)
