"""Linear operations as sparse matrices, on flattened inputs."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from patchwash.certify import operations as ops
from patchwash.certify.graph import Step

_VALUES_AT_ONCE = 2**20


def matrix_of(step: Step) -> sparse.csr_array:
    """Without the offset. A step's inputs are laid end to end."""
    count, outputs = step.input_shape.numel(), step.shape.numel()
    match op := step.op:
        case ops.Dense():
            copies = sparse.eye_array(count // op.terms)
            return sparse.kron(copies, sparse.csr_array(op.weight.numpy()), format="csr")
        case ops.Convolution():
            (top, bottom), (left, right) = op.padding
            padded = F.pad(_positions(step.input_shape), (left, right, top, bottom))
            windows = F.unfold(padded, op.weight.shape[2:], op.dilation, 0, op.stride)[0]
            windows = windows.T.unflatten(1, (op.groups, -1)).transpose(0, 1)[:, None]
            weights = op.weight.reshape(op.groups, -1, 1, op.terms)
            sources, weights = (
                each.reshape(outputs, -1) for each in torch.broadcast_tensors(windows, weights)
            )
            return _from_table(sources, weights, count)
        case ops.Scale():
            scales = op.spread(torch.ones(1, *step.shape, dtype=torch.float64))
            signed = scales * torch.as_tensor(op.scale, dtype=torch.float64).sign()
            return sparse.diags_array(signed.flatten().numpy(), format="csr")
        case ops.Sum():
            same = sparse.eye_array(count)
            return sparse.hstack([same, op.weight * same], format="csr")
        case ops.Gather():
            return _from_table(op.index.reshape(-1, 1), torch.ones(outputs, 1).double(), count)
    columns = []
    for part in torch.arange(count).split(max(1, _VALUES_AT_ONCE // count)):
        basis = F.one_hot(part, count).double().view(-1, *step.input_shape)
        columns.append(sparse.csr_array(op(basis).flatten(1).numpy()))
    return sparse.vstack(columns).T.tocsr()


def _positions(shape: torch.Size) -> Tensor:
    return torch.arange(1, shape.numel() + 1, dtype=torch.float64).view(1, *shape)


def _from_table(sources: Tensor, weights: Tensor, count: int) -> sparse.csr_array:
    """Each output's inputs, counted from 1 with 0 for padding, and their weights."""
    used = (sources > 0) & (weights != 0)
    places = used.nonzero()[:, 0].numpy(), sources[used].long().numpy() - 1
    return sparse.csr_array((weights[used].numpy(), places), (len(sources), count))


def windows_of(op: ops.MaxPool, shape: torch.Size) -> np.ndarray:
    """Each output's inputs. The first is real, and -1 fills short windows."""
    positions = F.pad(_positions(shape)[0].long() - 1, (0, 1, 0, 1), value=-1)
    table = positions[:, op.rows[:, None, :, None], op.columns[None, :, None, :]]
    return table.flatten(3).flatten(0, 2).sort(descending=True).values.numpy()
