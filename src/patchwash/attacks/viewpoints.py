"""From where a garment is seen while it trains: fixed, random or adaptive azimuths."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.attacks.goals import Goal, Outcome
from patchwash.errors import PatchwashError, check_choice
from patchwash.scene.studio import NEAREST, PLACE_DRAWS, between, check_range, shots

VIEWS = ("fixed", "random", "adaptive")
BINS = 36
FIXED_AZIMUTHS = (0.0, 90.0, 180.0, 270.0)
_ALPHA = 1.0
_NEW_SHARE = 0.3  # of a bin's running loss
#: Fixed views repeat, so that their visibility is cached: draws for distance, height and aim.
_FIXED_PLACES = (
    (0.1, 0.4, 0.3, 0.8),
    (0.4, 0.9, 0.9, 0.2),
    (0.6, 0.1, 0.1, 0.4),
    (0.9, 0.6, 0.7, 0.6),
)


@dataclass(frozen=True)
class Viewpoints:
    """`patchwash attack garment --help` explains each setting."""

    views: str = "adaptive"
    alpha: float = _ALPHA
    distance: tuple[float, float] = (2.9, 4.5)

    def __post_init__(self) -> None:
        check_choice("views", self.views, VIEWS)
        check_range("distance", self.distance, NEAREST)
        if not 0 <= self.alpha < torch.inf:
            raise PatchwashError(f"alpha must be at least 0 and finite, not {self.alpha}")
        if self.alpha != _ALPHA and self.views != "adaptive":
            raise PatchwashError(f"alpha is for adaptive views, not {self.views} ones")

    @property
    def test_distance(self) -> float:
        return sum(self.distance) / 2


class Director:
    """Chooses shots, and keeps the running loss of each 10 degrees of azimuth.

    `useful` says which of some azimuths are worth a shot.
    """

    def __init__(
        self,
        viewpoints: Viewpoints,
        figures: int,
        useful: Callable[[Tensor], Tensor] = torch.isfinite,
    ) -> None:
        self.viewpoints, self.figures = viewpoints, figures
        self._bins, fixed = useful(torch.arange(BINS) * 360 / BINS), torch.tensor(FIXED_AZIMUTHS)
        self._fixed = fixed[useful(fixed)].tolist() or FIXED_AZIMUTHS
        self.losses = torch.full((BINS,), torch.nan)  #: NaN until a bin is seen
        self._waiting: list[int] = []

    def chances(self) -> Tensor:
        """softmax(alpha x loss), where a bin not yet seen counts as the hardest."""
        alpha = self.viewpoints.alpha if self.viewpoints.views == "adaptive" else 0
        losses = self.losses.nan_to_num(float(self.losses.nan_to_num(0).max()))
        return (alpha * losses).where(self._bins, -torch.inf).softmax(0)

    def choose(self, count: int, generator: torch.Generator) -> Tensor:
        figures = torch.randint(self.figures, (count,), generator=generator)
        if self.viewpoints.views == "fixed":
            azimuths, places = (
                torch.tensor(each)[torch.randint(len(each), (count,), generator=generator)]
                for each in (self._fixed, _FIXED_PLACES)
            )
        else:
            bins = torch.multinomial(self.chances(), count, True, generator=generator)
            azimuths = (bins + torch.rand(count, generator=generator) - 0.5) * (360 / BINS) % 360
            places = torch.rand(count, 1 + PLACE_DRAWS, generator=generator)
            self._waiting = bins.tolist()
        distances = between(self.viewpoints.distance, places[:, 0])
        return shots(figures, azimuths, distances, places[:, 1:])

    def learn(self, losses: Tensor) -> None:
        """The losses of the shots last chosen, in their order, all at once or a few at a time."""
        for number, loss in zip(self._waiting, losses.detach().float().cpu(), strict=False):
            if loss.isfinite():
                old = self.losses[number]
                self.losses[number] = loss if old.isnan() else old.lerp(loss, _NEW_SHARE)
        del self._waiting[: len(losses)]


@dataclass(frozen=True)
class Reported(Goal):
    """A goal that tells the director its losses."""

    inner: Goal
    director: Director

    def assess(self, outcome: Outcome) -> tuple[Tensor, Tensor]:
        loss, met = self.inner.assess(outcome)
        self.director.learn(loss)
        return loss, met

    def achieved(self, outcome: Outcome) -> Tensor:
        return self.inner.achieved(outcome)
