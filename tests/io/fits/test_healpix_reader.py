import healpy
import numpy as np
import pytest
from astropy.io import fits

from fieldlens.errors import InputError
from fieldlens.io import Patch, read_map, read_mask
from fieldlens.io.fits.plane_loader import read_planes
from fieldlens.io.fits.read_options import ReadOptions
from tests.io.spherical_sky import CENTRE, compute_max_relative_error, make_alm, make_weight_matrices

NSIDE = 64
PATCH = Patch(CENTRE, (20, 25), 75)
WEIGHT_NAMES = ["TT", "TQ", "TU", "QQ", "QU", "UU"]
TQU = healpy.alm2map(make_alm(), NSIDE)


def rotate_alm_to_frame(frame):
    return np.array(healpy.Rotator(coord=["C", frame]).rotate_alm(make_alm()))


@pytest.fixture
def write_healpix(tmp_path):
    def write(values=TQU, name="map.fits", coord="C", **options):
        healpy.write_map(tmp_path / name, values, coord=coord, dtype=np.float32, overwrite=True, **options)
        return tmp_path / name

    return write


@pytest.mark.parametrize("centre", [(0, 0), (90, 42), (200, -70), (10, -89)])
def test_patch_matches_exact_synthesis_at_face_boundaries_and_poles(write_healpix, centre):
    assert compute_max_relative_error(read_map(write_healpix(), patch=Patch(centre, 20, 75))) < 0.03


@pytest.mark.parametrize("frame", "GE")
def test_polarization_is_rotated_to_the_frame_of_the_patch(write_healpix, frame):
    path = write_healpix(healpy.alm2map(rotate_alm_to_frame(frame), NSIDE), coord=frame)
    assert compute_max_relative_error(read_map(path, patch=PATCH)) < 0.03


def test_galactic_patch_has_galactic_wcs_and_values(write_healpix):
    field = read_map(write_healpix(), patch=Patch((120, 35), 20, 75, "galactic"))
    assert field.grid.wcs.wcs.ctype[0] == "GLON-ZEA"
    assert compute_max_relative_error(field, rotate_alm_to_frame("G")) < 0.03


def test_every_layout_gives_the_same_field(write_healpix):
    expected = read_map(write_healpix(), patch=PATCH).array
    partial_sky = np.where(healpy.pix2vec(NSIDE, np.arange(TQU.shape[1]))[2] < 0.3, TQU, healpy.UNSEEN)
    weights = make_weight_matrices(TQU.shape[1:])
    weighted = [*np.einsum("ijp,jp->ip", weights, TQU), *weights[np.triu_indices(3)]]
    for path, options in [
        (write_healpix(healpy.reorder(TQU, r2n=True), "nested.fits.gz", nest=True), {}),
        (write_healpix(partial_sky, "partial.fits", partial=True), {}),
        (write_healpix(TQU / 1e6, "k.fits", column_units="K_CMB", fits_IDL=False), {}),
        (write_healpix(TQU * [[1], [1], [-1]], "iau.fits", extra_header=[("POLCCONV", "IAU")]), {}),
        (write_healpix(TQU, "no_coordsys.fits", coord=None), {"coordsys": "equatorial"}),
        (write_healpix(TQU[::-1], "named.fits", column_names=["c", "b", "a"]), {"layers": ["a", "B", 0]}),
        (
            write_healpix(weighted, "weighted.fits", column_names=[*"TQU", *WEIGHT_NAMES]),
            {},
        ),
        (
            [
                write_healpix(plane, f"{name}.fits", column_names=[name])
                for name, plane in zip("IQU", TQU, strict=True)
            ],
            {},
        ),
    ]:
        np.testing.assert_allclose(read_map(path, patch=PATCH, **options).array, expected, atol=1e-4)


def test_unseen_pixels_are_nan_after_unit_conversion(write_healpix):
    hole = healpy.query_disc(NSIDE, healpy.ang2vec(*CENTRE, lonlat=True), np.radians(3))
    values = TQU / 1e6
    values[:, hole] = healpy.UNSEEN
    field = read_map(write_healpix(values), patch=PATCH, unit="K").array
    assert np.isnan(field[:, 7:9, 9:11]).all()
    assert np.isfinite(field[:, :4]).all()
    assert np.nanmax(np.abs(field)) < 10


@pytest.mark.parametrize(
    ("cards", "options", "expected_message"),
    [
        ({}, {"patch": Patch(CENTRE, 20)}, "HEALPix.*pixel_arcmin"),
        ({}, {"patch": Patch(CENTRE, 20, 30)}, "pixel_arcmin must be at least 70.3"),
        ({}, {"layers": 1}, "requires both; got only Q"),
        ({}, {"flattened": True}, "requires an image"),
        ({"COORDSYS": "unknown"}, {}, "set coordsys="),
        ({"ORDERING": ""}, {}, "ORDERING must be"),
        ({"NSIDE": 32}, {}, "must contain 12288 numbers"),
        ({"NSIDE": 2**20}, {}, "reduce size_deg"),
        ({"NSIDE": 60, "ORDERING": "NESTED"}, {}, "NSIDE must be a power of 2"),
        ({"INDXSCHM": "EXPLICIT"}, {}, "first column of a partial sky"),
        ({"TTYPE1": "A", "TTYPE2": "B", "TTYPE3": "C"}, {}, r"layers=, from 0 \(A\)"),
    ],
)
def test_invalid_header_or_option_is_named_in_the_error(write_healpix, cards, options, expected_message):
    path = write_healpix()
    for key, value in cards.items():
        fits.setval(path, key, value=value, ext=1)
    with pytest.raises(InputError, match=rf"map\.fits.*{expected_message}"):
        read_map(path, **{"patch": PATCH} | options)


def test_wmap_map_has_the_expected_values_and_matches_its_mask(shared):
    map_path = next((shared / "files").glob("wmap_band*"))
    mask_path = next((shared / "files").glob("wmap_temperature*"))
    patch = Patch(healpy.pix2ang(32, 1221, lonlat=True), 90, 150, "galactic")
    with pytest.raises(InputError, match="coordsys"):
        read_map(map_path, patch=patch)
    planes = read_planes(map_path, ReadOptions("float32", patch=patch, coordsys="G"))
    values = [plane.values[plane.cutout.find_indices(np.array(1221))] for plane in planes]
    np.testing.assert_allclose(values, [-0.0152363, -0.00343879, -0.00910872], rtol=1e-5)
    observed = np.isfinite(read_map(map_path, patch=patch, coordsys="G", unit="mK").array[0])
    assert 0.1 < observed.mean() < 0.9
    np.testing.assert_array_equal(read_mask(mask_path, patch=patch, coordsys="G").array, observed)
