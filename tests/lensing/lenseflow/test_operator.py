import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fieldlens as fl
from fieldlens.backends import threads
from tests.lensing.directions import parametrize_direction
from tests.lensing.potentials import draw_fiducial_phi, draw_white_phi, make_gaussian_phi, make_sinusoid_phi
from tests.strategies import fields, grids, seeds

GRID = fl.Grid((12, 10), (3.0, -2.0), "float64")
CURVATURES = st.sampled_from([0.05, 0.4, 0.85])


def compute_norm(field):
    return np.sqrt(fl.dot(field, field))


@given(fields(2), CURVATURES, seeds(), st.booleans())
def test_adjoint_passes_dot_product_test_at_loose_tolerance_in_any_basis(pair, curvature, seed, inverse):
    f, g = pair
    flow = fl.LenseFlow(draw_white_phi(f.grid, curvature, seed), 1e-2)
    if inverse:
        flow = flow.inv
    scale = compute_norm(f) * compute_norm(g)
    assert fl.dot(g, flow @ f) == pytest.approx(fl.dot(flow.H @ g, f), abs=1e-12 * scale)


@given(grids(), CURVATURES, seeds())
def test_adjoint_matrix_is_transpose_of_flow_matrix(grid, curvature, seed):
    flow = fl.LenseFlow(draw_white_phi(grid, curvature, seed))
    space = fl.Space(grid)
    for operator in (flow, flow.inv):
        np.testing.assert_allclose(fl.to_dense(operator.H, space), fl.to_dense(operator, space).T, atol=1e-12)


@pytest.mark.parametrize("spin", [0, 2, (0, 2)], ids=str)
@pytest.mark.parametrize("shape", [(128, 64), (64, 128), (45, 63)], ids=str)
def test_lenseflow_passes_check_operator_on_rectangular_grids(shape, spin, backend):
    grid = fl.Grid(shape, 3.0, backend=backend)
    errors = fl.check_operator(fl.LenseFlow(draw_fiducial_phi(grid)), fl.Space(grid, spin), invertible=True)
    assert errors["adjoint"] < 1e-5
    assert errors["inverse"] < 2e-4


@parametrize_direction
@pytest.mark.parametrize("shape", [(128, 64), (45, 63)], ids=str)
def test_transposing_scalar_input_transposes_output(shape, with_direction):
    grid = fl.Grid(shape, (3.0, -2.5), "float64")
    transposed_grid = fl.Grid(shape[::-1], (-2.5, 3.0), "float64")
    phi = draw_fiducial_phi(grid).to(fl.Map)
    f = fl.Space(grid).white_noise(1)
    expected = with_direction(fl.LenseFlow(phi, 1e-10)) @ f
    transposed_flow = with_direction(fl.LenseFlow(fl.Map(phi.array.T, transposed_grid), 1e-10))
    actual = transposed_flow @ fl.Map(f.array.T, transposed_grid)
    np.testing.assert_allclose(actual.array.T, expected.array, atol=1e-8)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-10])
@pytest.mark.parametrize("pixel_arcmin", [3.0, 0.5])
def test_inverse_flow_recovers_input_within_tolerance(pixel_arcmin, tolerance, backend):
    grid = fl.Grid(64, pixel_arcmin, "float64", backend)
    flow = fl.LenseFlow(draw_fiducial_phi(grid), tolerance)
    f = fl.Space(grid, 2).white_noise(1)
    assert compute_norm(flow @ f - f) > 0.1 * compute_norm(f)
    assert compute_norm(flow.inv @ (flow @ f) - f) < 2 * tolerance * compute_norm(f)
    assert compute_norm(flow.H @ (flow.inv.H @ f) - f) < 2 * tolerance * compute_norm(f)


@parametrize_direction
def test_flow_with_zero_potential_is_identity(with_direction):
    f = fl.Space(GRID, 2).white_noise(1)
    flow = with_direction(fl.LenseFlow(fl.Space(GRID).zeros()))
    np.testing.assert_array_equal((flow @ f).array, f.array)


@parametrize_direction
@pytest.mark.parametrize("spin", [2, (0, 2)], ids=str)
def test_each_stokes_map_is_lensed_as_scalar_field(spin, with_direction):
    flow = with_direction(fl.LenseFlow(draw_white_phi(GRID, 0.4)))
    f = fl.Space(GRID, spin).white_noise(1)
    lensed = flow @ f.to(fl.Basis.EB_FOURIER)
    assert type(lensed) is type(f)
    for name in f.components:
        np.testing.assert_allclose(lensed[name].array, (flow @ f[name]).array, atol=1e-12)


