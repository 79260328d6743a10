"""PatchCleanser's two rounds of masking, on one image."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor

from patchwash.certify.certificate import votes
from patchwash.certify.masks import MaskSet
from patchwash.certify.passes import MaskedPasses


class Rounds:
    """For the image that `passes` has loaded. No set of masks runs twice."""

    def __init__(self, passes: MaskedPasses, masks: list[MaskSet], batch_size: int) -> None:
        self._passes, self._masks, self._batch_size = passes, masks, batch_size
        starts = range(0, len(masks), batch_size)
        self.logits = torch.cat([passes(masks[at : at + batch_size]) for at in starts])
        self.votes: list[int] = votes(self.logits).tolist()
        self._seen = dict(zip(masks, self.votes, strict=True))

    def deciding_mask(self) -> int:
        """The first dissenter that survives every second mask, or else one of the majority."""
        majority = max(sorted(set(self.votes)), key=self.votes.count)
        for first, label in enumerate(self.votes):
            if label != majority:
                seconds = self._margins(label).argsort().tolist()
                if self._all_vote(label, ((first, second) for second in seconds)):
                    return first
        return self.votes.index(majority)

    def certifies(self, label: int) -> bool:
        if set(self.votes) != {label}:
            return False
        pairs = torch.combinations(torch.arange(len(self._masks)))
        order = self._margins(label)[pairs].sum(1).argsort()
        return self._all_vote(label, pairs[order].tolist())

    def _margins(self, label: int) -> Tensor:
        """How safe the label is under each mask. The least safe go first, to fail early."""
        rivals = self.logits.float().cpu().clone()
        own = rivals[:, label].clone()
        rivals[:, label] = -torch.inf
        return own - rivals.amax(1)

    def _all_vote(self, label: int, pairs: Iterable[Sequence[int]]) -> bool:
        sets = dict.fromkeys(tuple(sorted({*self._masks[a], *self._masks[b]})) for a, b in pairs)
        if any(self._seen.get(masks, label) != label for masks in sets):
            return False
        waiting = (masks for masks in sets if masks not in self._seen)
        size = 1
        while batch := list(islice(waiting, size := min(2 * size, self._batch_size))):
            found = votes(self._passes(batch)).tolist()
            self._seen.update(zip(batch, found, strict=True))
            if set(found) != {label}:
                return False
        return True
