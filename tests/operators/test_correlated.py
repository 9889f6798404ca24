"""Covariances with cross-spectra between T, E and B."""

from itertools import pairwise

import numpy as np
import pytest

import fieldlens as fl
from tests.surveys import compute_dense_matrix, flatten_pixels

SPECTRA = {name: fl.fiducial_spectra(True)[name] for name in ("TT", "TE", "EE", "BB")}


def compute_reference_covariance(grid, spectra_by_mode):
    """Build the pixel covariance from its definition, given arrays of TT, TE, EE and BB over the modes."""
    tt, te, ee, bb = (spectra_by_mode[name] / grid.pixel_area for name in ("TT", "TE", "EE", "BB"))

    def apply_covariance(field):
        t, e, b = np.moveaxis(field.to(fl.TEBFourier).array, -3, 0)
        return fl.TEBFourier(np.stack([tt * t + te * e, te * t + ee * e, bb * b], -3), grid)

    return compute_dense_matrix(apply_covariance, fl.Space(grid, (0, 2)))


@pytest.mark.parametrize("shape", [(6, 6), (5, 8)])
def test_te_covariance_root_pseudo_inverse_and_logdet_match_dense_matrix(shape, backend):
    host_grid = fl.Grid(shape, (9.0, -8.0), "float64")
    spectra_by_mode = {name: spectrum(host_grid.ell) for name, spectrum in SPECTRA.items()}
    expected = compute_reference_covariance(host_grid, spectra_by_mode)
    space = fl.Space(host_grid.replace(backend=backend), (0, 2))
    covariance = fl.covariance(space.grid, **SPECTRA)

    np.testing.assert_allclose(compute_dense_matrix(covariance.__matmul__, space), expected, atol=1e-9)
    root = compute_dense_matrix(covariance.sqrt.__matmul__, space)
    np.testing.assert_allclose(root @ root.T, expected, atol=1e-9)
    pseudo_inverse = compute_dense_matrix(covariance.pinv.__matmul__, space)
    np.testing.assert_allclose(pseudo_inverse, np.linalg.pinv(expected, 1e-11), atol=1e-7)
    assert float(covariance.logdet()) == pytest.approx(np.log(np.linalg.eigvalsh(expected)[3:]).sum())


def test_te_covariance_gives_expected_sample_cross_spectrum_and_density_gradient():
    grid = fl.Grid(32, 8.0, "float64")
    covariance = fl.covariance(grid, **SPECTRA)
    edges = [250, 360, 480]
    actual = fl.power_spectrum(covariance.sample(0, (300,)), bins=edges)["TE"].mean(axis=0)
    expected = [
        SPECTRA["TE"](grid.ell[(grid.ell >= low) & (grid.ell < high)]).mean() for low, high in pairwise(edges)
    ]
    np.testing.assert_allclose(actual, expected, rtol=0.15, atol=3e-4)

    field = covariance.sample(1)
    posterior = fl.Posterior(fl.Normal(fl.Latent("f", grid, (0, 2)), cov=covariance))
    gradient = posterior.gradient(f=field)["f"]
    np.testing.assert_allclose(flatten_pixels(gradient), -flatten_pixels(covariance.pinv @ field), atol=1e-8)


@pytest.mark.parametrize(
    ("spectra", "expected_message"),
    [({"TT": 1, "TE": 1}, "requires TT and EE"), ({"TT": 1, "EE": 1, "TE": 2}, "exceeds")],
)
def test_covariance_rejects_te_inconsistent_with_auto_spectra(spectra, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        fl.covariance(fl.Grid(4, 3.0), **spectra)


def test_rotated_covariance_has_exact_inverse_and_logdet_and_samples_tb_and_eb():
    grid = fl.Grid((5, 6), 9.0, "float64")
    space = fl.Space(grid, (0, 2))
    rotation = fl.Rotation(degrees=20.0)
    covariance = rotation @ fl.covariance(grid, TT=4e-5, TE=1e-5, EE=2e-5, BB=1e-5) @ rotation.H
    matrix = compute_dense_matrix(covariance.__matmul__, space)
    inverse = compute_dense_matrix(covariance.inv.__matmul__, space)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-10)
    assert float(covariance.logdet()) == pytest.approx(np.linalg.slogdet(matrix)[1])

    spectra = fl.power_spectrum(covariance.sample(0, (4000,)), bins=[1, 900])
    sin, cos = np.sin(np.radians(40)), np.cos(np.radians(40))
    actual = [abs(spectra[name].mean()) for name in ("TB", "EB")]
    np.testing.assert_allclose(actual, [1e-5 * sin, 1e-5 * sin * cos], rtol=0.1)
