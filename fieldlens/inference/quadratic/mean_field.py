"""The mean field of the quadratic estimator (Eq. 35 of Millea et al. 2021).

Each factor of a spectrum has the mean field of one half of the simulations subtracted. The two estimates are
independent, so their Monte Carlo noise does not bias the spectrum.
"""

from collections.abc import Sequence

import numpy as np

from fieldlens.inference.quadratic.jackknife import JackknifeAccumulator


def average_mean_field_halves(set_mean_fields: Sequence[np.ndarray]) -> np.ndarray:
    """Stack the mean fields of the even and of the odd sets of simulations. Their number must be even."""
    return np.mean([set_mean_fields[0::2], set_mean_fields[1::2]], axis=1)


def compute_jackknife_mean_fields(accumulator: JackknifeAccumulator, is_included: np.ndarray) -> np.ndarray:
    """Stack the mean fields of the odd and of the even jackknife groups, among those that are included."""
    is_odd = np.arange(len(is_included)) % 2 == 1
    halves = [is_included & is_odd, is_included & ~is_odd]
    return np.stack([accumulator.compute_mean("mean_field", half) for half in halves])


def subtract_mean_fields(modes: np.ndarray, mean_fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two factors of a spectrum: ``modes`` minus each of the two stacked ``mean_fields``."""
    return modes - mean_fields[0], modes - mean_fields[1]
