"""MUSE's covariance H^-1 J H^-T, the Newton step to its estimate, and the Monte Carlo errors of both."""

from typing import NamedTuple

import numpy as np

from fieldlens.errors import InputError
from fieldlens.inference.muse.parameter_layout import ParameterLayout

_MIN_EIGENVALUE = 1e-9  # of a matrix with a unit diagonal
# An entry is degenerate with others if its marginal variance exceeds its conditional one by this factor.
_MAX_VARIANCE_INFLATION = 0.01 / _MIN_EIGENVALUE
_PRIOR_DIFFERENCE_STEP = 1e-3  # in conditional standard deviations


def compute_whitening_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the W that mixes entries least, such that ``W @ matrix @ W.T = I`` for a positive ``matrix``."""
    scale = abs(np.diag(matrix)) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(np.outer(scale, scale) * (matrix + matrix.T) / 2)
    return eigenvectors * np.maximum(abs(eigenvalues), _MIN_EIGENVALUE) ** -0.5 @ eigenvectors.T * scale


def estimate_shrunk_covariance(samples: np.ndarray) -> np.ndarray:
    """Return the covariance of the rows, with correlations shrunk by their fraction of noise.

    This is the estimator of Schäfer and Strimmer 2005.
    """
    sample_count, entry_count = samples.shape
    sd = samples.std(axis=0, ddof=1)
    standardized = (samples - samples.mean(axis=0)) / sd
    correlation = standardized.T @ standardized / (sample_count - 1)
    off_diagonal = correlation[~np.eye(entry_count, dtype=bool)]
    noise_variance = ((1 - off_diagonal**2) ** 2).sum() / (sample_count - 1)
    shrinkage = min(1.0, noise_variance / (off_diagonal @ off_diagonal or 1.0))
    return np.outer(sd, sd) * ((1 - shrinkage) * correlation + shrinkage * np.eye(entry_count))


class MonteCarloErrors(NamedTuple):
    """For each entry, the errors of its estimate and standard deviation due to the finite simulations."""

    mean: np.ndarray
    sd: np.ndarray


class ScoreLinearization:
    """The mean score as a linear function of the true parameters, about the point of the simulations.

    Args:
        layout: The inferred parameters.
        point: Their values in the simulations, of shape ``(entry_count,)``.
        scores: The scores of the simulations, of shape ``(simulation_count, entry_count)``.
        probes: Weights on the scores of some simulations, of shape ``(probe_count, entry_count)``.
        responses: The gradient of each weighted sum of scores in the true parameters, shaped like ``probes``.
        jacobian: The derivative of each entry with respect to the coordinate of ``scores``.

    Attributes:
        H: The derivative of the mean score with respect to the truth. Both of its axes refer to the values of
            the parameters, so that it is nearly symmetric.
        J: The covariance of the scores, with the same axes.
        covariance: The covariance of the estimate: H^-1 J H^-T, combined with any Gaussian priors.
        sd: The square root of the diagonal of ``covariance``.

    Raises:
        InputError: If some parameters are degenerate.
    """

    def __init__(
        self,
        layout: ParameterLayout,
        point: np.ndarray,
        scores: np.ndarray,
        probes: np.ndarray,
        responses: np.ndarray,
        jacobian: np.ndarray,
    ) -> None:
        scores = scores / jacobian
        probes = probes * jacobian
        self.point = point
        self._jacobian = jacobian
        self._simulation_count = len(scores)
        self._mean_score = scores.mean(axis=0)

        probe_rms = np.sqrt((probes**2).mean(axis=0))
        self._probe_inverse = np.linalg.pinv(probes / probe_rms) / probe_rms[:, None]
        self.H = self._probe_inverse @ responses
        self._response_residuals = (responses - probes @ self.H) / np.sqrt(len(probes) - len(point))

        # J equals H for Gaussian data, so the correlations that remain after whitening H are mostly noise.
        h_whitening = compute_whitening_matrix(self.H)
        h_root = np.linalg.inv(h_whitening)
        self.J = h_root @ estimate_shrunk_covariance(scores @ h_whitening.T) @ h_root.T

        j_whitening = compute_whitening_matrix(self.J)
        fisher_root = (j_whitening @ self.H).T
        self._precision = fisher_root @ fisher_root.T + np.diag(self._compute_prior_precision(layout))
        covariance_root = compute_whitening_matrix(self._precision)
        self.covariance = covariance_root.T @ covariance_root
        self._reject_degenerate_entries(layout)
        self.sd = np.sqrt(np.diag(self.covariance))
        self._gain = self.covariance @ fisher_root @ j_whitening
        self._prior_step = self.covariance @ layout.compute_prior_gradient(point)

    def _compute_prior_precision(self, layout: ParameterLayout) -> np.ndarray:
        """Return minus the second derivative of each entry's log prior, by central differences."""
        step = _PRIOR_DIFFERENCE_STEP / np.sqrt(abs(np.diag(self.H)))
        gradient_below = layout.compute_prior_gradient(self.point - step)
        gradient_above = layout.compute_prior_gradient(self.point + step)
        return (gradient_below - gradient_above) / (2 * step)

    def _reject_degenerate_entries(self, layout: ParameterLayout) -> None:
        is_degenerate = np.diag(self.covariance) * np.diag(self._precision) > _MAX_VARIANCE_INFLATION
        if is_degenerate.any():
            names = ", ".join(np.array(layout.entry_names)[is_degenerate])
            raise InputError(f"the parameters {names} are degenerate for these data; fix one of them")

    def compute_step(self, score: np.ndarray) -> np.ndarray:
        """Return the Newton step from ``point`` to the estimate for data with this ``score``."""
        return self._gain @ (score / self._jacobian - self._mean_score) + self._prior_step

    def propagate_responses(self, responses: np.ndarray) -> np.ndarray:
        """Convert derivatives of the probes' sums of scores to derivatives of the entries' estimates."""
        return self._gain @ self._probe_inverse @ responses

    def compute_chi_squared(self, step: np.ndarray) -> float:
        """Return the squared length of ``step`` under the inverse of ``covariance``."""
        return float(step @ self._precision @ step)

    def compute_marginal_chi_squared(self, step: np.ndarray, is_selected: np.ndarray) -> float:
        """Return the chi-squared of the selected entries of ``step``, with the other entries marginalized."""
        correlation = (self.covariance / np.outer(self.sd, self.sd))[np.ix_(is_selected, is_selected)]
        standardized = (step / self.sd)[is_selected]
        return float(standardized @ np.linalg.solve(correlation, standardized))

    def compute_monte_carlo_errors(self, step: np.ndarray) -> MonteCarloErrors:
        """Propagate the noise of the mean score, of H and of J to the estimate ``point + step``."""
        leverage = ((self._gain @ self._probe_inverse) ** 2).sum(axis=1)
        data_variance = np.diag(self._gain @ self.J @ self._gain.T)
        mean_variance_from_scores = data_variance / self._simulation_count
        mean_variance_from_h = leverage * ((self._response_residuals @ step) ** 2).sum()
        sd_variance_from_j = (data_variance / self.sd) ** 2 / (2 * self._simulation_count - 2)
        sd_variance_from_h = (
            leverage * ((self._response_residuals @ self.covariance) ** 2).sum(axis=0) / self.sd**2
        )
        return MonteCarloErrors(
            mean=np.sqrt(mean_variance_from_scores + mean_variance_from_h),
            sd=np.sqrt(sd_variance_from_j + sd_variance_from_h),
        )
