"""What an attack returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, ParamSpec, Self, TypeVar, cast

from torch import Tensor

from patchwash.errors import PatchwashError

PASS_AS_DEFENSE = "pass the blocking step as the defence (for BPDA)"


@dataclass(frozen=True)
class Result:
    """One entry per image."""

    #: What to try when there is no gradient. Only flat attacks on classifiers can do without.
    REMEDY: ClassVar[str] = f"{PASS_AS_DEFENSE}, or use square or patch_search"

    images: Tensor
    success: Tensor  #: checked on these very images, by the real pipeline
    distance: Tensor  #: the share of the area for patches, else the norm of the change
    queries: Tensor  #: passes through the model
    inconclusive: Tensor  #: the attack could not work here, which is not robustness

    def checked(self) -> Self:
        if self.inconclusive.any():
            raise GradientError(self)
        return self


@dataclass(frozen=True)
class PatchResult(Result):
    mask: Tensor  #: N x 1 x H x W, where the patches landed
    patch: Tensor  #: C x h x w; with leading dimensions for each image and for several patches
    outline: Tensor  #: h x w, the patch's shape


class GradientError(PatchwashError):
    """The attack failed for want of a signal. `result.inconclusive` tells on which images."""

    def __init__(self, result: Result) -> None:
        super().__init__(
            f"the gradient was missing, zero or NaN on {int(result.inconclusive.sum())} of "
            f"{len(result.inconclusive)} images, so their survival is no sign of robustness: "
            + result.REMEDY
        )
        self.result = result


def check_trained(blind: bool, remedy: str) -> None:
    """For a training whose outcome would be saved before any image is judged."""
    if blind:
        raise PatchwashError(
            "the gradient was missing, zero or NaN, so nothing could be trained, which is no sign "
            f"of robustness: {remedy}"
        )


P = ParamSpec("P")
R = TypeVar("R", bound=Result)


def even_if_blind(attack: Callable[P, R]) -> Callable[P, R]:
    """The attack without its `GradientError`, for callers that read `inconclusive` themselves."""

    def run(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return attack(*arguments, **keywords)
        except GradientError as error:
            return cast(R, error.result)

    return run
