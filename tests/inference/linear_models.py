"""Small Gaussian models whose parameters have closed-form estimates, in any units."""

import numpy as np

import fieldlens as fl

GRID = fl.Grid(8, 4.0, "float64")
NAMES = ("a", "b", "c")
# The covariance of the three parameters in their base units, with correlations of 0.9, -0.7 and -0.8.
COVARIANCE = 0.01 * np.array([[1.0, 0.9, -0.7], [0.9, 1.0, -0.8], [-0.7, -0.8, 1.0]])


def build_linear_posterior(truth, scales=(1.0, 1.0, 1.0)):
    """Return a posterior of noiseless data that are linear in three parameters, each times its scale."""
    templates = np.zeros((len(NAMES), GRID.size))
    templates[:, : len(NAMES)] = np.linalg.cholesky(np.linalg.inv(COVARIANCE))
    terms = [
        fl.Parameter(name, 0.0, fl.Uniform(-9 * scale, 9 * scale))
        * fl.Map(row.reshape(GRID.shape) / scale, GRID)
        for name, scale, row in zip(NAMES, scales, templates, strict=True)
    ]
    data = fl.Map((truth @ templates).reshape(GRID.shape), GRID)
    return fl.Posterior(fl.Normal(fl.Observed("d", data), mean=terms[0] + terms[1] + terms[2], cov=1.0))


def build_variance_posterior():
    """Return a posterior of a field's mean and two spectral amplitudes, with truths far from defaults."""
    offset = fl.Parameter("offset", 0.0, fl.Gaussian(0.0, 30.0))
    white = fl.Parameter("white", 1.0, fl.Uniform(0, 90))
    red = fl.Parameter("red", 0.01, fl.Uniform(0, 0.5))
    spectrum = fl.Diagonal(fl.Fourier(1e3 / (1 + (GRID.ell / 700) ** 4) + 0j, GRID))
    data = fl.Observed("d", fl.Space(GRID).zeros())
    mean = offset * fl.Map(np.ones(GRID.shape), GRID)
    model = fl.Posterior(fl.Normal(data, mean=mean, cov=white + red * spectrum))
    return model.with_data(d=model.simulate(1, offset=2.0, white=9.0, red=0.2)["d"])
