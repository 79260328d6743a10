"""A piecewise linear network on one box, as affine forms and the ReLUs that may go either way.

Every variable lies in [-1, 1], and stands for a pixel, a rounding error or such a ReLU's output.
Bounds come from substituting lines for those ReLUs, as in CROWN (Zhang et al., 2018).
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from patchwash.certify import operations as ops
from patchwash.certify.graph import Step, walk
from patchwash.certify.intervals import Bounds
from patchwash.certify.matrices import windows_of
from patchwash.certify.rounding import Rounding

_OWN_ROUNDING = 2.0**-36  # of a substitution in float64, as a share of its terms' magnitudes
_MOST_COEFFICIENTS = 30_000_000
_ROWS_AT_ONCE = 256


class Intractable(Exception):
    """The forms outgrew memory, or the model may overflow."""


@dataclass(frozen=True)
class Form:
    """The values `center + matrix @ variables`."""

    center: np.ndarray
    matrix: sparse.csr_array

    @cached_property
    def reach(self) -> np.ndarray:
        return abs(self.matrix).sum(1)

    @property
    def size(self) -> np.ndarray:
        return abs(self.center) + self.reach

    def __getitem__(self, rows: np.ndarray) -> "Form":
        return Form(self.center[rows], self.matrix[rows])

    def __add__(self, other: "Form | float") -> "Form":
        if isinstance(other, Form):
            return Form(self.center + other.center, self.matrix + other.matrix)
        return Form(self.center + other, self.matrix)

    def __mul__(self, factors: np.ndarray | float) -> "Form":
        each = np.broadcast_to(factors, self.center.shape).astype(float)
        return Form(self.center * each, sparse.diags_array(each, format="csr") @ self.matrix)


def stack(forms: Sequence[Form]) -> Form:
    matrix = sparse.vstack([form.matrix for form in forms], format="csr")
    return Form(np.concatenate([form.center for form in forms]), matrix)


@dataclass(frozen=True)
class Switches:
    """ReLUs whose `inputs` span zero. Each one's output is `upper * (1 + its variable) / 2`."""

    inputs: Form
    lower: np.ndarray
    upper: np.ndarray
    columns: np.ndarray


def _count_variables(step: Step) -> int:
    if isinstance(op := step.op, ops.MaxPool):
        return step.shape.numel() * op.rows.shape[1] * op.columns.shape[1]
    return step.shape.numel() * (bool(op.roundings) + len(getattr(op, "kinks", ())))


class Relaxation:
    """Raises TimeoutError after `deadline`."""

    def __init__(
        self,
        steps: Sequence[Step],
        matrix_of: Callable[[Step], sparse.csr_array],
        rounding: Rounding,
        box: Bounds,
        deadline: float,
    ) -> None:
        self._matrix_of, self._rounding, self._deadline = matrix_of, rounding, deadline
        lower, upper = (end.cpu().flatten().numpy() for end in box)
        self.width = len(lower) + sum(map(_count_variables, steps))
        self.is_error = np.zeros(self.width, bool)
        self.switches: list[Switches] = []
        self._is_free, self._used = np.ones(self.width), 0
        self.pixels = Form((upper + lower) / 2, self._fresh((upper - lower) / 2)[0].matrix)
        self.logits = walk(steps, self.pixels, self._advance)

    def least(self, form: Form) -> np.ndarray:
        """A lower bound on each value."""
        center, matrix, size = form.center, form.matrix, form.size
        for group in reversed(self.switches):
            weights = matrix[:, group.columns]
            rising, falling = weights.maximum(0), weights.minimum(0)
            chord = 2 / (group.upper - group.lower)
            tangent = 2 / group.upper * (group.upper > -group.lower)
            slopes = (rising * tangent + falling * chord).tocsr()
            slopes.eliminate_zeros()
            offset = -weights.sum(1) - falling @ (chord * group.lower)
            center = center + slopes @ group.inputs.center + offset
            matrix = matrix + self._product(slopes, group.inputs.matrix)
            size = size + abs(slopes) @ group.inputs.size + 3 * abs(weights).sum(1)
        substituted = center - abs(matrix) @ self._is_free - _OWN_ROUNDING * size
        return np.maximum(substituted, form.center - form.reach - _OWN_ROUNDING * form.size)

    def _fresh(self, scales: np.ndarray) -> tuple[Form, np.ndarray]:
        """A new variable for each scale that is not zero, and their columns."""
        (rows,) = scales.nonzero()
        columns = self._used + np.arange(len(rows))
        self._used += len(rows)
        matrix = sparse.csr_array((scales[rows], (rows, columns)), (len(scales), self.width))
        return Form(np.zeros(len(scales)), matrix), columns

    def _product(self, left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
        parts, count = [], 0
        for first in range(0, left.shape[0], _ROWS_AT_ONCE):
            if time.monotonic() >= self._deadline:
                raise TimeoutError
            parts.append(left[first : first + _ROWS_AT_ONCE] @ right)
            if (count := count + parts[-1].nnz) > _MOST_COEFFICIENTS:
                raise Intractable
        return sparse.vstack(parts, format="csr")

    def _relu(self, form: Form) -> Form:
        lower, upper = form.center - form.reach, form.center + form.reach
        if len(rows := np.flatnonzero((lower < 0) & (upper > 0))):
            lower[rows], upper[rows] = self.least(form[rows]), -self.least(form[rows] * -1)
        either = (lower < 0) & (upper > 0)
        outputs, columns = self._fresh(either * upper / 2)
        if len(rows := np.flatnonzero(either)):
            self._is_free[columns] = 0
            self.switches.append(Switches(form[rows], lower[rows], upper[rows], columns))
        return form * (lower >= 0) + Form(either * upper / 2, outputs.matrix)

    def _advance(self, step: Step, *forms: Form) -> Form:
        def shaped(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).view(1, *step.input_shape)

        match op := step.op:
            case ops.Reshape():
                return forms[0]
            case ops.Concatenate():
                sizes = [len(form.center) for form in forms]
                around = step.shape[: op.dim % (len(step.shape) + 1) - 1].numel()
                order = [part.view(around, -1) for part in torch.arange(sum(sizes)).split(sizes)]
                return stack(forms)[torch.cat(order, 1).flatten().numpy()]
            case ops.MaxPool():
                first, *others = windows_of(op, step.input_shape).T
                result = forms[0][first]
                for rows in others:
                    result += self._relu((forms[0][rows] + result * -1) * (rows >= 0))
            case ops.Activation(kinks=kinks) if kinks is not None:
                at_zero = float(op(torch.zeros((), dtype=torch.float64)))
                result = forms[0] * op.leak + (at_zero - sum(g * max(-at, 0) for at, g in kinks))
                for at, gain in kinks:
                    result += self._relu(forms[0] + -at) * gain
            case _:
                center = op(*(shaped(form.center) for form in forms)).flatten().numpy()
                result = Form(center, self._product(self._matrix_of(step), stack(forms).matrix))
        if op.roundings:
            error = self._rounding.error(op, *(shaped(form.size) for form in forms))
            errors, columns = self._fresh(error.flatten().numpy())
            self.is_error[columns] = True
            result += errors
        if not np.isfinite(result.size).all():
            raise Intractable
        return result
