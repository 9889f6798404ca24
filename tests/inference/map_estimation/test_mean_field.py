import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.map_estimation.mean_field import estimate_mean_field


def test_mean_field_keeps_signal_at_low_multipoles_and_removes_noise_elsewhere(backend):
    grid = fl.Grid((48, 40), 3.0, backend=backend)
    space = fl.Space(grid)
    rng = np.random.default_rng(0)
    expected = fl.fourier_filter(grid, lambda ell: 3.0 * (ell < 800)) @ space.white_noise(rng)
    gradients = [expected + space.white_noise(rng) for _ in range(20)]

    actual = estimate_mean_field(gradients, 4.0 * fl.Identity())

    plain_squared_error = grid.size / len(gradients)
    error = actual.gradient - expected
    assert float(fl.dot(error, error)) < 0.15 * plain_squared_error
    assert actual.noise == pytest.approx(plain_squared_error / 4, rel=0.03)
