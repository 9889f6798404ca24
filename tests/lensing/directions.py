"""The four ways to apply a flow, as a test parametrization."""

import pytest

DIRECTIONS = {
    "forward": lambda flow: flow,
    "adjoint": lambda flow: flow.H,
    "inverse": lambda flow: flow.inv,
    "inverse adjoint": lambda flow: flow.inv.H,
}
parametrize_direction = pytest.mark.parametrize("with_direction", DIRECTIONS.values(), ids=DIRECTIONS)
