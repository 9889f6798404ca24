"""Coverage tests: whether the posteriors of simulations agree with their true parameters."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.inference.postprocessing.diagnostics import summarize_draws
from fieldlens.inference.postprocessing.significance import MAX_DEVIATION_SIGMAS, MIN_PROBABILITY

_MAX_SKEWNESS = 0.9  # the skewness of a skew normal distribution is below 0.995


class Calibration:
    """Simulation-based calibration of one parameter (section 5.2 of Millea et al. 2021).

    Args:
        draws: The MCMC draws of the parameter for each simulation, each of shape ``(chains, draws)``.
        truths: The true value in each simulation.

    Attributes:
        offsets: Each posterior mean minus the truth, in the parameter's units. Like the other attributes, it
            has the shape ``(simulations,)``.
        widths: Each posterior standard deviation, increased by the Monte Carlo error of the mean.
        pulls: ``offsets / widths``, which should have a unit normal distribution.
        ranks: The fraction of each posterior's draws below the truth, which should be uniform on [0, 1].
        ess: The effective sample size of each posterior.

    Raises:
        InputError: If there are fewer than 2 simulations, or ``draws`` and ``truths`` differ in length.
    """

    def __init__(self, draws: Sequence[ArrayLike], truths: Sequence[float]) -> None:
        if len(draws) != len(truths) or len(draws) < 2:
            raise InputError(
                "draws and truths must have the same length, of at least 2 simulations; "
                f"got {len(draws)} and {len(truths)}"
            )
        self._residuals = [
            np.asarray(chain, float) - truth for chain, truth in zip(draws, truths, strict=True)
        ]
        estimates = [summarize_draws(residuals) for residuals in self._residuals]
        sds = np.array([estimate.sd for estimate in estimates])
        self.offsets = np.array([estimate.mean for estimate in estimates])
        self.ess = np.array([estimate.ess for estimate in estimates])
        self.widths = np.maximum(sds, 1e-12) * np.sqrt(1 + 1 / np.maximum(self.ess, 1))
        self.pulls = self.offsets / self.widths
        self.ranks = np.array([np.mean(residuals < 0) for residuals in self._residuals])

    @property
    def is_unbiased(self) -> bool:
        """Whether the mean of ``pulls`` is within three standard errors of zero."""
        pull_sd = max(self.pulls.std(ddof=1), 1)
        return bool(abs(self.pulls.mean()) * math.sqrt(len(self.pulls)) <= MAX_DEVIATION_SIGMAS * pull_sd)

    @property
    def has_expected_scatter(self) -> bool:
        """Whether the variance of ``pulls`` is consistent with 1, within three standard deviations."""
        from scipy.stats import chi2

        degrees_of_freedom = len(self.pulls) - 1
        lower, upper = chi2.interval(1 - MIN_PROBABILITY, degrees_of_freedom)
        return bool(lower <= degrees_of_freedom * self.pulls.var(ddof=1) <= upper)

    def compute_log_densities(self, offsets: ArrayLike) -> np.ndarray:
        """Evaluate the log density of each posterior at offsets from its truth.

        Short chains sample their tails too sparsely for a product of posteriors. Each posterior is therefore
        a skew normal distribution with its own mean and width, and with the skewness of all draws together.

        Args:
            offsets: Differences from the truth, in the parameter's units, of shape ``(points,)``.

        Returns:
            An array of shape ``(simulations, points)``.
        """
        from scipy.stats import skew, skewnorm

        standardized = [(draws - draws.mean()).ravel() / (draws.std() or 1) for draws in self._residuals]
        skewness = np.clip(np.nan_to_num(skew(np.concatenate(standardized))), -_MAX_SKEWNESS, _MAX_SKEWNESS)
        # The distance of a skew normal's mean from its location parameter, in standard deviations.
        mean_shift = np.cbrt(2 * skewness / (4 - np.pi))
        delta = math.sqrt(np.pi / 2) * mean_shift / math.hypot(1, mean_shift)
        scales = self.widths[:, None] * math.hypot(1, mean_shift)
        locations = (self.offsets - mean_shift * self.widths)[:, None]
        return skewnorm.logpdf(offsets, delta / math.sqrt(1 - delta**2), locations, scales)

    @cached_property
    def product(self) -> tuple[float, float]:
        """The bias and its error, in the parameter's units.

        They are the mean and standard deviation of the product of the posteriors (Eq. 40).
        """
        weights = self.widths**-2
        centre = np.average(self.offsets, weights=weights)
        points = centre + np.linspace(-12, 12, 481) / math.sqrt(weights.sum())
        log_density = self.compute_log_densities(points).sum(axis=0)
        density = np.exp(log_density - log_density.max())
        mean = np.average(points, weights=density)
        return float(mean), math.sqrt(np.average((points - mean) ** 2, weights=density))
