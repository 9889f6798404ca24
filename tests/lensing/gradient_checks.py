"""A finite-difference check of the gradients of lensing operators."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.expressions import Program


def assert_gradients_match_finite_differences(expression, values, **constants):
    """Compare the directional derivative along white noise with a central difference, for each field."""
    _, pull_back = Program(expression).linearize(values | constants, values)
    gradients = pull_back(1.0)
    for name, value in values.items():
        noise = fl.Space.from_field(value).white_noise(3, value.batch_shape)
        perturbation = noise * float(1e-6 * value.array.std())
        upper = fl.evaluate(expression, **(values | constants | {name: value + perturbation}))
        lower = fl.evaluate(expression, **(values | constants | {name: value - perturbation}))
        derivative = np.sum(fl.dot(gradients[name], perturbation))
        assert derivative == pytest.approx(np.sum(upper - lower) / 2, rel=1e-6)
