"""Three bandpowers of a Gaussian field in white noise, with a closed-form maximum-likelihood estimate."""

from typing import NamedTuple

import numpy as np

import fieldlens as fl
from tests.surveys import with_simulated_data

GRID = fl.Grid(32, 4.0, "float64")
EDGES = np.array([0, 1300, 2000, 2600])
NOISE_VARIANCE = 0.5
SERIAL = {"workers": fl.Workers(), "progress": False}


class BandpowerProblem(NamedTuple):
    """A posterior of the amplitudes ``A``, their maximum-likelihood estimate, and each band's mode count."""

    posterior: fl.Posterior
    maximum_likelihood: np.ndarray
    mode_counts: np.ndarray

    def compute_sd(self, amplitudes):
        """Return the standard deviations of the estimate for these true amplitudes."""
        return np.sqrt(2 / self.mode_counts) * (amplitudes + NOISE_VARIANCE)


def build_bandpower_problem(truth, prior=None, seed=0):
    amplitudes = fl.Parameter("A", 1.0, prior or fl.Uniform(0, 9), shape=(3,))
    field = fl.Latent("f", GRID)
    data = fl.Observed("d", fl.Space(GRID).zeros())
    model = fl.Posterior(
        fl.Normal(field, cov=fl.bands(GRID, EDGES, amplitudes)),
        fl.Normal(data, mean=field, cov=fl.Parameter("noise", NOISE_VARIANCE)),
    )
    posterior, simulation = with_simulated_data(model, seed, A=truth)
    power = abs(simulation["d"].to(fl.Fourier).array) ** 2 / GRID.size
    mode_counts, _ = np.histogram(GRID.ell, EDGES, weights=GRID.mode_weights)
    power_sums, _ = np.histogram(GRID.ell, EDGES, weights=GRID.mode_weights * power)
    return BandpowerProblem(posterior, power_sums / mode_counts - NOISE_VARIANCE, mode_counts)
