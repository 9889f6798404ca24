"""A noise model that the tests of surveys share."""

import numpy as np

import fieldlens as fl


def build_inhomogeneous_noise(grid):
    """Return noise with a smoothly varying depth and an anisotropic 1/f spectrum."""
    y, x = np.indices(grid.shape) / np.reshape(grid.shape, (2, 1, 1))
    depth = fl.Map(5 * (1 + 0.3 * np.sin(5 * x) + 0.2 * y**2), grid)
    return fl.Noise(depth, fl.Response(1 + 400**2 / (grid.lx**2 + grid.ly**2 / 4 + 200**2), grid))
