"""Results are equivariant under an affine transform of the parameters and their priors."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fieldlens as fl
from fieldlens.inference.postprocessing.chain_statistics import systematic_budget
from fieldlens.inference.postprocessing.diagnostics import summarize_draws

SERIAL_OPTIONS = {"workers": fl.Workers(), "progress": False, "seed": 3}
NAMES = ("amplitude", "gain", "offsets")
IDENTITY = ((1.0, 0.0),) * len(NAMES)
EXTREME_TRANSFORMS = ((1e-12, 1e-8), (1e12, -1e16), (1e-12, 0.0))
# A scale and a shift. The shift is at most 1e4 scales, which leaves 12 digits of a value in float64.
TRANSFORM = st.builds(
    lambda exponent, shift: (10.0**exponent, shift * 10.0**exponent), st.floats(-12, 12), st.floats(-1e4, 1e4)
)
TRANSFORMS = st.tuples(*[TRANSFORM] * len(NAMES))
# Scaling by a power of two is exact, so that rounding cannot hide a dependence on the units.
EXACT_TRANSFORMS = st.tuples(*[st.integers(-70, 70).map(lambda exponent: (2.0**exponent, 0.0))] * len(NAMES))


def build_posterior(transforms, dtype):
    """Return a posterior with a prior amplitude, an instrument gain and a vector with a Gaussian prior."""
    grid = fl.Grid(8, 4.0, dtype)
    base_values = []
    for name, (scale, shift) in zip(NAMES, transforms, strict=True):
        if name == "offsets":
            parameter = fl.Parameter(name, shift, fl.Gaussian(shift, scale), shape=(2,))
            entries = [parameter[0], parameter[1]]
        else:
            entries = [fl.Parameter(name, scale + shift, fl.Uniform(0.2 * scale + shift, 4 * scale + shift))]
        base_values += [(entry - shift) / scale for entry in entries]
    amplitude, gain, first_offset, second_offset = base_values
    field = fl.Latent("f", grid)
    template = fl.Space(grid).white_noise(1)
    patterns = fl.Space(grid).white_noise(2, (2,))
    mean = gain * (field + template) + first_offset * patterns[0] + second_offset * patterns[1]
    data = fl.Observed("d", 1.8 * template + 2.0 * fl.Space(grid).white_noise(3))
    return fl.Posterior(fl.Normal(field, cov=amplitude), fl.Normal(data, mean=mean, cov=1.0))


@cache
def run_muse(transforms, dtype):
    # At the default tolerance of 1%, rounding changes the iteration at which a solve stops.
    with patch("fieldlens.inference.muse.score._SOLVE_TOLERANCE", 1e-5 if dtype == "float64" else 0.01):
        return fl.muse(build_posterior(transforms, dtype), simulations=16, **SERIAL_OPTIONS)


@cache
def run_sampler(transforms, dtype, method):
    warmup = 16 if method == "auto" else 2
    return fl.sample(
        build_posterior(transforms, dtype), chains=1, steps=8, warmup=warmup, method=method, **SERIAL_OPTIONS
    )


def assert_muse_equivariant(transforms, dtype, tolerance):
    expected = run_muse(IDENTITY, dtype)
    result = run_muse(transforms, dtype)
    assert (result.iterations, result.converged) == (expected.iterations, expected.converged)
    for name, (scale, shift) in zip(NAMES, transforms, strict=True):
        for key in ("mean", "point", "sd", "mean_error", "sd_error", "point_error"):
            offset = shift if key in ("mean", "point") else 0.0
            base_value = (getattr(result, key)[name] - offset) / scale
            difference = (base_value - getattr(expected, key)[name]) / expected.sd[name]
            np.testing.assert_allclose(difference, 0, atol=tolerance, err_msg=f"{key} of {name}")
    sd = np.array(list(result.flatten_entries(result.sd).values()))
    expected_sd = np.array(list(expected.flatten_entries(expected.sd).values()))
    np.testing.assert_allclose(
        result.covariance / np.outer(sd, sd),
        expected.covariance / np.outer(expected_sd, expected_sd),
        atol=tolerance,
    )
    np.testing.assert_allclose(
        result.map_estimate["f"].array, expected.map_estimate["f"].array, atol=tolerance
    )


def assert_sampler_equivariant(transforms, dtype, method, tolerance):
    expected = run_sampler(IDENTITY, dtype, method)
    chain = run_sampler(transforms, dtype, method)
    for name, (scale, shift) in zip(NAMES, transforms, strict=True):
        assert np.ptp(expected["posterior"][name].values) > 0.1
        base_values = (chain["posterior"][name] - shift) / scale
        np.testing.assert_allclose(base_values, expected["posterior"][name], atol=tolerance, err_msg=name)
    for group in ("sample_stats", "posterior_mean"):
        for name, variable in expected[group].data_vars.items():
            np.testing.assert_allclose(chain[group][name], variable, tolerance, 10 * tolerance, err_msg=name)


@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@example(EXTREME_TRANSFORMS)
@given(TRANSFORMS)
@pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")
def test_muse_and_sampler_are_equivariant_under_affine_transforms(transforms):
    assert_muse_equivariant(transforms, "float64", tolerance=1e-6)
    assert_sampler_equivariant(transforms, "float64", "auto", tolerance=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(transforms=EXACT_TRANSFORMS)
@pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")
def test_every_method_is_equivariant_under_exact_rescaling_at_both_precisions(transforms, dtype):
    assert_muse_equivariant(transforms, dtype, tolerance=1e-4)
    assert_sampler_equivariant(transforms, dtype, "auto", tolerance=1e-8)
    assert_sampler_equivariant(transforms, dtype, "paper", tolerance=1e-8)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@example(EXTREME_TRANSFORMS)
@given(TRANSFORMS)
def test_diagnostics_and_systematic_budget_are_invariant_under_affine_transforms(transforms):
    draws = np.random.default_rng(0).normal(size=(3, 2, 100))
    draws[0] += draws[1] + draws[2]
    transformed = [scale * series + shift for series, (scale, shift) in zip(draws, transforms, strict=True)]
    expected = systematic_budget(draws[0], {"a": draws[1], "b": draws[2]})
    actual = systematic_budget(transformed[0], {"a": transformed[1], "b": transformed[2]})
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(summarize_draws(transformed[0])[2:], summarize_draws(draws[0])[2:], rtol=1e-3)
