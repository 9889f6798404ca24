"""Statistics of a chain with their Monte Carlo errors (sections 5 and 6 of Millea et al. 2021)."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.inference.postprocessing.diagnostics import Estimate, summarize_draws

_RESAMPLE_COUNT = 1000
_MAX_RESAMPLE_SIZE = 2000


class ValueWithError(NamedTuple):
    """A value and its Monte Carlo error. ``str`` gives 0.949(8), with the error in the last digits."""

    value: float
    error: float

    def __str__(self) -> str:
        if not 0 < self.error < math.inf:
            return f"{self.value:.3g}"
        # An error whose first digit is 1 has two digits.
        decimals = max(0, -math.floor(math.log10(self.error / 1.95)))
        return f"{self.value:.{decimals}f}({self.error * 10**decimals:.0f})"


def _validate_draws(draws: ArrayLike) -> np.ndarray:
    array = np.asarray(draws, float)
    if array.ndim != 2 or not array.size:
        raise InputError(f"draws must have the shape (chains, draws) and not be empty; got {array.shape}")
    return array


def bootstrap(statistic: Callable[..., SupportsFloat], *draws: ArrayLike) -> ValueWithError:
    """Compute a statistic of MCMC draws, and its Monte Carlo error by bootstrap resampling.

    Each resample has as many draws as the lowest effective sample size (ESS), which accounts for the
    autocorrelation. The resampling has a fixed seed.

    Args:
        statistic: Function of one flat array per quantity that returns a number, such as ``numpy.std``.
        *draws: The draws of one or more quantities, all of the same shape ``(chains, draws)``.

    Returns:
        A named tuple ``(value, error)`` in the units of ``statistic``, which prints as 0.949(8). ``error`` is
        infinite if the chains are too short to estimate it.

    Raises:
        InputError: If an array is empty or not two-dimensional.
    """
    quantities = [_validate_draws(quantity) for quantity in draws]
    ess = min(summarize_draws(quantity).ess for quantity in quantities)
    rows = np.stack(quantities).reshape(len(quantities), -1)
    value = float(statistic(*rows))
    resample_size = round(min(ess, _MAX_RESAMPLE_SIZE))
    if resample_size < len(quantities) + 2:
        return ValueWithError(value, math.inf)
    resamples = np.random.default_rng(0).integers(rows.shape[1], size=(_RESAMPLE_COUNT, resample_size))
    scatter = np.std(np.array([statistic(*rows[:, indices]) for indices in resamples]))
    return ValueWithError(value, float(scatter * math.sqrt(resample_size / ess)))


def _standardize_values(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)


def _compute_residual_fraction(target: np.ndarray, *regressors: np.ndarray) -> float:
    """Return the fraction of the variance of ``target`` that a linear regression leaves unexplained."""
    # lstsq would drop a column whose units make it negligible beside the others.
    response = _standardize_values(target)
    design = np.column_stack([np.ones_like(target), *map(_standardize_values, regressors)])
    return float(np.var(response - design @ np.linalg.lstsq(design, response)[0]))


def _compute_sd_ratio(target: np.ndarray, *regressors: np.ndarray) -> float:
    """Return the ratio of the marginal to the conditional standard deviation of ``target``."""
    return max(_compute_residual_fraction(target, *regressors), 1e-12) ** -0.5


def systematic_budget(target: ArrayLike, systematics: Mapping[str, ArrayLike]) -> ValueWithError:
    """Compute the fractional increase of an error due to systematics (Millea et al. 2021, Eq. 49).

    Chance correlations in a finite chain also increase this ratio. They are measured by shifting ``target``
    against ``systematics`` along the chain, and divided out, so a budget of zero scatters around zero.

    Args:
        target: The draws of the parameter of interest, of shape ``(chains, draws)``.
        systematics: The draws of each nuisance parameter by name, of the same shape.

    Returns:
        A named tuple ``(value, error)``: the marginal over the conditional standard deviation of ``target``,
        minus 1, and its Monte Carlo error. Both are dimensionless.

    Raises:
        InputError: If an array is empty or not two-dimensional.
    """
    target_draws = _validate_draws(target)
    systematic_draws = [_validate_draws(draws) for draws in systematics.values()]
    sd_ratio = bootstrap(_compute_sd_ratio, target_draws, *systematic_draws)
    regressors = [draws.ravel() for draws in systematic_draws]
    chance_fractions = [
        _compute_residual_fraction(np.roll(target_draws.ravel(), int(shift)), *regressors)
        for shift in np.linspace(0.1, 0.9, 50) * target_draws.size
    ]
    chance_ratio = np.mean(chance_fractions) ** -0.5
    return ValueWithError(float(sd_ratio.value / chance_ratio - 1), float(sd_ratio.error / chance_ratio))


def blackwell_rao(power: ArrayLike, modes: int, amplitudes: ArrayLike) -> np.ndarray:
    """Compute the Blackwell-Rao estimate of the posterior density of a spectrum's amplitude.

    This is the mean, over the draws of a field, of the amplitude's conditional density under a flat prior.

    Args:
        power: For each draw, the ratio of the field's power to the fiducial power, averaged over the modes
            that the amplitude scales. It may have any shape.
        modes: The number of those modes, counted as real degrees of freedom.
        amplitudes: The dimensionless amplitudes at which to evaluate the density.

    Returns:
        The normalized density, with the shape of ``amplitudes``.

    Raises:
        InputError: If ``modes`` is 2 or less, since the posterior is then improper.
    """
    from scipy.stats import invgamma

    if modes <= 2:
        raise InputError(f"modes must exceed 2 for the posterior of an amplitude to be proper; got {modes}")
    scales = modes / 2 * np.ravel(power)
    points = np.asarray(amplitudes, float)
    densities = [invgamma.pdf(amplitude, modes / 2 - 1, scale=scales).mean() for amplitude in points.flat]
    return np.reshape(densities, points.shape)


def nested_shift(first: Estimate, second: Estimate) -> ValueWithError:
    """Compute the shift of a parameter between two nested analyses, and its expected standard deviation.

    If one analysis contains the data of the other, the variance of the shift is the difference of their
    posterior variances (Gratton and Challinor 2020). The Monte Carlo variances of both means are added.

    Args:
        first: The parameter's entry in the result of ``summarize`` for one analysis.
        second: Its entry for the other analysis.

    Returns:
        A named tuple ``(value, error)`` in the parameter's units: ``second.mean - first.mean``, and its
        expected standard deviation, which is infinite if either ESS is 0.
    """
    monte_carlo_variance = sum(
        estimate.sd**2 / estimate.ess if estimate.ess else math.inf for estimate in (first, second)
    )
    variance = abs(first.sd**2 - second.sd**2) + monte_carlo_variance
    return ValueWithError(second.mean - first.mean, math.sqrt(variance))
