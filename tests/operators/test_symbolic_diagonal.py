import numpy as np
import pytest

import fieldlens as fl

EXPRESSIONS = {
    "scaled modes": lambda amplitude, modes, pixels: amplitude * modes,
    "sum of modes": lambda amplitude, modes, pixels: modes + amplitude**2 * modes,
    "filtered modes": lambda amplitude, modes, pixels: fl.fourier_filter(modes.grid, 2) @ (amplitude * modes),
    "pixels plus modes": lambda amplitude, modes, pixels: pixels + amplitude * modes,
    "product": lambda amplitude, modes, pixels: amplitude * modes * modes,
    "offset": lambda amplitude, modes, pixels: modes + amplitude,
    "EB pixels": lambda amplitude, modes, pixels: amplitude * pixels.to(fl.Basis.EB_MAP),
}


@pytest.mark.parametrize("modes_class", [fl.Fourier, fl.EBFourier])
@pytest.mark.parametrize("case", EXPRESSIONS)
def test_symbolic_diagonal_matches_concrete_diagonal_and_its_derivative(case, modes_class, backend, rng):
    grid = fl.Grid((6, 8), 3.0, "float64", backend)
    space = fl.Space(grid, modes_class.spin)
    modes = modes_class(rng.uniform(1, 2, modes_class.get_core_shape(grid)), grid)
    pixels, left, right = (space.white_noise(rng) for _ in range(3))

    def compute_product(amplitude):
        return fl.dot(left, fl.Diagonal(EXPRESSIONS[case](amplitude, modes, pixels)) @ right)

    expression = compute_product(fl.Parameter("A", 1.0))
    derivative = float(compute_product(1.501) - compute_product(1.499)) / 0.002
    assert float(fl.evaluate(expression, A=1.5)) == pytest.approx(float(compute_product(1.5)), rel=1e-10)
    assert float(fl.gradient(expression, A=1.5)["A"]) == pytest.approx(derivative, rel=1e-7)


GRID = fl.Grid((6, 8), 3.0, "float64")


def test_symbolic_diagonal_rejects_complex_modes():
    modes = fl.Space(GRID).white_noise(0).to(fl.Fourier)
    with pytest.raises(fl.InputError, match=r"A \* Diagonal\(g\)"):
        fl.Diagonal(fl.Parameter("A", 1.0) * modes)
    diagonal = fl.Diagonal(fl.Parameter("A", 0.0) * modes)
    assert np.isnan(fl.evaluate(diagonal @ modes, A=1.0).array).any()


def test_diagonal_of_filtered_latent_requires_explicit_pixel_basis():
    value, field = (fl.Space(GRID).white_noise(seed) for seed in (0, 1))
    beam = fl.fourier_filter(GRID, fl.gaussian_beam(5.0))
    filtered = beam @ fl.Latent("tau", GRID)
    with pytest.raises(fl.InputError, match=r"the field tau\. To multiply pixels, pass basis=Map"):
        fl.Diagonal(filtered)
    expected = ((beam @ value) * field).array
    np.testing.assert_allclose(fl.evaluate(fl.Diagonal(filtered, fl.Map) @ field, tau=value).array, expected)
    np.testing.assert_allclose((fl.Diagonal(beam @ value, fl.Map) @ field).array, expected)


def test_fourier_filter_rejects_imaginary_response():
    with pytest.raises(fl.InputError, match="response must be real"):
        fl.fourier_filter(GRID, lambda ell: 1j * ell)
    np.testing.assert_array_equal(fl.fourier_filter(GRID, 2 + 0j).entries.array, 2)
