"""The defences under audit, whatever form they come in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from patchwash.attacks.named_defense import NO_DEFENSE, defense_by_name
from patchwash.attacks.victim import Victim
from patchwash.certify import PatchCleanser
from patchwash.clean.choices import METHODS
from patchwash.clean.cleaner import Cleaner
from patchwash.errors import PatchwashError
from patchwash.guard.evasion import GuardVictim
from patchwash.guard.guarded import Guard
from patchwash.models.isolation import isolated
from patchwash.models.load import load_classifier
from patchwash.models.logits import unsqueezed
from patchwash.models.quick.search import in_own_precision
from patchwash.scene.pose import imagenet_patch_pose
from patchwash.spelling import usual_spelling

Defenses = Mapping[str, nn.Module | str | None]


@dataclass(frozen=True)
class Defense:
    name: str
    module: nn.Module | None
    victim: Victim  #: the whole defended pipeline

    @property
    def cleaner(self) -> nn.Module | None:
        """The step in front of the model, if that is the defence's form."""
        return self.victim.defense


def prepare_defenses(
    model: nn.Module, defenses: Defenses, sample: Tensor, side: int
) -> list[Defense]:
    """No defence, then the given ones: names, or modules that give images or logits."""
    bare = Victim(model)
    prepared = [Defense(NO_DEFENSE, None, bare)]
    by_name = partial(_by_name, model=model, side=side, sample=sample)
    for name, module in defense_modules(defenses, by_name, sample.device):
        if isinstance(module, PatchCleanser):
            victim = Victim(module.model).standing_in_for(module)
        elif isinstance(module, Guard):
            victim = GuardVictim(module)
        elif any(isinstance(each, Guard) for each in module.modules()):
            raise PatchwashError(
                f"defence {name!r} hides a Guard from the attacks made for it: give the Guard "
                "itself, with what comes before it as its `cleaner`"
            )
        elif _gives_logits(name, module, sample):
            victim = Victim(module)
        elif bare.defense is None:
            victim = bare.behind(module)
        else:
            victim = Victim(model, module)
        victim.try_out(sample, f"the model fails behind defence {name!r}")
        prepared.append(Defense(name, module, victim))
    return prepared


def defense_modules(
    defenses: Defenses, by_name: Callable[[str], nn.Module | None], device: torch.device
) -> Iterator[tuple[str, nn.Module]]:
    """Those given by name are moved to `device`. The user's own modules stay where they are."""
    for name, module in defenses.items():
        if isinstance(module, str) and (module := by_name(module)) is not None:
            module.to(device)
        if module is None:
            continue
        if name == NO_DEFENSE:
            raise PatchwashError(f"the name {NO_DEFENSE!r} is kept for the undefended model")
        if not isinstance(module, nn.Module):
            raise PatchwashError(f"defence {name!r} must be an nn.Module, not {type(module)}")
        yield str(name), module


def _by_name(name: str, model: nn.Module, side: int, sample: Tensor) -> nn.Module | None:
    first, _, rest = name.partition("+")
    if name.lower() == "guard" or (rest.lower() == "guard" and first.lower() in METHODS):
        cleaner = Cleaner(first.lower()) if rest else None
        return Guard(model, cleaner=cleaner, patch_size=side)
    if rest and first.lower() in METHODS:
        layers = (_by_name(each, model, side, sample) for each in (first, rest))
        return nn.Sequential(*(layer for layer in layers if layer is not None))
    if name.lower().endswith(".safetensors"):
        return load_classifier(name)
    if usual_spelling(name) == "patch-cleanser":
        at_any_angle = imagenet_patch_pose().reach((side, side))
        return PatchCleanser(model, min(at_any_angle, *sample.shape[2:]))
    return defense_by_name(name, "guard", "patch-cleanser", "FILE.safetensors")


def _gives_logits(name: str, module: nn.Module, sample: Tensor) -> bool:
    with isolated(f"defence {name!r} fails"), Victim(module).session(0, sample.device):
        output = unsqueezed(in_own_precision(module)(sample), len(sample))
    if output.ndim not in (2, 4) or len(output) != len(sample):
        raise PatchwashError(
            f"defence {name!r} must return images or logits, not shape {tuple(output.shape)}"
        )
    check_numbers(f"defence {name!r}", output)
    return output.ndim == 2


def check_numbers(subject: str, output: Tensor) -> None:
    """Or a broken module would pass for one that does harm, or that finds nothing."""
    if output.isnan().any():
        raise PatchwashError(
            f"{subject} returns NaN before any attack: check its weights and dtype"
        )
