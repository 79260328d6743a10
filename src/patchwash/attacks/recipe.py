"""The settings that all patch attacks share. A saved patch carries them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch import Tensor, nn

from patchwash.attacks.descent import Descent
from patchwash.attacks.goals import AllOf, Fool, Goal, Hide
from patchwash.attacks.victim import Through, Victim, check_through
from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose
from patchwash.scene.printing import PRINTABLE_COLOURS
from patchwash.threats.patches import Patches, make_outline

_STEP = 0.1
_STEALTHY_STEP = 0.03  # large steps are themselves the noise that a cleaner looks for


def score_of(victim: Victim) -> Callable[[Tensor], Tensor]:
    score = getattr(victim.defense, "score", None)
    if score is None:
        raise PatchwashError("stealth needs a defence with a score to hide from")
    return score


def against_defense(
    goal: Goal, victim: Victim, stealth: float, through: Through | None
) -> tuple[Goal, Through]:
    """The goal with hiding from the victim's cleaner added, and how the search passes that."""
    if stealth:
        goal = AllOf(((1.0, goal), (stealth, Hide(score_of(victim)))))
    # A patch that hides reaches the model unchanged, so it is trained on that picture.
    return goal, check_through(through or ("bypass" if stealth else "bpda"))


@dataclass(frozen=True)
class PatchRecipe:
    """`patchwash attack --help` explains each setting."""

    patch_size: int | None = None
    patch_count: int = 1
    shape: str | Tensor = "square"
    smooth: float = 1.0
    pose: Pose | None = None
    camera: Camera | None = None
    tv_weight: float = 0.0
    print_weight: float = 0.0
    palette: tuple[tuple[float, ...], ...] = PRINTABLE_COLOURS
    defense: nn.Module | None = None
    stealth: float = 0.0
    disguise: bool = False
    through: Through | None = None
    step_size: float | None = None
    bfloat16: bool = True
    eot_samples: int | None = None

    @classmethod
    def of(cls, **options: Any) -> "PatchRecipe":
        for name in options:
            check_choice("option", name, [field.name for field in fields(cls)])
        return cls(**options)

    def __post_init__(self) -> None:
        check_at_least(1, smooth=self.smooth)
        check_at_least(0, tv_weight=self.tv_weight, print_weight=self.print_weight)
        check_at_least(0, stealth=self.stealth, step_size=self.step_size or 0)
        check_through(self.through or "bpda")
        if self.disguise and not self.stealth:
            raise PatchwashError("a disguise is for hiding from a cleaner: set stealth too")
        if self.palette is not PRINTABLE_COLOURS and not self.print_weight:
            raise PatchwashError("a palette needs a print_weight")

    def threat(self, default_pose: Pose) -> Patches:
        return Patches(
            make_outline(self.shape, self.patch_size, self.patch_count),
            self.patch_count,
            self.pose or default_pose,
            self.camera,
            self.smooth,
            self.tv_weight,
            self.print_weight,
            self.palette,
        )

    def descent(
        self,
        victim: Victim,
        threat: Patches,
        steps: int,
        on_step: Callable[[int], None] | None = None,
    ) -> Descent:
        check_at_least(0, steps=steps)
        goal, through = against_defense(Fool(), victim, self.stealth, self.through)
        step_size = self.step_size or (_STEALTHY_STEP if self.stealth else _STEP)
        return Descent(victim, threat, goal, steps, step_size, through, on_step)

    def describe(self, threat: Patches) -> dict[str, Any]:
        """The settings as JSON. A free shape is stored as the patch's alpha."""
        described = {field.name: getattr(self, field.name) for field in fields(self)}
        described["shape"] = self.shape if isinstance(self.shape, str) else "free"
        described["patch_size"] = self.patch_size or max(threat.outline.shape)
        described["pose"] = asdict(threat.pose)
        described["camera"] = self.camera and asdict(self.camera)
        described["palette"] = self.palette if self.print_weight else None
        del described["defense"]
        return described
