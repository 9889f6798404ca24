import numpy as np
import pytest

import fieldlens as fl
from tests.operators.test_correlated import compute_reference_covariance
from tests.surveys import flatten_pixels

GRID = fl.Grid((6, 7), (9.0, -8.0), "float64")
SPECTRA = fl.fiducial_spectra(True)
EDGES = [300, 600, 1000]


def compute_reference_log_density(field, amplitudes_by_name):
    spectra = {name: SPECTRA[name](GRID.ell) for name in ("TT", "TE", "EE", "BB")}
    for name, amplitudes in amplitudes_by_name.items():
        spectra[name] = np.array([1, *amplitudes, 1])[np.digitize(GRID.ell, EDGES)] * spectra[name]
    variances, eigenvectors = np.linalg.eigh(compute_reference_covariance(GRID, spectra))
    # The three monopoles are null modes.
    variances = variances[3:]
    coefficients = flatten_pixels(field) @ eigenvectors[:, 3:]
    return -(coefficients**2 / variances + np.log(2 * np.pi * variances)).sum() / 2


def test_symbolic_bandpower_density_and_gradient_match_dense_covariance(backend):
    grid = GRID.replace(backend=backend)
    amplitudes = {"TT": [1.3, 0.8], "TE": [0.5, -1.1], "EE": [0.9, 1.4]}
    scaled_spectra = {
        name: fl.bands(grid, EDGES, fl.Parameter(name, 1.0, shape=(2,)))
        @ fl.fourier_filter(grid, SPECTRA[name])
        for name in amplitudes
    }
    covariance = fl.covariance(grid, BB=SPECTRA["BB"], **scaled_spectra)
    posterior = fl.Posterior(fl.Normal(fl.Latent("f", grid, (0, 2)), cov=covariance))
    field = posterior.simulate(0)["f"]

    log_density, gradient = posterior.logpdf_and_gradient(f=field, **amplitudes)
    assert float(log_density) == pytest.approx(compute_reference_log_density(field, amplitudes))
    for name in amplitudes:
        for band_index, step in enumerate(1e-4 * np.eye(2)):
            upper = compute_reference_log_density(field, amplitudes | {name: amplitudes[name] + step})
            lower = compute_reference_log_density(field, amplitudes | {name: amplitudes[name] - step})
            assert float(gradient[name][band_index]) == pytest.approx((upper - lower) / 2e-4, rel=1e-4)


@pytest.mark.parametrize(
    ("edges", "expected_message"), [([5, 3], "increasing"), ([1, 2, 3], "amplitudes must have length 2")]
)
def test_bands_rejects_decreasing_edges_and_wrong_amplitude_count(edges, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        fl.bands(GRID, edges, [1.0])
