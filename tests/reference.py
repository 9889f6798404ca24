"""The polarization problem for which CMBLensing.jl computed reference results."""

import numpy as np

import fieldlens as fl


def load_reference_problem(shared_directory, dtype):
    """Return the posterior of ``f`` and ``phi`` given ``d``, and the reference maps as fields by name."""
    with np.load(shared_directory / "reference" / "cmblensing_jl_pol.npz") as archive:
        arrays = dict(archive)
    grid = fl.Grid(arrays["phi"].shape, float(arrays["pixel_arcmin"]), dtype)
    classes_by_ndim = {2: fl.Map, 3: fl.QUMap}
    fields = {
        name: classes_by_ndim[array.ndim](array, grid)
        for name, array in arrays.items()
        if array.ndim in classes_by_ndim
    }

    # The tables contain every multipole of the grid, rounded, so the nearest entry is the exact one.
    rows = np.rint(np.interp(grid.ell, arrays["ell"], np.arange(len(arrays["ell"])))).astype(int)
    ee, bb, pp, noise, transfer = (
        arrays[name][rows] for name in ("cl_ee", "cl_bb", "cl_pp", "cl_noise", "transfer")
    )

    f = fl.Latent("f", grid, spin=2)
    phi = fl.Latent("phi", grid, spin=0)
    posterior = fl.Posterior(
        fl.Normal(f, cov=fl.covariance(grid, EE=ee, BB=bb)),
        fl.Normal(phi, cov=fl.covariance(grid, PP=pp)),
        fl.Normal(
            fl.Observed("d", fields["data"]),
            mean=fl.fourier_filter(grid, transfer) @ fl.LenseFlow(phi) @ f,
            cov=fl.covariance(grid, EE=noise, BB=noise),
        ),
    )
    return posterior, fields


def compute_relative_error(actual, expected, max_wavenumber=3000):
    """Return the relative L2 distance between two fields over 0 < l < ``max_wavenumber``."""
    band = fl.fourier_filter(expected.grid, lambda ell: (ell > 0) & (ell < max_wavenumber))
    difference = band @ (actual - expected)
    band_limited = band @ expected
    return np.sqrt(fl.dot(difference, difference) / fl.dot(band_limited, band_limited))
