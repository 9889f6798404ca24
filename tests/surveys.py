"""Surveys that are small enough to sample in tests."""

import numpy as np

import fieldlens as fl


def build_mask_with_hole(grid):
    """Build a mask with a zero border, one row of weight 1/2 and a one-pixel hole."""
    weights = np.ones(grid.shape)
    weights[0] = 0
    weights[1] = 0.5
    weights[:, 0] = 0
    weights[grid.shape[0] // 2, grid.shape[1] // 2] = 0
    return fl.Map(weights, grid)


def build_small_posterior(
    shape, sample=("A_phi",), dtype="float64", noise=2.0, pixel_arcmin=3.0, backend="cpu", temperature=0
):
    """Build the standard lensing posterior (Eq. 8) on a masked grid, with zero data.

    A nonzero ``temperature`` is the noise level of an additional temperature channel.
    """
    grid = fl.Grid(shape, (pixel_arcmin, -pixel_arcmin), dtype, backend)
    survey = fl.Survey(
        build_mask_with_hole(grid),
        fl.gaussian_beam(1.0),
        noise,
        100,
        grid.nyquist,
        fl.fiducial_spectra(),
        oversample=1,
    )
    if temperature:
        survey = survey.adding("d_T", sees="T", noise=temperature)
    data = {name: channel.space.zeros() for name, channel in survey.channels.items()}
    return survey.posterior(data, sample)


def with_simulated_data(posterior, seed, **values):
    """Return the posterior with the data of one simulation, and that simulation."""
    truth = posterior.simulate(seed, **values)
    return posterior.with_data(**{name: truth[name] for name in posterior.observed}), truth


def compute_dense_matrix(function, space):
    """Return the matrix of a linear function of fields, in the pixel basis."""
    zeros = space.zeros()
    unit_maps = type(zeros)(np.eye(space.dimension).reshape(-1, *zeros.array.shape), space.grid)
    return flatten_pixels(function(unit_maps)).T


def flatten_pixels(field):
    """Return one row of pixels per batch element, on the host."""
    return field.to(fl.Basis.STOKES_MAP).to_backend("cpu").array.reshape(*field.batch_shape, -1)
