"""The mean, standard deviation, effective sample size (ESS) and R-hat of MCMC draws."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import xarray

_MIN_DRAW_COUNT = 8


class Estimate(NamedTuple):
    """The posterior summary of one scalar.

    Attributes:
        mean: Mean over all chains and draws, in the units of the scalar.
        sd: Standard deviation, in the same units.
        ess: ArviZ's bulk effective sample size. It is 0 if a chain is constant or has fewer than 8 draws.
        r_hat: ArviZ's rank-normalized R-hat. It is infinite in those cases.
    """

    mean: float
    sd: float
    ess: float
    r_hat: float

    def __repr__(self) -> str:
        return f"Estimate(mean={self.mean:.5g}, sd={self.sd:.3g}, ess={self.ess:.0f}, r_hat={self.r_hat:.3f})"


def summarize_draws(draws: np.ndarray) -> Estimate:
    """Summarize draws of shape (chains, draws). The R-hat of a single chain compares its two halves."""
    chain_count, draw_count = draws.shape
    mean = float(draws.mean())
    # ArviZ counts every draw of a constant chain as independent.
    if draw_count < _MIN_DRAW_COUNT or not np.all(np.ptp(draws, axis=1) > 0):
        return Estimate(mean, float(draws.std()), 0.0, np.inf)
    import arviz

    r_hat_chains = draws if chain_count > 1 else draws[0, draw_count % 2 :].reshape(2, -1)
    return Estimate(mean, float(draws.std(ddof=1)), float(arviz.ess(draws)), float(arviz.rhat(r_hat_chains)))


def split_into_scalars(draws: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Split arrays of shape (chains, draws, ...) into scalar series, with names such as ``beta[0]``."""
    series = {}
    for name, values in draws.items():
        array = np.asarray(values)
        for index in np.ndindex(array.shape[2:]):
            suffix = str(list(index)) if index else ""
            series[f"{name}{suffix}"] = array[:, :, *index]
    return series


def summarize(chain: "xarray.DataTree") -> dict[str, Estimate]:
    """Compute the posterior mean, standard deviation, ESS and R-hat of each parameter.

    Args:
        chain: The result of ``sample`` or ``read_chain``.

    Returns:
        A named tuple ``(mean, sd, ess, r_hat)`` for each scalar, by name. An entry of a vector parameter, or
        an element of a batch of data, has a name such as ``"beta[0]"``. ``mean`` and ``sd`` are in the
        parameter's units. ``ess`` is 0 and ``r_hat`` infinite if a chain is constant or has under 8 draws.
    """
    parameters = {str(name): draws for name, draws in chain.children["posterior"].data_vars.items()}
    return {name: summarize_draws(draws) for name, draws in split_into_scalars(parameters).items()}
