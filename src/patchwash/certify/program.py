"""The least margin as a mixed-integer program: Tjeng, Xiao and Tedrake (2019)."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from patchwash.certify.relaxation import Form, Relaxation, stack

# Every variable spans at most 2 and every row has an L1 norm of 1, so these are relative.
_SAFETY = 1e-4  # what a proof must clear: 100 times the loosest of HiGHS's tolerances
_NEGLIGIBLE = 1e-8  # HiGHS drops coefficients below 1e-9, so we loosen the row by them instead
_DEEP_ENOUGH = -0.02  # a margin at which to stop looking for a worse one
_COST = 1e3  # makes the absolute tolerances on the objective negligible


class Solution(NamedTuple):
    proved: bool
    timed_out: bool
    variables: np.ndarray | None  #: the worst point found


def _rows(relaxation: Relaxation, margin: Form) -> tuple[Form, sparse.csr_array]:
    """Constraints `form + binaries' part <= 0`, for the ReLUs on which the margin depends."""
    needed = np.zeros(relaxation.width, bool)
    needed[margin.matrix.indices] = True
    forms, blocks = [], []
    for group in reversed(relaxation.switches):
        (kept,) = needed[group.columns].nonzero()
        inputs, lower, upper = group.inputs[kept], group.lower[kept], group.upper[kept]
        needed[inputs.matrix.indices] = True
        places = np.arange(len(kept)), group.columns[kept]
        outputs = Form(upper / 2, sparse.csr_array((upper / 2, places), inputs.matrix.shape))
        excess = outputs + inputs * -1
        # output >= input, output <= input - lower * (1 - on) and output <= upper * on
        forms += [excess * -1, Form(excess.center + lower, excess.matrix), outputs]
        blocks.append(sparse.vstack([sparse.diags_array(d) for d in (0 * lower, -lower, -upper)]))
    # The last row is margin <= objective, and the objective is the last of the added variables.
    scale = margin.reach
    forms.append(Form(margin.center - _SAFETY * scale, margin.matrix))
    return stack(forms), sparse.block_diag([*blocks, sparse.diags_array(-scale)], format="csr")


def minimise(relaxation: Relaxation, margin: Form, seconds: float, gap: float) -> Solution:
    """Try to prove that one margin stays positive. It stops within the relative `gap`, below 1.

    The program always has a solution, so a claim of infeasibility is a failure and no proof.
    """
    rows, added = _rows(relaxation, margin)
    matrix = sparse.hstack([rows.matrix, added], format="csr")
    lengths = abs(matrix).sum(1)
    matrix = sparse.diags_array(1 / lengths, format="csr") @ matrix
    is_error = np.pad(relaxation.is_error, (0, added.shape[1]))
    dropped = matrix.copy()
    dropped.data *= is_error[matrix.indices] | (abs(matrix.data) < _NEGLIGIBLE)
    limits = -rows.center / lengths + abs(dropped).sum(1)
    matrix = matrix - dropped
    columns = np.unique(matrix.indices)

    is_binary = columns >= relaxation.width
    lower, upper, cost = np.where(is_binary, 0.0, -1), np.ones(len(columns)), np.zeros(len(columns))
    is_binary[-1], lower[-1], upper[-1], cost[-1] = False, _DEEP_ENOUGH, np.inf, _COST
    result = milp(
        cost,
        integrality=is_binary,
        bounds=Bounds(lower, upper),
        constraints=LinearConstraint(matrix[:, columns], ub=limits),
        # Presolve rewrites the rows, and with them what the tolerances mean.
        options={"time_limit": seconds, "mip_rel_gap": gap, "presolve": False},
    )
    variables = None
    if result.x is not None:
        variables = np.zeros(matrix.shape[1])
        variables[columns] = result.x
        variables = variables[: relaxation.width]
    bound = result.mip_dual_bound if is_binary.any() else result.fun
    return Solution(
        result.status == 0 and min(bound, result.fun) > 0, result.status == 1, variables
    )
