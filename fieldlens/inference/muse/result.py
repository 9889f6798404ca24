"""The result of ``muse``."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import Field


@dataclass(frozen=True, eq=False)
class MuseEstimate:
    """A Gaussian approximation of the parameters' marginal posterior.

    Flat priors do not truncate it, so that the estimate is unbiased. An entry is a scalar parameter, or one
    element of a vector parameter. The dicts are by parameter name, in each parameter's own units and shape.

    Attributes:
        names: The names of the entries, such as ``"A_PP[0]"``, in the order of ``covariance``.
        mean: The estimates.
        sd: Their standard deviations.
        covariance: The covariance of the entries, of shape ``(entry_count, entry_count)``.
        mean_error: The Monte Carlo error of ``mean``, which includes ``point_error``.
        sd_error: The Monte Carlo error of ``sd``.
        point: The parameter values at which the simulations were made.
        point_error: How far ``mean`` would move if the simulations were made at ``mean``.
        converged: Whether ``mean`` is consistent with ``point``.
        simulations: The number of simulations.
        iterations: The number of points at which simulations were made in the search for ``point``.
        responses: For each parameter, inferred or fixed, the derivative of each entry's estimate with respect
            to its true value, of shape ``(entry_count, *parameter_shape)``.
        bounds: The lower and upper limits of the priors, of shape ``(2, entry_count)``.
        map_estimate: The latent fields at the joint MAP of the data, at ``point``.
        mean_field: The mean of the potential over the simulations' joint MAP estimates, or None for a model
            without lensing.
        chi_squared: The chi-squared of all fields at the joint MAP of the data, and its mean over the
            simulations.
        more_data_estimates: The estimate for each element of ``more_data``.
    """

    names: list[str]
    mean: dict[str, np.ndarray]
    sd: dict[str, np.ndarray]
    covariance: np.ndarray
    mean_error: dict[str, np.ndarray]
    sd_error: dict[str, np.ndarray]
    point: dict[str, np.ndarray]
    converged: bool
    simulations: int
    iterations: int
    responses: dict[str, np.ndarray]
    bounds: np.ndarray
    map_estimate: dict[str, Field]
    mean_field: Field | None
    chi_squared: tuple[float, float]
    point_error: dict[str, np.ndarray]
    more_data_estimates: tuple["MuseEstimate", ...] = ()

    def flatten_entries(self, values: Mapping[str, ArrayLike]) -> dict[str, float]:
        """Split a dict by parameter, such as ``mean`` or ``sd``, into a number for each of ``names``."""
        entries = np.concatenate([np.ravel(values[name]) for name in self.mean])
        return dict(zip(self.names, entries.tolist(), strict=True))

    def quantile(self, name: str, probability: float) -> float:
        """Compute a quantile of one entry's Gaussian, truncated to the bounds of its prior.

        Args:
            name: One of ``names``.
            probability: The posterior probability below the quantile.

        Returns:
            The quantile, in the units of the parameter.

        Raises:
            InputError: If ``name`` is not an entry, or ``probability`` is not strictly between 0 and 1.
        """
        from scipy.stats import truncnorm

        if name not in self.names:
            raise InputError(f"name must be one of {', '.join(self.names)}; got {name!r}")
        if not 0 < probability < 1:
            raise InputError(f"probability must be strictly between 0 and 1; got {probability}")
        mean = self.flatten_entries(self.mean)[name]
        sd = self.flatten_entries(self.sd)[name]
        lower, upper = (self.bounds[:, self.names.index(name)] - mean) / sd
        return float(truncnorm.ppf(probability, lower, upper, mean, sd))

    def __repr__(self) -> str:
        means = self.flatten_entries(self.mean)
        sds = self.flatten_entries(self.sd)
        entries = ", ".join(f"{name} = {means[name]:.4g} +- {sds[name]:.2g}" for name in self.names)
        status = "" if self.converged else ", NOT converged"
        return f"<MuseEstimate{status}: {entries}>"
