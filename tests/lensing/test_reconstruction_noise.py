import numpy as np
import pytest

import fieldlens as fl
from fieldlens.lensing.reconstruction_noise import compute_inverse_n0


def sum_inverse_n0_directly(grid, row, column, spectra, noise_power, is_in_band):
    """Compute 1 / N0 of Hu and Okamoto at one L, as a sum over mode pairs of the EE, EB and BB terms."""
    ly, lx = np.broadcast_arrays(grid.ly, 2 * np.pi * np.fft.fftfreq(grid.shape[1], grid.dx))
    # Wave vectors as complex numbers, with L = l1 + l2.
    L = grid.lx[0, column] + 1j * grid.ly[row, 0]
    l1 = lx + 1j * ly
    l2 = L - l1
    angle = 2 * (np.angle(l1) - np.angle(l2))
    total = 0.0
    for first, second in ("EE", "EB", "BE", "BB"):
        power_1 = spectra[first](abs(l1))
        power_2 = spectra[second](abs(l2))
        weight = power_1 * (L.conjugate() * l1).real + power_2 * (L.conjugate() * l2).real
        weight = weight * (np.cos(angle) if first == second else np.sin(angle))
        variance = (power_1 + noise_power) * (power_2 + noise_power)
        total += np.sum(is_in_band(abs(l1)) * is_in_band(abs(l2)) * weight**2 / (2 * variance))
    return total / (grid.size * grid.pixel_area)


@pytest.mark.parametrize(("shape", "pixel_arcmin"), [((32, 32), (3.0, 3.0)), ((27, 40), (2.5, -3.0))])
def test_inverse_n0_matches_direct_sum_over_mode_pairs(shape, pixel_arcmin):
    grid = fl.Grid(shape, pixel_arcmin, "float64")
    noise_power = 3e-6
    spectra = {"E": fl.fiducial_spectra()["EE"], "B": np.zeros_like}

    def is_in_band(ell):
        return (ell > 300) & (ell < 1700)

    cmb_covariance = fl.covariance(grid, EE=spectra["E"])
    inverse_noise = fl.fourier_filter(grid, lambda ell: is_in_band(ell) * grid.pixel_area / noise_power)
    operator = compute_inverse_n0(
        cmb_covariance, fl.covariance(grid, PP=0.0), inverse_noise, fl.Space(grid, 2)
    )
    actual = operator.diagonal.array.real / grid.pixel_area
    for row, column in [(0, 1), (2, 3), (-5, 4), (7, 0)]:
        expected = sum_inverse_n0_directly(grid, row, column, spectra, noise_power, is_in_band)
        assert actual[row, column] == pytest.approx(expected, rel=1e-8)


def test_lensing_b_modes_increase_n0_of_low_noise_data():
    grid = fl.Grid(48, 3.0, "float64")
    spectra = fl.fiducial_spectra()
    cmb_covariance = fl.covariance(grid, EE=spectra["EE"])
    inverse_noise = fl.fourier_filter(grid, 1 / fl.pixel_variance(1.0, grid))

    def compute_n0(phi_spectrum):
        phi_covariance = fl.covariance(grid, PP=phi_spectrum)
        operator = compute_inverse_n0(cmb_covariance, phi_covariance, inverse_noise, fl.Space(grid, 2))
        return 1 / operator.diagonal.array[0, 3].real

    # Lensing B modes act as 5 uK arcmin of white noise, 25 times the power of this noise at low l.
    assert 3 < compute_n0(spectra["PP"]) / compute_n0(0.0) < 26
