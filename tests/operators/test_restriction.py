"""Operators between different spaces: ``Component`` and ``Resample``."""

import numpy as np
import pytest

import fieldlens as fl
from tests.surveys import compute_dense_matrix, flatten_pixels

GRID = fl.Grid((6, 7), (9.0, -8.0), "float64")
FINE_GRID = fl.Grid((9, 14), (6.0, -4.0), "float64")


def compute_matrix(operator):
    return compute_dense_matrix(operator.__matmul__, operator.resolve_input_space())


def compute_adjoint_matrix(operator):
    return compute_dense_matrix(operator.H.__matmul__, operator.resolve_output_space())


@pytest.mark.parametrize(("spin", "name"), [*(((0, 2), name) for name in "TPQUEB"), (2, "Q"), (2, "B")])
def test_component_has_orthonormal_rows_and_matches_field_indexing(spin, name, backend):
    space = fl.Space(GRID.replace(backend=backend), spin)
    component = fl.Component(space, name)
    matrix = compute_matrix(component)
    adjoint_matrix = compute_adjoint_matrix(component)
    np.testing.assert_allclose(adjoint_matrix, matrix.T, atol=1e-12)
    np.testing.assert_allclose(matrix @ adjoint_matrix, np.eye(len(matrix)), atol=1e-12)
    field = space.white_noise(0)
    actual = fl.evaluate(fl.Latent("f", space.grid, spin)[name], f=field)
    np.testing.assert_allclose(flatten_pixels(actual), flatten_pixels(field[name]), atol=1e-12)


def test_resample_preserves_plane_wave_and_has_exact_adjoint(backend):
    def make_plane_wave(grid):
        y, x = np.indices(grid.shape) / np.array(grid.shape)[:, None, None]
        return fl.Map(np.cos(2 * np.pi * (2 * y - 3 * x) + 1), grid.replace(backend=backend))

    fine_wave = make_plane_wave(FINE_GRID)
    coarse_wave = make_plane_wave(GRID)
    resample = fl.Resample(fl.Space.from_field(fine_wave), coarse_wave.grid)
    np.testing.assert_allclose(flatten_pixels(resample @ fine_wave), flatten_pixels(coarse_wave), atol=1e-12)
    np.testing.assert_allclose(compute_adjoint_matrix(resample), compute_matrix(resample).T, atol=1e-12)


def test_composites_across_spaces_match_dense_algebra_and_reject_mismatches():
    space = fl.Space(FINE_GRID, (0, 2))
    downsample = fl.Resample(space, GRID)
    coarse_space = downsample.resolve_output_space()
    select_t = fl.Component(coarse_space, "T")
    select_q = fl.Component(coarse_space, "Q")
    beam = fl.fourier_filter(GRID, lambda ell: 1 / (1 + ell / 900))
    product = beam @ (select_t + 2 * select_q) @ downsample

    beam_matrix = compute_dense_matrix(beam.__matmul__, fl.Space(GRID))
    selection_matrix = compute_matrix(select_t) + 2 * compute_matrix(select_q)
    expected = beam_matrix @ selection_matrix @ compute_matrix(downsample)
    np.testing.assert_allclose(compute_matrix(product), expected, atol=1e-12)
    np.testing.assert_allclose(compute_adjoint_matrix(product).T, expected, atol=1e-12)

    field = space.white_noise(0)
    solution = np.linalg.solve(np.eye(space.dimension) + expected.T @ expected, flatten_pixels(field))
    np.testing.assert_allclose(flatten_pixels((1 + product.H @ product).inv @ field), solution, atol=1e-8)

    for action, expected_message in (
        (lambda: product.inv, "no inverse"),
        (lambda: downsample @ beam, "different grids"),
        (lambda: select_t + fl.Component(coarse_space, "P"), "different spaces"),
        (lambda: fl.Resample(space, fl.Grid(6, 9.0)), "same patch"),
        (lambda: fl.Component(fl.Space(GRID, 2), "T"), "no component"),
    ):
        with pytest.raises(fl.InputError, match=expected_message):
            action()


@pytest.mark.parametrize(
    "build_operator",
    [lambda space: fl.Component(space, "B"), lambda space: fl.Resample(space, FINE_GRID)],
    ids=["Component", "Resample"],
)
def test_check_operator_and_to_dense_support_operators_between_spaces(build_operator):
    operator = build_operator(fl.Space(GRID, 2))
    assert fl.check_operator(operator)["adjoint"] < 1e-12
    np.testing.assert_allclose(fl.to_dense(operator), compute_matrix(operator), atol=1e-12)
    with pytest.raises(fl.OperatorCheckError, match="adjoint"):
        fl.check_operator(operator.replace(apply_adjoint=lambda field: 2 * (operator.H @ field)))