@parametrize_direction
@pytest.mark.parametrize("spin", [0, 2, (0, 2)], ids=str)
@pytest.mark.parametrize(
    ("phi_batch", "f_batch"), [((3,), ()), ((), (3,)), ((3,), (3,)), ((2, 1), (3,))], ids=str
)
def test_batched_flow_matches_separate_flows(phi_batch, f_batch, spin, with_direction):
    phi = draw_fiducial_phi(GRID, batch=phi_batch).to(fl.Map)
    f = fl.Space(GRID, spin).white_noise(1, f_batch)
    lensed = with_direction(fl.LenseFlow(phi, 1e-11)) @ f
    ones = np.ones(np.broadcast_shapes(phi_batch, f_batch))
    assert lensed.batch_shape == ones.shape
    for index in np.ndindex(ones.shape):
        expected = with_direction(fl.LenseFlow((phi * ones)[index], 1e-11)) @ (f * ones)[index]
        np.testing.assert_allclose(lensed[index].array, expected.array, atol=1e-9)


def test_batch_split_into_chunks_matches_separate_flows(backend):
    grid = fl.Grid((128, 64), 3.0, backend=backend)
    phi_batch = draw_fiducial_phi(grid, batch=(3,))
    f_batch = fl.Space(grid, (0, 2)).white_noise(1, (3,))
    for lensed, phi, f in zip(fl.LenseFlow(phi_batch) @ f_batch, phi_batch, f_batch, strict=True):
        assert compute_norm(lensed - fl.LenseFlow(phi) @ f) < 2e-4 * compute_norm(f)


@pytest.mark.parametrize("pixel_arcmin", [3.0, 1.0])
def test_flow_and_its_inverse_have_unit_determinant(pixel_arcmin):
    grid = fl.Grid((16, 15), pixel_arcmin, "float64")
    flow = fl.LenseFlow(draw_fiducial_phi(grid, 1.5), 1e-6)
    space = fl.Space(grid)
    assert flow.logdet(space) == 0
    for operator in (flow, flow.inv):
        sign, logdet = np.linalg.slogdet(fl.to_dense(operator, space))
        assert sign == 1
        assert abs(logdet) < 1e-6 * grid.size


@parametrize_direction
def test_flow_is_bitwise_independent_of_thread_count(monkeypatch, with_direction):
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 100)
    grid = fl.Grid((45, 63), 3.0)
    phi = draw_fiducial_phi(grid)
    f = fl.Space(grid, (0, 2)).white_noise(1)
    with fl.using_threads(1):
        expected = with_direction(fl.LenseFlow(phi)) @ f
    with fl.using_threads(3):
        actual = with_direction(fl.LenseFlow(phi)) @ f
    np.testing.assert_array_equal(actual.array, expected.array)


@parametrize_direction
@pytest.mark.parametrize("basis", [fl.Basis.STOKES_MAP, fl.Basis.EB_FOURIER], ids=lambda basis: basis.name)
def test_flow_does_not_modify_inputs_or_earlier_results(basis, with_direction):
    phi = draw_white_phi(GRID, 0.8).to(basis)
    f = fl.Space(GRID, 2).white_noise(1).to(basis)
    original_arrays = [phi.array.copy(), f.array.copy()]
    flow = with_direction(fl.LenseFlow(phi))
    lensed = flow @ f
    original_arrays.append(lensed.array.copy())
    flow @ lensed
    for field, original_array in zip([phi, f, lensed], original_arrays, strict=True):
        np.testing.assert_array_equal(field.array, original_array)


@parametrize_direction
@pytest.mark.parametrize(
    "phi",
    [
        make_sinusoid_phi(GRID, 1.01),
        make_gaussian_phi(GRID, 3, 1.5),
        draw_white_phi(GRID, 1) * np.array([0.1, 5]),
    ],
    ids=["marginal caustic", "caustic along both axes", "caustic in one batch element"],
)
def test_flow_rejects_potential_with_caustic(phi, with_direction):
    with pytest.raises(fl.LensError, match="Jacobian is singular"):
        with_direction(fl.LenseFlow(phi)) @ fl.Space(GRID).white_noise(1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_flow_rejects_non_finite_potential(value):
    array = draw_white_phi(GRID, 0.3).array.copy()
    array[3, 4] = value
    with pytest.raises(fl.LensError, match="NaN or infinity"):
        fl.LenseFlow(fl.Map(array, GRID)) @ fl.Space(GRID).white_noise(1)


@pytest.mark.parametrize("phi", [np.zeros(GRID.shape), fl.Space(GRID, 2).zeros()], ids=["array", "spin 2"])
def test_lenseflow_requires_spin_0_field_as_potential(phi):
    with pytest.raises(fl.InputError, match="spin-0 field"):
        fl.LenseFlow(phi)


@pytest.mark.parametrize("tolerance", [0, 1, np.nan])
def test_lenseflow_rejects_out_of_range_tolerance(tolerance):
    with pytest.raises(fl.InputError, match="tolerance must be in"):
        fl.LenseFlow(draw_white_phi(GRID, 0.3), tolerance)


def test_flow_rejects_field_with_mismatched_grid_or_batch_shape():
    flow = fl.LenseFlow(draw_fiducial_phi(GRID, batch=(2,)))
    with pytest.raises(fl.InputError, match="grid"):
        flow @ fl.Space(GRID.replace(pixel_arcmin=1.0)).zeros()
    with pytest.raises(fl.InputError, match="batch"):
        flow @ fl.Space(GRID).zeros((3,))
