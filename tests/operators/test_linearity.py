import numpy as np
import pytest

import fieldlens as fl
from fieldlens.operators import NotLinearError, extract_linear_operator
from tests.operators import dense
from tests.operators.dense import assert_matches_matrix, flatten_pixels, make_small_space

SPACE = make_small_space()
f = fl.Latent("f", SPACE.grid, spin=2)
a = fl.Parameter("a", 1.0)


def test_extract_linear_operator_omits_constant_offset(rng):
    c, c_matrix = dense.make_fourier_diagonal(SPACE, rng)
    offset = SPACE.white_noise(rng).to(fl.EBFourier)
    operator = extract_linear_operator(a * offset - c @ (a * f + offset) + offset * f, f).given({"a": 3.0})
    assert_matches_matrix(operator, np.diag(flatten_pixels(offset)) - 3 * c_matrix, SPACE)


@pytest.mark.parametrize("expression", [f * f, f**2 + f, fl.Diagonal(f) @ f, fl.dot(f, f) * f])
def test_extract_linear_operator_rejects_nonlinear_expression(expression):
    with pytest.raises(NotLinearError):
        extract_linear_operator(expression, f)
