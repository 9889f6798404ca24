import numpy as np

from fieldlens.inference.mixed_space.hessian import FiniteDifferenceHessian
from fieldlens.inference.mixed_space.state_vector import StateVector


def test_hessian_of_gaussian_applies_precision_matrix():
    precision = np.array([[2.0, 0.5], [0.5, 1.0]])

    def compute_gradient(position):
        return position.map(lambda _, block: -precision @ block)

    position = StateVector({"x": np.array([0.3, -1.0])}, ())
    hessian = FiniteDifferenceHessian(compute_gradient, position, compute_gradient(position))
    displacement = np.array([0.1, 0.2])
    np.testing.assert_allclose(
        hessian.apply(StateVector({"x": displacement}, ()))["x"], precision @ displacement
    )
