import numpy as np
import pytest

import fieldlens as fl
from tests.lensing.lenseflow.runge_kutta_reference import RungeKuttaFlow
from tests.lensing.potentials import (
    draw_band_limited_phi,
    draw_fiducial_phi,
    make_gaussian_phi,
    make_sinusoid_phi,
)

TOLERANCES = {"float32": [1e-2, 1e-3, 1e-4, 1e-5], "float64": [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8]}


def make_grid(shape, pixel_arcmin=3.0):
    return fl.Grid(shape, pixel_arcmin, "float64")


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def pack_complex(field):
    return field.array[..., 0, :, :] + 1j * field.array[..., 1, :, :]


SMALL_GRID_POTENTIALS = {
    "fiducial at 3 arcmin": lambda: draw_fiducial_phi(make_grid(32)),
    "0.1 times fiducial": lambda: draw_fiducial_phi(make_grid(32), 0.1),
    "2 times fiducial": lambda: draw_fiducial_phi(make_grid(32), 2),
    "fiducial at 2 arcmin": lambda: draw_fiducial_phi(make_grid(32, 2.0)),
    "fiducial at 1 arcmin": lambda: draw_fiducial_phi(make_grid(32, 1.0)),
    "fiducial at 0.5 arcmin": lambda: draw_fiducial_phi(make_grid(48, 0.5)),
    "odd shape with unequal signed pixels": lambda: draw_fiducial_phi(make_grid((15, 21), (2.0, -3.5))),
    "two rows": lambda: draw_fiducial_phi(make_grid((2, 32))),
    "3 x 5 pixels": lambda: draw_band_limited_phi(make_grid((3, 5)), 0.4, (0, 2)),
    "long wave with large deflection": lambda: make_sinusoid_phi(make_grid((4, 128)), 0.3),
    "oblique wave": lambda: make_sinusoid_phi(make_grid(16), 0.3, (1, 1)),
    "short wave": lambda: make_sinusoid_phi(make_grid(16), 0.55, (0, 2)),
    "short wave near caustic": lambda: make_sinusoid_phi(make_grid(16), 0.9, (0, 2)),
    "magnifying Gaussian": lambda: make_gaussian_phi(make_grid(16), 0.9, 0.6),
    "demagnifying Gaussian beyond convergence radius": lambda: make_gaussian_phi(make_grid(16), -1.5, 2),
    "large scales only": lambda: draw_band_limited_phi(make_grid(33), 0.3, (0, 0.15)),
    "pixel scales only": lambda: draw_band_limited_phi(make_grid(16), 0.5, (0.8, 1.5)),
}


