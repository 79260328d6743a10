"""What an attack returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, Self, TypeVar, cast

from torch import Tensor

from patchwash.errors import PatchwashError


@dataclass(frozen=True)
class Result:
    """One entry per image."""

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
            "pass the blocking step as the defence (for BPDA), or use square or patch_search"
        )
        self.result = result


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
