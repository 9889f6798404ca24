"""Converts observed maps to the input planes of a network."""

import numpy as np

from fieldlens.fields import Field, QUMap
from fieldlens.neural.data.quadratic_estimate import FilteredQuadraticEstimator
from fieldlens.neural.data.simulator import Recipe
from fieldlens.operators import Operator, covariance


def build_whitening_filter(recipe: Recipe) -> Operator:
    """Build the filter that gives lensed E and B unit power, and tends to zero where noise dominates.

    Most of the lensing signal is in B modes and small scales, which contain a hundredth of the power of Q and
    U. Without whitening, gradient descent takes about a hundred times longer to use them.
    """
    spectra = recipe.lensed_spectra
    channel = recipe.survey.primary_channel
    signal = covariance(recipe.grid, EE=spectra["EE"], BB=spectra["BB"])
    inverse_noise = channel.inverse_noise
    beam_transfer = channel.build_beam_transfer_operator()
    return signal.sqrt @ (1 + inverse_noise @ signal).inv @ inverse_noise @ beam_transfer.pinv


class Preprocessor:
    """Converts a batch of maps to float32 planes: windowed Q and U, and optionally the quadratic estimate."""

    def __init__(self, recipe: Recipe, whiten: bool, quadratic: bool) -> None:
        self._recipe = recipe
        self._whitening_filter = build_whitening_filter(recipe) if whiten else None
        self._estimator = FilteredQuadraticEstimator(recipe) if quadratic else None

    def __call__(self, observed: Field) -> np.ndarray:
        recipe = self._recipe
        if self._whitening_filter is None:
            planes = [recipe.apply_window(observed).array]
        else:
            whitened = self._whitening_filter @ recipe.apply_window(observed, recipe.narrow_window)
            planes = [recipe.window.array * whitened.to(QUMap).array]
        if self._estimator:
            planes.append(np.stack([self._estimator(maps).planes for maps in observed]))
        return np.concatenate(planes, axis=1, dtype=np.float32)
