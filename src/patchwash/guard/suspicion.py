"""The gate: when a region is distrusted."""

import math

from torch import Tensor

# Either makes a suspicion of 1. Chosen with ResNet-18 on photos-train.
HEAT, DISSENT = 2.2, 4.5
RAMP = 0.15  #: distrust rises from 0 to 1 within this of a suspicion of 1


def dissent(logits: Tensor, without: Tensor) -> Tensor:
    """How far the answer in `logits` trails the leader in `without`.

    What surrounds an honest object finds its class plausible. What surrounds a patch does not.
    """
    return without.amax(-1) - (logits.softmax(-1) * without).sum(-1)


def suspicion(heat: Tensor, logits: Tensor, without: Tensor) -> Tensor:
    return (heat.log() / math.log(HEAT)).maximum(dissent(logits, without) / DISSENT)


def distrust(suspicion: Tensor) -> Tensor:
    return ((suspicion - 1 + RAMP) / (2 * RAMP)).clamp(0, 1)
