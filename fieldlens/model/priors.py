"""Priors of parameters, and the unbounded coordinates in which samplers update the parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fieldlens.backends import Array
from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Latex, Pullback, Rule, format_latex
from fieldlens.fields import convert_quantity

# Keeps the logit of a value on a bound finite.
_MIN_FRACTION = 1e-15


class Prior:
    """The distribution of one number. The entries of a vector parameter are independent draws from it.

    The methods act elementwise on numbers or arrays. A prior also defines a bijection between its support and
    an unbounded coordinate, which ranges over all real numbers.
    """

    def logpdf(self, value: Array) -> Array:
        """Compute the normalized log density.

        Args:
            value: Parameter values, of any shape.

        Returns:
            The log density of each value. It is ``-inf`` outside the support.
        """
        raise NotImplementedError

    def differentiate_logpdf(self, value: Array) -> Array:
        """Compute the derivative of ``logpdf``.

        Args:
            value: Parameter values inside the support, of any shape.

        Returns:
            The derivative at each value.
        """
        raise NotImplementedError

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Draw independent values.

        Args:
            rng: The random number generator, which is advanced.
            shape: The shape of the result.

        Returns:
            A NumPy array of draws.
        """
        raise NotImplementedError

    def from_unbounded(self, coordinate: Array) -> tuple[Array, Array]:
        """Convert the unbounded coordinate to the parameter value.

        Args:
            coordinate: Real numbers, of any shape.

        Returns:
            The values, and their derivatives with respect to the coordinate.
        """
        raise NotImplementedError

    def to_unbounded(self, value: Array) -> Array:
        """Convert the parameter value to the unbounded coordinate.

        Args:
            value: Parameter values, of any shape.

        Returns:
            The coordinate of each value.
        """
        raise NotImplementedError

    def compute_unbounded_logpdf(self, coordinate: Array) -> tuple[Array, Array]:
        """Compute the log density of the unbounded coordinate, which includes the Jacobian.

        Args:
            coordinate: Real numbers, of any shape.

        Returns:
            The log densities, up to a constant, and their derivatives with respect to the coordinate.
        """
        raise NotImplementedError


def _convert_quantities(prior: Prior, *names: str) -> None:
    """Replace dimensionless astropy quantities by numbers, in these attributes of a frozen dataclass."""
    for name in names:
        object.__setattr__(prior, name, convert_quantity(getattr(prior, name), name))


@dataclass(frozen=True)
class Uniform(Prior):
    """A uniform prior on a closed interval. Its unbounded coordinate is the logit of the relative position.

    Args:
        low: The lower bound, in the parameter's units.
        high: The upper bound.

    Raises:
        InputError: Unless the bounds are finite and ``low < high``.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        _convert_quantities(self, "low", "high")
        if not (math.isfinite(self.high - self.low) and self.low < self.high):
            raise InputError(
                f"Uniform requires finite bounds with low < high; got low={self.low}, high={self.high}"
            )

    def logpdf(self, value: Array) -> Array:
        return np.where((value >= self.low) & (value <= self.high), -math.log(self.high - self.low), -np.inf)

    def differentiate_logpdf(self, value: Array) -> Array:
        return 0.0 * value

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        return rng.uniform(self.low, self.high, shape)

    def from_unbounded(self, coordinate: Array) -> tuple[Array, Array]:
        centered = np.tanh(coordinate / 2)
        width = self.high - self.low
        return self.low + width * (1 + centered) / 2, width * (1 - centered**2) / 4

    def to_unbounded(self, value: Array) -> Array:
        fraction = np.clip((value - self.low) / (self.high - self.low), _MIN_FRACTION, 1 - _MIN_FRACTION)
        return np.log(fraction) - np.log1p(-fraction)

    def compute_unbounded_logpdf(self, coordinate: Array) -> tuple[Array, Array]:
        return -np.logaddexp(0, coordinate) - np.logaddexp(0, -coordinate), -np.tanh(coordinate / 2)

    def to_latex(self) -> Latex:
        """Return the prior as LaTeX, without math delimiters."""
        return Latex(rf"\mathcal{{U}}\left({format_latex(self.low)}, {format_latex(self.high)}\right)")


@dataclass(frozen=True)
class Gaussian(Prior):
    """A Gaussian prior of a parameter. Its unbounded coordinate is ``(value - mean) / sd``.

    Args:
        mean: The mean, in the parameter's units.
        sd: The standard deviation.

    Raises:
        InputError: Unless both are finite and ``sd`` is positive.
    """

    mean: float = 0.0
    sd: float = 1.0

    def __post_init__(self) -> None:
        _convert_quantities(self, "mean", "sd")
        if not (math.isfinite(self.mean + self.sd) and self.sd > 0):
            raise InputError(
                f"Gaussian requires a finite mean and a positive sd; got mean={self.mean}, sd={self.sd}"
            )

    def logpdf(self, value: Array) -> Array:
        return -(self.to_unbounded(value) ** 2) / 2 - math.log(self.sd * math.sqrt(2 * math.pi))

    def differentiate_logpdf(self, value: Array) -> Array:
        return -self.to_unbounded(value) / self.sd

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
        return rng.normal(self.mean, self.sd, shape)

    def from_unbounded(self, coordinate: Array) -> tuple[Array, Array]:
        return self.mean + self.sd * coordinate, self.sd

    def to_unbounded(self, value: Array) -> Array:
        return (value - self.mean) / self.sd

    def compute_unbounded_logpdf(self, coordinate: Array) -> tuple[Array, Array]:
        return -(coordinate**2) / 2, -coordinate

    def to_latex(self) -> Latex:
        """Return the prior as LaTeX, without math delimiters."""
        variance = format_latex(self.sd).with_superscript("2")
        return Latex(rf"\mathcal{{N}}\left({format_latex(self.mean)}, {variance}\right)")


class _PriorRule(Rule):
    """A function of a parameter that has ``prior``, and ``core_ndim`` axes after its batch axes."""

    def __init__(self, prior: Prior, core_ndim: int) -> None:
        self.prior = prior
        self.core_ndim = core_ndim

    def _sum_entries(self, log_densities: Array, derivatives: Array) -> tuple[Array, Pullback]:
        axes = tuple(range(-self.core_ndim, 0))

        def pull_back(gradient: Array) -> tuple[Array]:
            return (np.expand_dims(gradient, axes) * derivatives,)

        return np.sum(log_densities, axis=axes), pull_back

    def evaluate(self, value: Array) -> Array:
        return self.linearize([True], value)[0]


class LogPrior(_PriorRule):
    """The log prior of a parameter, summed over its entries."""

    def linearize(self, requires_gradient: Sequence[bool], value: Array) -> tuple[Array, Pullback]:
        return self._sum_entries(self.prior.logpdf(value), self.prior.differentiate_logpdf(value))


class UnboundedLogPrior(_PriorRule):
    """The log prior of a parameter's unbounded coordinate, summed over its entries."""

    def linearize(self, requires_gradient: Sequence[bool], coordinate: Array) -> tuple[Array, Pullback]:
        log_densities, derivatives = self.prior.compute_unbounded_logpdf(coordinate)
        return self._sum_entries(log_densities, derivatives)


class FromUnbounded(_PriorRule):
    """A parameter as a function of its unbounded coordinate."""

    def infer_shape(self, coordinate: Expression) -> tuple[int, ...]:
        return coordinate.shape

    def linearize(self, requires_gradient: Sequence[bool], coordinate: Array) -> tuple[Array, Pullback]:
        value, derivative = self.prior.from_unbounded(coordinate)
        return value, lambda gradient: (gradient * derivative,)