@pytest.mark.parametrize("inverse", [False, True], ids=["forward", "inverse"])
@pytest.mark.parametrize("name", SMALL_GRID_POTENTIALS)
def test_flow_and_adjoint_match_runge_kutta_within_tolerance(name, inverse):
    phi = SMALL_GRID_POTENTIALS[name]().to(fl.Fourier)
    noise = fl.Space(phi.grid, 2).white_noise(1, (max(1, 512 // phi.grid.size),))
    reference = RungeKuttaFlow(phi.to(fl.Map).array, phi.grid.dy, phi.grid.dx)
    expected = reference.apply(pack_complex(noise), 1e-9, inverse=inverse)
    expected_adjoint = reference.apply(pack_complex(noise), 1e-9, adjoint=True, inverse=inverse)
    for dtype, tolerances in TOLERANCES.items():
        grid = phi.grid.replace(dtype=dtype)
        f = fl.QUMap(noise.array, grid)
        for tolerance in tolerances:
            flow = fl.LenseFlow(fl.Fourier(phi.array, grid), tolerance)
            if inverse:
                flow = flow.inv
            assert compute_relative_error(pack_complex(flow @ f), expected) < tolerance, dtype
            assert compute_relative_error(pack_complex(flow.H @ f), expected_adjoint) < tolerance, dtype


LARGE_GRID_POTENTIALS = {
    "fiducial": draw_fiducial_phi,
    "long wave": lambda grid: make_sinusoid_phi(grid, 0.08),
    "oblique wave": lambda grid: make_sinusoid_phi(grid, 0.2, (4, 4)),
    "short wave": lambda grid: make_sinusoid_phi(grid, 0.5, (0, 16)),
    "narrow band": lambda grid: draw_band_limited_phi(grid, 0.2, (0.05, 0.08)),
    "wide Gaussian": lambda grid: make_gaussian_phi(grid, 0.4, 9),
    "narrow Gaussian": lambda grid: make_gaussian_phi(grid, 0.68, 0.7),
    "demagnifying Gaussian": lambda grid: make_gaussian_phi(grid, -0.68, 2),
    "white": lambda grid: draw_band_limited_phi(grid, 0.65, (0, 1.5)),
    "1.6 times fiducial": lambda grid: draw_fiducial_phi(grid, 1.6, seed=2),
    "fiducial at 1.5 arcmin": lambda grid: draw_fiducial_phi(grid.replace(pixel_arcmin=1.5), seed=1),
}


@pytest.mark.parametrize("name", LARGE_GRID_POTENTIALS)
def test_subsampled_error_prediction_meets_tolerance_on_large_grid(name):
    phi = LARGE_GRID_POTENTIALS[name](make_grid(128))
    noise = fl.Space(phi.grid, 2).white_noise(1)
    # Runge-Kutta is too slow on this grid. The test above validates the series at a tight tolerance.
    expected = (fl.LenseFlow(phi, 1e-12) @ noise).array
    for tolerance in np.logspace(-8, -2, 13):
        assert compute_relative_error((fl.LenseFlow(phi, tolerance) @ noise).array, expected) < tolerance


def test_float32_pixel_potential_meets_tolerance_despite_large_scale_power():
    grid32 = fl.Grid(256, 0.5)
    grid64 = grid32.replace(dtype="float64")
    phi = draw_fiducial_phi(grid32).to(fl.Map)
    noise = fl.Space(grid32, 2).white_noise(1)
    expected = fl.LenseFlow(fl.Map(phi.array, grid64), 1e-7) @ fl.QUMap(noise.array, grid64)
    assert compute_relative_error((fl.LenseFlow(phi, 1e-5) @ noise).array, expected.array) < 1e-5


@pytest.mark.parametrize("inverse", [False, True], ids=["forward", "inverse"])
@pytest.mark.parametrize("curvature", [0.45, 0.9])
def test_batch_schedule_meets_tolerance_for_largest_potential(curvature, inverse):
    grid = make_grid(12)
    largest_phi = make_gaussian_phi(grid, curvature, 1.5)
    largest_index = 17
    flow = fl.LenseFlow(largest_phi * np.where(np.arange(40) == largest_index, 1, 0.01))
    if inverse:
        flow = flow.inv
    noise = fl.Space(grid, 2).white_noise(1, (4, 1))
    reference = RungeKuttaFlow(largest_phi.array, grid.dy, grid.dx)
    expected = reference.apply(pack_complex(noise[:, 0]), 1e-6, inverse=inverse)
    assert compute_relative_error(pack_complex(flow @ noise)[:, largest_index], expected) < 1e-4


def test_fiducial_potential_needs_at_most_16_terms():
    flows = [fl.LenseFlow(draw_fiducial_phi(fl.Grid(256, 3.0), seed=seed)) for seed in range(5)]
    assert np.median([flow.schedule.term_count for flow in flows]) <= 16
    assert np.median([flow.inv.schedule.term_count for flow in flows]) <= 16


def test_predicted_schedule_runs_no_probe_flow():
    flow = fl.LenseFlow(draw_fiducial_phi(fl.Grid(256, 3.0)))
    with fl.count_operations() as counts:
        flow @ fl.Space(flow.grid, 2).white_noise(1)
    assert counts["term"] == flow.schedule.term_count


def test_tolerance_below_float32_precision_gives_rounding_level_error():
    grid = fl.Grid(32, 3.0)
    phi = draw_fiducial_phi(grid).to(fl.Map)
    noise = fl.Space(grid, 2).white_noise(1)
    expected = RungeKuttaFlow(phi.array, grid.dy, grid.dx).apply(pack_complex(noise), 1e-8)
    assert compute_relative_error(pack_complex(fl.LenseFlow(phi, 1e-12) @ noise), expected) < 1e-6


@pytest.mark.parametrize("curvature", [0.03, 0.037, 0.045])
def test_float32_flow_meets_tolerance_when_large_terms_cancel(curvature):
    phi = make_sinusoid_phi(make_grid((8, 512)), curvature).to(fl.Fourier)
    noise = fl.Space(phi.grid, 2).white_noise(1)
    grid32 = phi.grid.replace(dtype="float32")
    expected = (fl.LenseFlow(phi, 1e-10) @ noise).array
    for tolerance in np.logspace(-5, -3, 21):
        lensed = fl.LenseFlow(fl.Fourier(phi.array, grid32), tolerance) @ fl.QUMap(noise.array, grid32)
        assert compute_relative_error(lensed.array, expected) < tolerance
