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


def jackknife(
    value: float | None, left_out: Iterable[float | None], count: int, is_share: bool = True
) -> dict[str, Any] | None:
    """A figure over `count` things that come in groups, as objects do in photos.

    `left_out` holds the figure without each group in turn. Groups that happen to agree would give
    an interval of no width, so that of a share is never narrower than Wilson's.
    """
    if value is None:
        return None
    others = [each for each in left_out if each is not None]
    half = 1.0
    if len(others) > 1:
        half = (len(others) - 1) * (student(others)[1] - fmean(others))
    low, high = value - half, value + half
    if is_share and 0 <= value <= 1:
        least, most = wilson(value * count, count)
        low, high = max(0, min(low, least)), min(1, max(high, most))
    return {"value": value, "interval": (low, high), "n": count}
