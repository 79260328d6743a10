import numpy as np
import pytest
import torch
from scipy.interpolate import NdBSpline

from patchwash.scene.bspline import spline_field, with_still_edges


def scipy_spline(controls):
    """Over the unit square."""
    knots = tuple(np.arange(-3, count + 1) / (count - 3) for count in controls.shape)
    return NdBSpline(knots, controls.numpy(), 3)


def random_controls(shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("shape", "size"), [((4, 4), (1, 5)), ((7, 12), (33, 20))])
def test_the_field_is_scipys(shape, size):
    controls = random_controls(shape)
    centres = np.meshgrid(*((np.arange(side) + 0.5) / side for side in size), indexing="ij")
    expected = scipy_spline(controls)(np.stack(centres, -1))
    np.testing.assert_allclose(spline_field(controls, size), expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(1, 1), (3, 6)])
def test_still_edges_are_zero_and_the_inside_is_not(shape):
    spline = scipy_spline(with_still_edges(random_controls(shape)))
    edge = np.array([(end, along) for end in (0, 1) for along in np.linspace(0, 1, 23)])
    assert np.abs(spline(np.concatenate([edge, edge[:, ::-1]]))).max() < 1e-12
    assert abs(spline([0.5, 0.5])) > 0.01
