"""One step of any of our training loops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn, optim

from patchwash.errors import PatchwashError
from patchwash.train import team


def schedule(step: int, steps: int, warm_up: float, decay: float) -> float:
    """The share of the peak rate: it rises for `warm_up` steps, and falls in the last `decay`
    of the run.
    """
    return min((step + 1) / warm_up, 1, (1 - step / steps) / decay)


def descend(
    loss: Tensor,
    optimizers: Sequence[optim.Optimizer],
    rate: float,
    *,
    count: int = 1,
    clip: float = math.inf,
    keep_graph: bool = False,
    advice: str = "",
) -> float:
    """Step the optimisers' weights down `loss`, a mean over this process's `count` examples.

    A parameter group's "share", if it has one, scales its rate. Returns the whole batch's loss.
    If that or the gradient is not finite, no weight changes, and `advice` ends the error's line.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    weights = [weight for group in groups for weight in group["params"]]
    for weight in weights:
        weight.grad = None
    loss.backward(inputs=weights, retain_graph=keep_graph)
    loss = team.average_gradients(weights, loss, count).reshape(()).float()
    size = nn.utils.get_total_norm([each.grad for each in weights if each.grad is not None])
    # One read, since each makes a GPU wait.
    value, norm = torch.stack([loss, size.to(loss)]).tolist()
    if not math.isfinite(value + norm):
        found = f"the loss is {value:.3g} and its gradient {norm:.3g}"
        raise PatchwashError(f"training diverged: {found} {advice}".strip())
    if norm > clip:
        nn.utils.clip_grads_with_norm_(weights, clip, size)
    for group in groups:
        group["lr"] = rate * group.get("share", 1)
    for optimizer in optimizers:
        optimizer.step()
    return value
