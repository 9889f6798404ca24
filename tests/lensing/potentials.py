"""Lensing potentials for tests. ``curvature`` is the largest absolute eigenvalue of the Hessian."""

import numpy as np

import fieldlens as fl


def zero_nyquist_wavenumbers(wavenumbers, pixel_size):
    return np.where(np.isclose(abs(wavenumbers * pixel_size), np.pi), 0, wavenumbers)


def compute_deflection(phi):
    """Return the spectral derivatives of ``phi`` along y and x, as arrays."""
    grid = phi.grid
    modes = phi.to(fl.Fourier).array
    ly = zero_nyquist_wavenumbers(grid.ly, grid.dy)
    lx = zero_nyquist_wavenumbers(grid.lx, grid.dx)
    return np.fft.irfft2(1j * ly * modes, grid.shape), np.fft.irfft2(1j * lx * modes, grid.shape)


def compute_hessian_eigenvalues(phi):
    grid = phi.grid
    modes = phi.to(fl.Fourier).array
    ly = zero_nyquist_wavenumbers(grid.ly, grid.dy)
    lx = zero_nyquist_wavenumbers(grid.lx, grid.dx)
    xx, xy, yy = (np.fft.irfft2(-factor * modes, grid.shape) for factor in (lx * lx, lx * ly, ly * ly))
    gap = np.hypot(xx - yy, 2 * xy)
    return np.array([xx + yy - gap, xx + yy + gap]) / 2


def _scale_to_curvature(array, grid, curvature):
    phi = fl.Map(array, grid)
    return phi * float(curvature / abs(compute_hessian_eigenvalues(phi)).max())


def draw_fiducial_phi(grid, amplitude=1.0, seed=0, batch=()):
    covariance = fl.covariance(grid, PP=fl.fiducial_spectra()["PP"])
    return amplitude * covariance.sample(np.random.default_rng(seed), batch)


def make_sinusoid_phi(grid, curvature, wave_counts=(0, 1)):
    y, x = np.meshgrid(*(2 * np.pi * np.arange(side) / side for side in grid.shape), indexing="ij")
    return _scale_to_curvature(np.cos(wave_counts[0] * y + wave_counts[1] * x + 0.3), grid, curvature)


def make_gaussian_phi(grid, curvature, sigma_pixels=3.0):
    """Make a Gaussian peak, which magnifies if ``curvature`` is positive."""
    y, x = (np.arange(side) - side // 2 for side in grid.shape)
    return _scale_to_curvature(np.exp(-(y[:, None] ** 2 + x**2) / (2 * sigma_pixels**2)), grid, curvature)


def draw_band_limited_phi(grid, curvature, band=(0.0, 0.3), seed=0):
    """Draw white noise between two fractions of the Nyquist frequency."""
    is_in_band = (grid.ell > band[0] * grid.nyquist) & (grid.ell <= band[1] * grid.nyquist)
    modes = np.fft.rfft2(np.random.default_rng(seed).standard_normal(grid.shape))
    return _scale_to_curvature(np.fft.irfft2(is_in_band * modes, grid.shape), grid, curvature)


def draw_white_phi(grid, curvature, seed=0):
    return draw_band_limited_phi(grid, curvature, (0, 1), seed)
