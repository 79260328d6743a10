"""Do adversarial steps leave the data's manifold at right angles, as Shamir et al. (2021) claim?

In many dimensions nearly every direction does, so the answer is a comparison with random ones.
"""

import os
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from patchwash.attacks import fmn
from patchwash.attacks.victim import Victim
from patchwash.audit.intervals import student
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.study import Line, Plot, Study
from patchwash.audit.suite import Attack, calling
from patchwash.errors import PatchwashError
from patchwash.models.nets.tangent import manifold_angles
from patchwash.models.nets.vae_file import load_vae
from patchwash.threats.ball import per_image, size_of

_LEAST_IMAGES = 5
_RANDOM, _CLIPPED, _REAL = "random directions", "random, kept in [0, 1]", "towards another image"
_METHOD = (
    "The angle between a change and the tangent space of the VAE's decoder at the image's latent, "
    "without a defence. An adversarial step counts if it turns a right answer into a wrong one. "
    "Keeping pixels in [0, 1] tilts any change, so the second control is noise as long as the "
    "first row's step, then clipped. The finding compares the first row with both controls, image "
    "by image, at 95% confidence. The manifold is the VAE's estimate, and the angles depend on "
    "how many latents it has."
)


def plan_manifold(
    campaign: NormCampaign, victim: Victim, vae: nn.Module | str | os.PathLike[str]
) -> Callable[[], Study]:
    """Refuse now what cannot work, and return the study to run later."""
    model = load_vae(vae).to(campaign.device) if isinstance(vae, str | os.PathLike) else vae
    batch = campaign.studied
    if len(batch) < _LEAST_IMAGES:
        raise PatchwashError(
            f"the VAE's study needs at least {_LEAST_IMAGES} images, not {len(batch)}"
        )
    manifold_angles(model, batch.images[:1], batch.images[:1])
    return lambda: _study(campaign, victim, model)


def _study(campaign: NormCampaign, victim: Victim, vae: nn.Module) -> Study:
    images, seed = campaign.studied.images, campaign.seed
    changes = {each.name: _steps(campaign, each, victim) for each in _attacks(campaign, victim)}
    lead = next(iter(changes))
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed)).to(images)
    scale = per_image(size_of(changes[lead], "l2") / size_of(noise, "l2"))
    changes |= {
        _RANDOM: noise,
        _CLIPPED: (images + scale * noise).clamp(0, 1) - images,
        _REAL: images.roll(1, 0) - images,
    }
    measured = manifold_angles(vae, images, torch.stack(list(changes.values()))).cpu()
    angles = dict(zip(changes, measured, strict=True))
    found = {name: sorted(_known(each)) for name, each in angles.items()}
    lines = [
        Line(name, each, [(n + 1) / len(each) for n in range(len(each))], "random" in name)
        for name, each in found.items()
        if each
    ]
    return Study(
        "Angle to the data's manifold",
        _finding(angles, lead),
        _METHOD,
        ["Change", "Images", "Mean angle", "95% interval"],
        [_row(name, each) for name, each in found.items()],
        [Plot("Angle to the tangent space, degrees", "Changes at or below it", lines)],
    )


def _attacks(campaign: NormCampaign, victim: Victim) -> list[Attack]:
    if not campaign.differentiable:
        return [campaign.suite.black_box(victim)]
    # The shortest step is the boundary's normal, which is what the claim is about.
    shortest = calling(fmn, victim, norm="l2", steps=campaign.preset.steps)
    within = campaign.suite.for_print(victim)[-1]
    return [Attack("shortest adversarial step (L2)", "white-box", shortest), within]


def _steps(campaign: NormCampaign, attack: Attack, victim: Victim) -> Tensor:
    """The attack's changes, or 0 where it has not turned a right answer into a wrong one."""
    batch, attacked = campaign.studied, campaign.examples(attack)
    with victim.session(campaign.seed, attacked.device):
        counts = victim.judge(attacked, batch)[1] & ~victim.judge(batch.images, batch)[1]
    return (attacked - batch.images) * per_image(counts)


def _known(angles: Tensor) -> list[float]:
    return angles[~angles.isnan()].tolist()


def _row(name: str, angles: list[float]) -> list[Any]:
    interval = "{:.1f}° to {:.1f}°".format(*student(angles)) if len(angles) > 1 else None
    return [name, len(angles), f"{fmean(angles):.1f}°" if angles else None, interval]


def _side(angles: Tensor, control: Tensor) -> int:
    """-1 if the angles are clearly below the control's, 1 if clearly above, and otherwise 0."""
    gaps = _known(angles - control)
    low, high = student(gaps) if len(gaps) > 1 else (0, 0)
    return (low > 0) - (high < 0)


def _finding(angles: dict[str, Tensor], lead: str) -> str:
    if (count := len(_known(angles[lead]))) < _LEAST_IMAGES:
        return f"Too few adversarial steps were found to compare their angles: {count}."
    if _side(angles[_REAL], angles[_RANDOM]) >= 0:
        return (
            "The VAE does not describe these images: steps towards other images lie no closer to "
            "its manifold than random ones, so its angles tell nothing."
        )
    mean = {name: f"{each.nanmean():.0f}°" for name, each in angles.items()}
    sides = sum(_side(angles[lead], angles[control]) for control in (_RANDOM, _CLIPPED))
    verdict = {-2: "closer to it than chance", 2: "more nearly at right angles than chance"}
    return (
        f"Adversarial steps leave the VAE's manifold at {mean[lead]}, "
        f"{verdict.get(sides, 'not clearly different from chance')}: random directions leave it at "
        f"{mean[_RANDOM]} ({mean[_CLIPPED]} when kept in [0, 1]), and steps towards other images "
        f"at {mean[_REAL]}."
    )
