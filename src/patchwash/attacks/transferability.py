"""How often adversarial examples made on one model fool another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import torch
from torch import Tensor, nn

from patchwash.attacks.batch import Batch, Classes
from patchwash.attacks.carlini import carlini_wagner
from patchwash.attacks.job import Options
from patchwash.attacks.oracle import BlackBox, Oracle
from patchwash.attacks.result import even_if_blind
from patchwash.attacks.transferred import craft
from patchwash.attacks.victim import Model
from patchwash.errors import PatchwashError, check_at_least
from patchwash.images import as_float, pass_size
from patchwash.models.quick.search import in_own_precision

ENSEMBLE = "all the others"


@dataclass(frozen=True)
class Transfers:
    """Counts, with a column for each target."""

    targets: list[str]
    fooled: Tensor
    counted: Tensor  #: images that source and target get right, and that could be attacked

    @property
    def rate(self) -> Tensor:
        """NaN where no image counts."""
        return self.fooled / self.counted


@dataclass(frozen=True)
class TransferMatrix(Transfers):
    sources: list[str]  #: the rows. With two or more, `ENSEMBLE` follows: all but the target


@dataclass(frozen=True)
class KappaCurve(Transfers):
    kappas: list[float]  #: the rows
    distance: Tensor  #: for each kappa, the median over the examples that were found


def transfer_matrix(
    models: Mapping[str, BlackBox],
    images: Tensor,
    labels: Classes,
    *,
    eps: float,
    steps: int = 20,
    norm: str | float = "linf",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> TransferMatrix:
    """PGD on each model, tried on every one. Papernot, McDaniel and Goodfellow (2016).

    Models without a gradient are targets only. A `defense` stands before the targets alone.
    """
    batch, seed = Batch.checked(images, labels, target), options.get("seed", 0)
    defense = options.pop("defense", None)
    judges = _judges(models, batch, defense, seed)
    nets: dict[str, nn.Module] = {}
    right: dict[str, Tensor] = {}
    rows: dict[str, list[Tensor]] = {}
    for name, net in models.items():
        if isinstance(net, nn.Module) and has_gradient(net, batch.images):
            crafted = craft(net, images, labels, eps, steps, norm, target, **options)
            own = judges[name] if defense is None else _Judge(net, batch, None, seed)
            nets[name], right[name], usable = net, own.right, own.right & ~crafted.inconclusive
            rows[name] = [judge.count(crafted.images, usable) for judge in judges.values()]
    if not nets:
        raise PatchwashError("none of the models has a gradient, so none can be a source")

    if len(nets) > 1:
        rows[ENSEMBLE], made = [], {}
        for name, judge in judges.items():
            others = tuple(other for other in nets if other != name)
            if others not in made:
                sources = [nets[other] for other in others]
                made[others] = craft(sources, images, labels, eps, steps, norm, target, **options)
            usable = torch.stack([right[other] for other in others]).all(0)
            usable &= ~made[others].inconclusive
            rows[ENSEMBLE].append(judge.count(made[others].images, usable))
    return TransferMatrix(list(judges), *_tables(list(rows.values())), list(rows))


def kappa_curve(
    source: Model,
    targets: Mapping[str, BlackBox],
    images: Tensor,
    labels: Classes,
    kappas: Sequence[float] = (0, 5, 10, 20, 40),
    *,
    steps: int = 100,
    norm: str | float = "l2",
    target: Classes | None = None,
    **options: Unpack[Options],
) -> KappaCurve:
    """Transfer against the lead in logits on the source. Carlini and Wagner (2017), section 8.

    Only examples that reach that lead count. A `defense` stands before the targets alone.
    """
    if not len(kappas):
        raise PatchwashError("kappas is empty")
    for kappa in kappas:
        check_at_least(0, kappa=kappa)
    batch, seed = Batch.checked(images, labels, target), options.get("seed", 0)
    judges = _judges(targets, batch, options.pop("defense", None), seed)
    right, rows, distances = _Judge(source, batch, None, seed).right, [], []
    attack = partial(carlini_wagner, source, images, labels, norm=norm, steps=steps, target=target)
    for kappa in kappas:
        crafted = even_if_blind(attack)(kappa=kappa, **options)
        if crafted.inconclusive[right].all():
            crafted.checked()
        usable = right & crafted.success
        rows.append([judge.count(crafted.images, usable) for judge in judges.values()])
        distances.append(crafted.distance[usable].median().cpu())
    return KappaCurve(
        list(judges), *_tables(rows), list(map(float, kappas)), torch.stack(distances)
    )


class _Judge:
    def __init__(self, model: BlackBox, batch: Batch, defense: nn.Module | None, seed: int) -> None:
        self.oracle, self.batch, self.seed = Oracle(model, defense), batch, seed
        with self.oracle.session(seed, batch.images.device):
            self.right = (self.oracle.classes(batch.images) == batch.labels).all(0)
        if batch.targets is not None:
            self.right &= batch.targets != batch.labels

    def count(self, attacked: Tensor, usable: Tensor) -> Tensor:
        """How many were fooled, of how many."""
        with self.oracle.session(self.seed + 1, attacked.device):
            fooled, answered = self.oracle.fooled(attacked, self.batch)
        counted = usable & self.right & answered
        return torch.stack([fooled & counted, counted]).sum(1).cpu()


def _judges(
    models: Mapping[str, BlackBox], batch: Batch, defense: nn.Module | None, seed: int
) -> dict[str, _Judge]:
    if not isinstance(models, Mapping) or not models:
        raise PatchwashError("give the models as a dictionary from names to models")
    if ENSEMBLE in models:
        raise PatchwashError(f"the name {ENSEMBLE!r} is kept for the ensemble")
    return {name: _Judge(model, batch, defense, seed) for name, model in models.items()}


def has_gradient(model: nn.Module, images: Tensor) -> bool:
    """Whether the model can be a source of examples."""
    oracle = Oracle(model)
    with oracle.session(0, images.device), torch.enable_grad():
        leaf = as_float(images[: pass_size(images)]).clone()
        oracle.classes(leaf[:1].to(images.dtype))
        if not oracle.class_count:
            return False
        top = in_own_precision(model)(leaf.requires_grad_()).amax(-1).sum()
        if not top.requires_grad:
            return False
        return bool(torch.autograd.grad(top, leaf, materialize_grads=True)[0].nan_to_num().any())


def _tables(rows: list[list[Tensor]]) -> tuple[Tensor, Tensor]:
    counts = torch.stack([torch.stack(row) for row in rows])
    return counts[..., 0], counts[..., 1]
