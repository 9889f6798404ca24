"""Compares values with concrete arithmetic, and reverse-mode gradients with finite differences."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.expressions import Symbol
from tests.expressions.differences import assert_gradients_match
from tests.operators import dense
from tests.operators.dense import assert_close, flatten_pixels, make_small_space

SPACE = make_small_space()
SCALAR_SPACE = make_small_space(0)
SYMBOLS = Symbol("a"), Symbol("v", shape=(3,)), Symbol("f", SPACE), Symbol("m", SCALAR_SPACE)
_rng = np.random.default_rng(1)
W = dense.make_pixel_diagonal(SPACE, _rng).operator
C = dense.make_fourier_diagonal(SPACE, _rng).operator
PHASES = dense.make_fourier_diagonal(SPACE, _rng, "general").operator
BEAM = fl.fourier_filter(SPACE.grid, lambda k: np.exp(-k / 5000))
PROBE = SPACE.white_noise(_rng).to(fl.EBFourier)

FORMULAS = {
    "arithmetic": lambda a, v, f, m: (a - v[0]) * f / v[-1] - 2 * f + a**1.5 - PROBE / a,
    "pixel products": lambda a, v, f, m: m * f * f + f / (m * m + 1) - (1 - f) ** 2,
    "reused in several bases": lambda a, v, f, m: C @ f + W @ f + PHASES @ (a * f),
    "one angle": lambda a, v, f, m: fl.Rotation(degrees=20 * a) @ C @ f,
    "a map of angles": lambda a, v, f, m: fl.Rotation(degrees=20 * m).H @ C @ f,
    "symbolic pixel weights": lambda a, v, f, m: (
        (fl.Diagonal(m * m + a).inv @ W + fl.Diagonal(m * f)) @ C @ f
    ),
    "merged diagonals": lambda a, v, f, m: ((BEAM + v[0] * BEAM @ BEAM) @ (C + a)).sqrt @ f,
    "complex diagonals": lambda a, v, f, m: (a * PHASES + v[1] * C).H @ f,
    "positive solve": lambda a, v, f, m: (a * C + v[1] * W).inv @ f,
    "general solve": lambda a, v, f, m: (a * W @ fl.Rotation(degrees=9 * m) + C).inv.H @ f,
}


def draw_values(rng, batch=()):
    return {
        "a": rng.uniform(1, 2, batch),
        "v": rng.uniform(1, 2, (*batch, 3)),
        "f": SPACE.white_noise(rng, batch).to(fl.QUFourier),
        "m": SCALAR_SPACE.white_noise(rng, batch),
    }


@pytest.mark.parametrize("name", FORMULAS)
def test_expression_matches_concrete_formula_in_value_and_gradients(name, rng):
    formula = FORMULAS[name]
    values = draw_values(rng)
    expression = formula(*SYMBOLS)
    assert_close(flatten_pixels(fl.evaluate(expression, **values)), flatten_pixels(formula(**values)), 1e-8)
    gradients = fl.gradient(fl.dot(PROBE, expression), **values)
    assert gradients.keys() == expression.symbols.keys()
    assert_gradients_match(lambda **point: fl.dot(PROBE, formula(**point)), values, gradients, rng)


@pytest.mark.parametrize("name", FORMULAS)
def test_batched_gradient_matches_loop_over_elements(name, rng):
    objective = fl.dot(PROBE, FORMULAS[name](*SYMBOLS))
    values = draw_values(rng, (2,))
    batch_gradients = fl.gradient(objective, **values)
    for index in range(2):
        element_values = {symbol: value[index] for symbol, value in values.items()}
        for symbol, expected in fl.gradient(objective, **element_values).items():
            to_array = flatten_pixels if isinstance(expected, fl.Field) else np.asarray
            assert_close(to_array(batch_gradients[symbol][index]), to_array(expected), 1e-7)


@pytest.mark.parametrize("shape", [(8, 8), (7, 7), (6, 10), (12, 5), (5, 9)])
@pytest.mark.parametrize("min_wavenumber", [-1, 2000])
def test_logdet_derivative_of_scaled_covariance_is_mode_count_over_amplitude(shape, min_wavenumber):
    grid = make_small_space(shape=shape).grid
    amplitude = Symbol("A")
    cov = fl.covariance(
        grid, EE=lambda k: (k > min_wavenumber) / (k + 100), BB=lambda k: 2.0 * (k > min_wavenumber)
    )
    mode_count = 2 * np.count_nonzero(np.hypot(*dense.compute_wavenumbers(grid)) > min_wavenumber)
    for scaled_cov in (amplitude * cov, cov + (amplitude - 1) * cov):
        assert fl.gradient(scaled_cov.logdet(), A=1.7)["A"] == pytest.approx(mode_count / 1.7)
