"""95% confidence intervals."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

_Z = 1.959963984540054


def wilson(hits: float, count: int) -> tuple[float, float]:
    """Wilson's interval for a share, which stays honest near 0 and 1."""
    if count == 0:
        return 0.0, 1.0
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return (centre - half if hits > 0 else 0.0), (centre + half if hits < count else 1.0)


def share(outcomes: Iterable[float | None]) -> dict[str, Any] | None:
    """The mean of values in [0, 1]. Wilson's interval is cautious for those between the ends."""
    values = [float(value) for value in outcomes if value is not None]
    if not values:
        return None
    return {"value": fmean(values), "interval": wilson(sum(values), len(values)), "n": len(values)}


def student(values: Sequence[float]) -> tuple[float, float]:
    """Student's interval for the mean of at least two values."""
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half
