"""The joint MAP estimate and the posterior mean of test simulations, as baselines for the networks."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldlens.errors import ConvergenceWarning
from fieldlens.fields import Field, QUMap
from fieldlens.inference import joint_map, sample
from fieldlens.instrument import PRIMARY_CHANNEL
from fieldlens.lensing import LenseFlow, kappa
from fieldlens.model import Latent, Normal, Observed, Parameter, Posterior, Uniform
from fieldlens.neural.data.datasets import SimulationDataset
from fieldlens.neural.data.simulator import AMPLITUDE_RANGE, Recipe, make_simulation_rng
from fieldlens.runtime import Workers

# In posterior standard deviations per mode, so it adds about its square to the squared error.
_MAP_TOLERANCE = 0.03


def _build_posterior(recipe: Recipe, observed: Field, rng: np.random.Generator) -> Posterior:
    """Build the model of the simulations, with their range of amplitudes but without patchy reionization."""
    survey = recipe.survey
    channel = survey.primary_channel
    values = survey.resolve_values() | {"A_phi": Parameter("A_phi", 1.0, prior=Uniform(*AMPLITUDE_RANGE))}
    f = Latent("f", recipe.grid, spin=2)
    phi = Latent("phi", recipe.grid, spin=0)
    C_f, C_phi = survey.priors(values)
    mean = channel.masks @ channel.compute_signal(LenseFlow(phi) @ f, values)
    data = Observed(PRIMARY_CHANNEL, survey.prepare_channels(observed, rng)[PRIMARY_CHANNEL])
    return Posterior(
        Normal(f, cov=C_f),
        Normal(phi, cov=C_phi),
        Normal(data, mean=mean, cov=channel.data_covariance),
    )


def _compute_windowed_kappa(recipe: Recipe, phi: Field) -> np.ndarray:
    return recipe.window.array * kappa(phi).array


def _estimate_posterior_mean(
    recipe: Recipe, posterior: Posterior, draw_count: int, seed: int
) -> dict[str, np.ndarray]:
    """Return the mean of one chain, its last draw, and the Monte Carlo error that its two halves imply."""
    half_sums = np.zeros((2, *recipe.grid.shape))
    half_counts = np.zeros(2)
    last_draw = np.zeros(recipe.grid.shape)

    def accumulate_draw(draw: Mapping[str, Any]) -> dict[str, Any]:
        last_draw[...] = _compute_windowed_kappa(recipe, draw["phi"])
        half_index = int(half_counts.sum() >= draw_count // 2)
        half_sums[half_index] += last_draw
        half_counts[half_index] += 1
        return {}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the Monte Carlo error is reported instead
        sample(
            posterior,
            chains=1,
            steps=draw_count,
            seed=seed,
            derived=accumulate_draw,
            workers=Workers(),
            progress=False,
        )
    return {
        "estimate": half_sums.sum(axis=0) / draw_count,
        "sample": last_draw,
        "error": (half_sums[0] / half_counts[0] - half_sums[1] / half_counts[1]) / 2,
    }


def compute_bayesian_estimate(dataset: SimulationDataset, index: int, draw_count: int) -> dict[str, Any]:
    """Estimate the windowed convergence of one test simulation.

    Returns:
        The ``"estimate"`` and the ``"seconds"`` that it took. It is the joint MAP estimate if ``draw_count``
        is 0. Otherwise it is the posterior mean, and comes with its ``"error"`` and the last ``"sample"``.
    """
    recipe = dataset.recipe
    rng = make_simulation_rng("inference", index, dataset.seed)
    observed = QUMap(dataset("test", index, index + 1)["observed"][0], recipe.grid)
    start_time = time.perf_counter()
    posterior = _build_posterior(recipe, observed, rng)
    if draw_count:
        arrays = _estimate_posterior_mean(recipe, posterior, draw_count, int(rng.integers(2**63)))
    else:
        phi = joint_map(posterior, tolerance=_MAP_TOLERANCE)["phi"]
        arrays = {"estimate": _compute_windowed_kappa(recipe, phi)}
    return {**arrays, "seconds": time.perf_counter() - start_time}
