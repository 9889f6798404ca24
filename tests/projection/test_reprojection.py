"""Lensed maps on the sphere give the same kappa estimate in every pixelization and file format."""

import healpy
import numpy as np
import pytest
from astropy.io import fits
from ducc0.sht import adjoint_synthesis_general
from pixell import curvedsky, enmap

import fieldlens as fl
from fieldlens.io import Patch, patch_wcs, read_map
from tests.io.spherical_sky import CENTRE, compute_sphere_positions, make_spt3g_hdus, make_weight_matrices

LMAX = 2000
PATCH = Patch(CENTRE, 8, 4.5)


@pytest.mark.long
def test_kappa_is_preserved_by_reprojection_and_lossy_compression(tmp_path):
    spectra = fl.fiducial_spectra()
    grid = fl.Grid(160, (4.5, -4.5), "float64")
    grid = grid.replace(wcs=patch_wcs(grid, CENTRE))
    phi = fl.covariance(grid, PP=spectra["PP"]).sample(1)
    lensed = fl.LenseFlow(phi) @ fl.covariance(grid, EE=spectra["EE"], BB=spectra["BB"]).sample(0)
    apodization = np.sin(np.pi / 2 * np.minimum((80 - abs(np.arange(160) - 79.5)) / 20, 1)) ** 2
    local_qu = (fl.observation_rotation(grid) @ lensed).to(fl.QUMap).array * np.outer(
        apodization, apodization
    )
    positions = compute_sphere_positions(grid.wcs, grid.shape)
    e, b = grid.pixel_area * adjoint_synthesis_general(
        map=local_qu.reshape(2, -1), spin=2, lmax=LMAX, loc=positions, epsilon=1e-8
    )
    alm = np.array([e, e, b])

    reference = curvedsky.alm2map(alm, enmap.zeros((3, 107, 107), patch_wcs(grid.replace(shape=107), CENTRE)))
    enmap.write_map(str(tmp_path / "zea.fits"), reference)
    shape, wcs = enmap.geometry(np.radians([[-57, 15], [-43, -11]]), res=np.radians(3 / 60), proj="car")
    enmap.write_map(str(tmp_path / "car.fits"), curvedsky.alm2map(alm, enmap.zeros((3, *shape), wcs)))
    galactic = healpy.alm2map(np.array(healpy.Rotator(coord="CG").rotate_alm(alm)), 1024)
    healpy.write_map(tmp_path / "healpix.fits", galactic, coord="G", dtype=np.float32)
    weights = make_weight_matrices((107, 107)) + 10 * np.eye(3)[..., None, None]
    hdus = make_spt3g_hdus(np.array(reference), reference.wcs, weights, fits.CompImageHDU, POLCCONV="COSMO")
    hdus.writeto(tmp_path / "tiles.fits")

    def estimate_kappa(name, patch):
        maps = read_map(tmp_path / name, unit="uK", patch=patch)["P"]
        patch_apodization = np.sin(np.pi / 2 * np.minimum((53.5 - abs(np.arange(107) - 53)) / 15, 1)) ** 2
        flattened = fl.Map(np.outer(patch_apodization, patch_apodization), maps.grid) * (
            fl.observation_rotation(maps.grid).H @ maps
        )
        estimate = fl.QuadraticEstimator(maps.grid, noise=2.0, ell_min=200, ell_max=1900, L_max=1000)(
            flattened
        )
        return (
            fl.Fourier(estimate.to(fl.Fourier).array * maps.grid.ell**2, maps.grid).to(fl.Map).array.ravel()
        )

    expected = estimate_kappa("zea.fits", None)
    for name, patch, min_correlation in [
        ("car.fits", PATCH, 0.999),
        ("healpix.fits", PATCH, 0.999),
        ("tiles.fits", None, 0.99),
    ]:
        actual = estimate_kappa(name, patch)
        assert np.corrcoef(actual, expected)[0, 1] > min_correlation
        assert actual @ expected / (expected @ expected) == pytest.approx(1, abs=0.01)
