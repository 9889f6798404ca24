import numpy as np
import pytest

import fieldlens as fl
from fieldlens.lensing import FiniteDifferenceFlow
from tests.lensing.potentials import draw_white_phi

GRID = fl.Grid((12, 10), 3.0, "float64")


@pytest.mark.parametrize("operator_class", [fl.LenseFlow, fl.Remap])
@pytest.mark.parametrize(("first_order", "flow_class"), [(True, FiniteDifferenceFlow), (False, fl.LenseFlow)])
def test_invertible_approximation_is_flow_along_requested_potential(operator_class, first_order, flow_class):
    operator = operator_class(fl.Latent("phi", GRID))
    half_phi = 0.5 * operator.phi
    flow = operator.build_invertible_approximation(1e-3, phi=half_phi, first_order=first_order)
    assert flow.is_same(flow_class(half_phi, 1e-3))


def test_invertible_approximation_of_inverse_flow_is_inverted():
    phi = draw_white_phi(GRID, 0.2)
    field = fl.Space(GRID).white_noise(0)
    actual = fl.LenseFlow(phi).inv.build_invertible_approximation(0.1) @ field
    expected = FiniteDifferenceFlow(phi, 0.1).inv @ field
    np.testing.assert_array_equal(actual.array, expected.array)
