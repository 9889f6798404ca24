"""The Wiener-filtered quadratic estimate of the convergence: a baseline for the networks, or an input."""

import numpy as np

from fieldlens.fields import Field, Map
from fieldlens.inference import QuadraticEstimator
from fieldlens.lensing import kappa
from fieldlens.neural.data.simulator import Recipe
from fieldlens.operators import fourier_filter

_MEAN_FIELD_SIMULATION_COUNT = 100


class FilteredQuadraticEstimator:
    """Converts observed Q and U to an estimate of the convergence times the recipe's window.

    Args:
        recipe: The recipe of the maps.
        pairs: The estimators to combine, as for ``QuadraticEstimator``.
        periodic: Whether to skip the apodization, which the periodic simulations of Li et al. 2022 allow and
            real maps do not.
    """

    def __init__(self, recipe: Recipe, pairs: str = "pol", periodic: bool = False) -> None:
        channel = recipe.survey.primary_channel
        grid = recipe.grid
        self._recipe = recipe
        self._mask = channel.mask if periodic else recipe.narrow_window
        self._estimator = QuadraticEstimator(
            grid,
            channel.noise_covariance,
            channel.ell_min,
            channel.ell_max,
            pairs,
            beam=channel.fourier_mask @ channel.build_beam_transfer_operator(),
            spectra=recipe.lensed_spectra,
        )
        signal_power = recipe.survey.spectra["PP"](grid.ell)
        self._wiener_filter = fourier_filter(grid, signal_power / (signal_power + self._estimator.n0))
        is_masked = np.ptp(self._mask.array) > 0
        self._mean_field = self._estimate_mean_field() if is_masked else np.zeros(grid.shape, grid.dtype)

    def _estimate_biased_kappa(self, observed: Field) -> np.ndarray:
        """Return the windowed estimate, including its mean field."""
        phi = self._wiener_filter @ self._estimator(self._recipe.apply_window(observed, self._mask))
        return self._recipe.window.array * kappa(phi).array

    def _estimate_mean_field(self) -> np.ndarray:
        recipe = self._recipe
        residuals = []
        for index in range(_MEAN_FIELD_SIMULATION_COUNT):
            simulation = recipe.simulate("mean field", index)
            estimate = Map(self._estimate_biased_kappa(simulation.observed), recipe.grid)
            # The signal is a control variate: it has zero mean, so subtracting it only reduces the variance.
            signal = (recipe.window * (self._wiener_filter @ simulation.kappa)).to(Map)
            residuals.append(estimate.array - signal.array)
        return np.mean(residuals, axis=0)

    def __call__(self, observed: Field) -> Map:
        return Map(self._estimate_biased_kappa(observed) - self._mean_field, self._recipe.grid)
