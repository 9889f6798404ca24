"""The bias that the TE correlation causes in a fit of the temperature-to-polarization leakage.

The leakage templates are the observed temperature, which is correlated with E. The correlation cancels around
a full annulus of Fourier modes, but biases eps_Q or eps_U once a scan filter has removed part of the annulus.
"""

import numpy as np

from fieldlens.fields import Map, Space
from fieldlens.lensing.reconstruction_noise import compute_iterated_noise
from fieldlens.operators import Operator
from fieldlens.operators.fourier_approximation import compute_fourier_entries

_MASK_LEVEL_COUNT = 8


def predict_leakage_bias(
    C_f: Operator, C_phi: Operator, inverse_noise: Operator, mask: Map, tt: np.ndarray, te: np.ndarray
) -> dict[str, float]:
    """Return the expected fit of ``eps_Q`` and ``eps_U`` to maps that have no leakage.

    Args:
        C_f, C_phi: The covariances of the unlensed polarization and of the potential.
        inverse_noise: The inverse noise covariance, with the beam and the Fourier mask.
        mask: The pixel mask.
        tt, te: The raw spectra at each Fourier mode.
    """
    grid = mask.grid
    space = Space(grid, 2)
    tt_variance = tt / grid.spectrum_normalization
    te_covariance = te / grid.spectrum_normalization
    signal_variance = np.stack(list(compute_fourier_entries(C_f, space).values()))
    precision = np.stack(list(compute_fourier_entries(inverse_noise, space).values()))
    signal_variance[1] += compute_iterated_noise(C_f, C_phi, inverse_noise, space).residual_b_power

    # Each quantile of the squared mask represents a region whose noise precision is lower by that factor.
    mask_values = grid.device.to_host(mask.array)
    quantiles = (np.arange(_MASK_LEVEL_COUNT) + 0.5) / _MASK_LEVEL_COUNT
    levels = np.quantile(mask_values[mask_values > 0] ** 2, quantiles)
    e_weights, b_weights = grid.mode_weights * sum(
        level * precision / (1 + level * precision * signal_variance) for level in levels
    )

    # The E and B modes of a unit template in Q and in U.
    angle = 2 * np.arctan2(grid.ly, grid.lx)
    e_projection = -np.stack([np.cos(angle), np.sin(angle)])
    b_projection = np.stack([np.sin(angle), -np.cos(angle)])
    e_fisher = np.einsum("iyx,jyx,yx->ij", e_projection, e_projection, tt_variance * e_weights)
    b_fisher = np.einsum("iyx,jyx,yx->ij", b_projection, b_projection, tt_variance * b_weights)
    mean_score = np.einsum("iyx,yx->i", e_projection, te_covariance * e_weights)
    eps_q, eps_u = np.linalg.solve(e_fisher + b_fisher, mean_score)
    return {"eps_Q": float(eps_q), "eps_U": float(eps_u)}
