"""Central finite differences, as the reference for gradients."""

import numpy as np
import pytest

import fieldlens as fl


def assert_gradients_match(function, values, gradients, rng, tolerance=1e-6, step=1e-5):
    """Compare each gradient with a finite difference along a random direction of the value's magnitude."""
    for name, gradient in gradients.items():
        value = values[name]
        if isinstance(value, fl.Field):
            space = fl.Space.from_field(value)
            rms = np.sqrt(fl.dot(value, value) / space.dimension)
            direction = rms * space.white_noise(rng)
            directional_derivative = fl.dot(gradient, direction)
        else:
            direction = rng.uniform(0.5, 1, np.shape(value))
            assert np.shape(gradient) == np.shape(value), name
            directional_derivative = np.sum(gradient * direction)
        forward = function(**values | {name: value + step * direction})
        backward = function(**values | {name: value - step * direction})
        assert directional_derivative == pytest.approx((forward - backward) / (2 * step), rel=tolerance), name
