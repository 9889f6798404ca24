"""The noise biases of the reconstruction's spectrum: the realization-dependent N0 (RDN0), and N1.

Write C(a, b) for the spectrum of the estimator that is symmetric in the maps a and b. For the data d and
independent simulations s and s',

    MC N0 = 2 <C(s, s')>
    RDN0  = 4 <C(d, s)> - MC N0
    N1    = 2 <C(s, s' lensed by the potential of s) - C(s, s')>

All results have the shape ``(..., 2, bin_count)``, for lensing and the curl.
"""

from collections.abc import Sequence

import numpy as np

from fieldlens.inference.quadratic.estimator import Legs
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator

_PARTNER_COUNT = 3  # each simulation is paired with this many of the following ones, cyclically


def compute_pair_spectrum(estimator: MaskedEstimator, first: Legs, second: Legs) -> np.ndarray:
    """Return C(first, second)."""
    return estimator.bins.compute_spectrum(estimator.reconstruct_modes(first, second))


def compute_independent_spectra(estimator: MaskedEstimator, simulations: Sequence[Legs]) -> list[np.ndarray]:
    """Return C(s, s') for pairs of ``simulations``, starting with the first and the second."""
    return [
        compute_pair_spectrum(estimator, simulation, simulations[(index + offset) % len(simulations)])
        for index, simulation in enumerate(simulations)
        for offset in range(1, _PARTNER_COUNT + 1)
    ]


def compute_mc_n0(independent_spectra: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Monte Carlo N0."""
    return 2 * np.mean(independent_spectra, axis=0)


def compute_rdn0_data_term(estimator: MaskedEstimator, data: Legs, simulations: Sequence[Legs]) -> np.ndarray:
    """Return the term 4 <C(d, s)> of RDN0."""
    return 4 * np.mean(
        [compute_pair_spectrum(estimator, data, simulation) for simulation in simulations], axis=0
    )


def compute_rdn0(data_term: np.ndarray, mc_n0: np.ndarray) -> np.ndarray:
    """Return RDN0 from the means of its two terms over all simulations."""
    return data_term - mc_n0


def approximate_simulation_rdn0(realized_n0: np.ndarray, mc_n0: np.ndarray) -> np.ndarray:
    """Return each simulation's semi-analytic N0, along axis 0, rescaled to have the mean ``mc_n0``."""
    return mc_n0 * realized_n0 / realized_n0.mean(axis=0)


def compute_n1(shared_potential_spectrum: np.ndarray, independent_spectrum: np.ndarray) -> np.ndarray:
    """Return N1 from the spectra of two CMB realizations with the same and with different potentials."""
    return 2 * (shared_potential_spectrum - independent_spectrum)
