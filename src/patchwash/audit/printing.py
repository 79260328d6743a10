"""How many adversarial examples survive a printer and a camera, after Kurakin et al. (2017)."""

from typing import Any

import torch
from torch import Tensor

from patchwash.attacks.batch import Batch
from patchwash.attacks.victim import Victim
from patchwash.audit.intervals import share
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.study import Study
from patchwash.scene.camera import Camera

_INK, _PAPER = 0.05, 0.95  # the darkest and the lightest that a print shows


def print_study(campaign: NormCampaign, victim: Victim) -> Study:
    batch, seed = campaign.studied, campaign.seed
    right, right_in_print = (~wrong for wrong in _wrong(victim, batch.images, batch, seed))
    rows: list[list[Any]] = []
    for attack in campaign.suite.for_print(victim):
        fools, fools_in_print = _wrong(victim, campaign.examples(attack), batch, seed)
        counted = right & right_in_print & fools
        survival = share(fools_in_print[counted].tolist())
        rows.append([attack.name, int(counted.sum()), survival])
    name, count, survival = rows[-1]
    return Study(
        "Printed and photographed",
        f"Of {count} {name} example(s), {survival['value'] * count:.0f} survived simulated "
        "printing and photographing. An attack made for print, such as eot_image, may do better."
        if survival
        else "No example was found to try in simulated print.",
        "Simulated: a narrower range of tones, changed light, blur, noise and JPEG, without a "
        "defence. An example counts if it fools the model, and its original is right both as it "
        "is and under the same photograph.",
        ["Attack", "Examples", "Still fool it"],
        rows,
    )


def _wrong(victim: Victim, images: Tensor, batch: Batch, seed: int) -> tuple[Tensor, Tensor]:
    """Which images fool the model as they are, and which in print."""
    camera = Camera()
    with victim.session(seed, images.device) as generator:
        draws = torch.rand(len(images), Camera.DRAWS, generator=generator).to(images.device)
        lit = camera.light(_INK + (_PAPER - _INK) * images, draws)
        return victim.judge(images, batch)[1], victim.judge(camera.photograph(lit, draws), batch)[1]
