"""The same maps give the same field in every FITS layout."""

from functools import partial

import numpy as np
import pytest
from astropy.io import fits
from pixell import enmap

import fieldlens as fl
from fieldlens.io import read_map
from tests.io.spherical_sky import make_spt3g_hdus, make_wcs, make_weight_matrices

SHAPE = (14, 19)
TQU = np.random.default_rng(0).standard_normal((3, *SHAPE))
STOKES_SIGNS = {"COSMO": np.array([1, 1, 1])[:, None, None], "IAU": np.array([1, 1, -1])[:, None, None]}
LOSSLESS_TILED_HDU = partial(fits.CompImageHDU, compression_type="GZIP_2", quantize_level=0)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("projection", ["ZEA", "TAN", "SFL", "CAR", "CEA"])
def test_pixell_files_give_the_same_field_in_any_unit_and_convention(tmp_path, projection, mirrored):
    wcs = make_wcs(projection, SHAPE, 0.3, mirrored)
    for convention, unit, factor in [("COSMO", "K", 1e6), ("IAU", "mK", 1e3), ("IAU", "uK", 1)]:
        stored = enmap.ndmap(TQU * STOKES_SIGNS[convention] / factor, wcs)
        paths = [str(tmp_path / name) for name in ("cube.fits.gz", "t.fits", "q.fits", "u.fits")]
        for path, values in zip(paths, [stored, *stored], strict=True):
            enmap.write_map(path, values, extra={"BUNIT": unit, "POLCCONV": convention})
        for field in (read_map(paths[0], dtype="float64"), read_map(paths[1:], dtype="float64")):
            np.testing.assert_allclose(field.array, TQU, rtol=1e-14)
            assert (field.grid.dx > 0) == mirrored


@pytest.mark.parametrize("hdu_class", [fits.ImageHDU, LOSSLESS_TILED_HDU], ids=["plain", "tiles"])
@pytest.mark.parametrize("convention", STOKES_SIGNS)
def test_weights_are_removed_in_the_stored_convention(tmp_path, convention, hdu_class):
    weights = make_weight_matrices(SHAPE)
    weights[..., 0, 0] = 0  # unobserved
    weights[..., 0, 1] = np.outer([1, 0.6, 0.8], [1, 0.6, 0.8])  # observed at one angle
    wcs = make_wcs("ZEA", SHAPE, 0.3)
    make_spt3g_hdus(
        TQU * STOKES_SIGNS[convention] / 1e3, wcs, weights, hdu_class, POLCCONV=convention
    ).writeto(tmp_path / "map.fits")
    expected = TQU.copy()
    expected[:, 0, :2] = np.nan
    np.testing.assert_allclose(read_map(tmp_path / "map.fits", unit="mK").array, expected, atol=1e-4)
    with pytest.raises(fl.InputError, match="requires the planes T, Q and U; got T"):
        read_map(tmp_path / "map.fits", unit="mK", layers="T")


def test_weighted_temperature_map_requires_only_tt(tmp_path):
    weights = np.zeros((3, 3, *SHAPE))
    weights[0, 0] = TQU[1] ** 2
    hdus = make_spt3g_hdus(TQU, make_wcs("SFL", SHAPE, 0.3), weights)
    hdus[1].header["POLAR"] = False
    fits.HDUList([hdus[0], hdus[1], hdus[4]]).writeto(tmp_path / "map.fits")
    np.testing.assert_allclose(read_map(tmp_path / "map.fits", unit="uK").array, TQU[0], rtol=1e-6)
    stored = read_map(tmp_path / "map.fits", unit="uK", weighted=False).array
    np.testing.assert_allclose(stored, TQU[0] * weights[0, 0], rtol=1e-6)


@pytest.mark.parametrize("convention", STOKES_SIGNS)
@pytest.mark.parametrize(("projection", "mirrored"), [("ZEA", False), ("ZEA", True), ("SFL", False)])
def test_flattening_is_undone_exactly_once(tmp_path, projection, mirrored, convention):
    wcs = make_wcs(projection, SHAPE, 0.5, mirrored)
    y, x = np.indices(SHAPE)
    step = 1e-5
    position = wcs.pixel_to_world(x, y)
    east = wcs.pixel_to_world(x + (step if mirrored else -step), y)
    north = wcs.pixel_to_world(x, y + step)
    chi = position.position_angle(east).rad + position.position_angle(north).rad - np.pi / 2
    flat = (TQU[1] + 1j * TQU[2]) * np.exp(1j * chi)
    stored = np.array([TQU[0], flat.real, flat.imag]) * STOKES_SIGNS[convention]
    hdus = make_spt3g_hdus(stored, wcs, make_weight_matrices(SHAPE), flattened=True, POLCCONV=convention)
    hdus.writeto(tmp_path / "flat.fits")
    field = read_map(tmp_path / "flat.fits", unit="uK")
    assert np.abs(flat.real - TQU[1]).max() > 0.1
    np.testing.assert_allclose(field.array, TQU, atol=1e-4)
    fl.write_map(tmp_path / "rewritten.fits", field)
    np.testing.assert_array_equal(read_map(tmp_path / "rewritten.fits").array, field.array)
    as_stored = read_map(tmp_path / "flat.fits", unit="uK", flattened=False)
    np.testing.assert_allclose(as_stored.array[1], flat.real, atol=1e-4)
