import healpy
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from pixell import enmap

import fieldlens as fl
from fieldlens.instrument.polarization_angle import compute_observation_angle, require_flat_projection
from fieldlens.io.fits.writer import build_wcs_header

GRID = fl.Grid(16, (3.0, -3.0))
TQU = np.random.default_rng(0).normal(size=(3, 16, 16)).astype("float32")
NSIDE = 32
PATCH = fl.Patch((100, 20), 30, 150)


def make_header(**cards):
    header = build_wcs_header(GRID)
    header.update(cards)
    return header


def test_maps_in_different_reference_systems_are_rejected(tmp_path):
    systems = {"icrs": {}, "j2000": {"RADESYS": "FK5"}, "b1950": {"RADESYS": "FK4"}}
    for name, cards in systems.items():
        fits.writeto(tmp_path / f"{name}.fits", TQU[1], make_header(**cards))
    assert fl.read_map([tmp_path / "icrs.fits", tmp_path / "j2000.fits"]).spin == 2
    with pytest.raises(fl.InputError, match="same coordinates; got RA and RA in FK4 1950"):
        fl.read_map([tmp_path / "icrs.fits", tmp_path / "b1950.fits"])


@pytest.mark.parametrize(
    "cards",
    [
        {"CRVAL3": 1.0},
        {"CRVAL3": 2.0, "CRPIX3": 1.0},
        {"CRVAL3": 2.0, "CRPIX3": 1.0, "CDELT3": -1.0, "PC3_3": -1.0},
    ],
)
def test_stokes_axis_follows_the_fits_standard(tmp_path, cards):
    fits.writeto(tmp_path / "map.fits", TQU[1:], make_header(CTYPE3="STOKES", POLCCONV="COSMO", **cards))
    np.testing.assert_array_equal(fl.read_map(tmp_path / "map.fits").array, TQU[1:])


@pytest.mark.parametrize("cards", [{"LONPOLE": 0.0}, {"latpole": 0.0}, {"A_ORDER": 2}, {"RADESYS": "FK4"}])
def test_write_map_rejects_keywords_that_move_pixels(tmp_path, cards):
    field = fl.Map(TQU[0], GRID)
    with pytest.raises(fl.InputError, match=next(iter(cards)).upper()):
        fl.write_map(tmp_path / "map.fits", field, **cards)
    fl.write_map(tmp_path / "map.fits", field, RADESYS="FK5", EQUINOX=2000.0)


@pytest.mark.parametrize("primary_name", ["PRIMARY", "I"])
def test_images_with_unknown_labels_require_layers(tmp_path, primary_name):
    def write_images(*names):
        hdus = [fits.PrimaryHDU(TQU[0], make_header(EXTNAME=primary_name))]
        hdus += [
            fits.ImageHDU(plane, make_header(), name) for plane, name in zip(TQU[1:], names, strict=True)
        ]
        fits.HDUList(hdus).writeto(tmp_path / "map.fits", overwrite=True)
        return tmp_path / "map.fits"

    np.testing.assert_array_equal(fl.read_map(write_images("WEIGHT", "ERR")).array, TQU[0])
    path = write_images("Q150", "U150")
    with pytest.raises(fl.InputError, match=r"layers=, from .*1 \(Q150\)"):
        fl.read_map(path)
    np.testing.assert_array_equal(fl.read_map(path, layers=[0, 1, 2]).array, TQU)


@pytest.mark.parametrize(
    ("sentinel", "dtype"), [(-999.9, np.float32), ("-1e20", np.float32), (-32768, np.int16), (None, bool)]
)
def test_healpix_bad_data_and_false_are_masked_like_zero(tmp_path, sentinel, dtype):
    values = np.ones(12 * NSIDE**2)
    hole = healpy.query_disc(NSIDE, healpy.ang2vec(100, 20, lonlat=True), 0.1)
    values[hole] = 0
    healpy.write_map(tmp_path / "expected.fits", values, coord="C")
    values[hole] = float(sentinel or 0)
    cards = [("BAD_DATA", sentinel)] if sentinel else []
    healpy.write_map(tmp_path / "actual.fits", values.astype(dtype), coord="C", extra_header=cards)
    actual, expected = (
        fl.read_mask(tmp_path / f"{name}.fits", patch=PATCH) for name in ("actual", "expected")
    )
    np.testing.assert_array_equal(actual.array, expected.array)
    assert set(np.unique(actual.array)) == {0, 1}


@pytest.mark.parametrize("frame", ["icrs", "galactic", "barycentricmeanecliptic"])
def test_source_mask_converts_icrs_positions_to_the_frame_of_the_grid(frame):
    name = {"icrs": "equatorial", "galactic": "galactic"}.get(frame, "ecliptic")
    grid = GRID.replace(wcs=fl.patch_wcs(GRID, (200, 35), name))
    source = SkyCoord(*grid.wcs.pixel_to_world_values(4, 11), unit="deg", frame=frame).icrs
    mask = fl.source_mask(grid, source.ra.deg, source.dec.deg, 0, 0)
    assert np.argwhere(mask.array == 0).tolist() == [[11, 4]]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("first_column", [-30, -20, -5, 0])
def test_pixell_cutout_across_the_car_seam_is_read(tmp_path, first_column):
    shape, wcs = enmap.fullsky_geometry(res=np.radians(0.1))
    corners = [[590, first_column], [610, first_column + 40]]
    shape, wcs = enmap.slice_geometry(shape, wcs, tuple(map(slice, *corners)), nowrap=True)
    enmap.write_map(str(tmp_path / "map.fits"), enmap.ones((2, *shape), wcs))
    grid = fl.read_map(tmp_path / "map.fits").grid
    assert grid.pixel_arcmin == pytest.approx((6, -6 * np.cos(np.radians(30))), rel=1e-3)
    require_flat_projection(fl.Map(np.ones(shape), grid))
    np.testing.assert_allclose(compute_observation_angle(grid).array, 0, atol=1e-4)
    dec, ra = np.degrees(enmap.pix2sky(shape, wcs, np.array([[3, 15], [2, 38]])))
    assert np.argwhere(fl.source_mask(grid, ra, dec, 0, 0).array == 0).tolist() == [[3, 2], [15, 38]]


@pytest.mark.parametrize("pole_dec", [-90, 90])
def test_polar_patch_is_unaffected_by_a_rounded_cdelt(tmp_path, pole_dec):
    values = np.random.default_rng(0).normal(size=(181, 360))
    results = []
    for step in (1.0, 1.0000001):
        cards = {"CTYPE1": "RA---CAR", "CTYPE2": "DEC--CAR", "CRPIX1": 180.5, "CRPIX2": 91.0, "CDELT1": -1.0}
        fits.writeto(tmp_path / f"{step}.fits", values, fits.Header(cards | {"CDELT2": step}))
        results.append(fl.read_map(tmp_path / f"{step}.fits", patch=fl.Patch((0, pole_dec), 20, 90)).array)
    np.testing.assert_allclose(*results, atol=1e-3, equal_nan=False)
