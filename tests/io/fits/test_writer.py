import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from pixell import enmap

from fieldlens.errors import InputError
from fieldlens.fields import EBFourier, Grid, Map, QUMap, TQUMap, stack
from fieldlens.io import patch_wcs, read_map, require_same_sky, write_map

GRID = Grid((9, 14), (1 / 3, -np.pi))
ONES = Map(np.ones(GRID.shape), GRID)


@pytest.mark.parametrize("sides", [(3, 3), (1 / 3, -np.pi), (-2, 1)])
@pytest.mark.parametrize(("field_class", "unit"), [(Map, None), (QUMap, "uK"), (TQUMap, "K")])
def test_round_trip_without_a_wcs_preserves_values_and_grid(tmp_path, rng, field_class, unit, sides):
    grid = Grid((9, 14), sides, "float64")
    field = field_class(rng.standard_normal(field_class.get_core_shape(grid)), grid)
    write_map(tmp_path / "map.fits.gz", field, unit)
    restored = read_map(tmp_path / "map.fits.gz", dtype="float64")
    assert (type(restored), restored.grid) == (field_class, grid)
    header = fits.getheader(tmp_path / "map.fits.gz")
    assert (header["BUNIT"], header["POLCCONV"]) == (unit or "", "COSMO")
    np.testing.assert_allclose(restored.array, field.array, rtol=1e-15)


def test_pixell_reads_the_written_values_wcs_and_keywords(tmp_path, rng):
    cards = {"CTYPE1": "RA---CAR", "CTYPE2": "DEC--CAR", "CRVAL1": 30, "CRPIX1": 7.5, "CRPIX2": 5}
    grid = Grid((9, 14), (3, -3), wcs=WCS(fits.Header(cards | {"CD1_1": -0.05, "CD2_2": 0.05})))
    field = QUMap(rng.standard_normal((2, 9, 14)), grid)
    write_map(tmp_path / "map.fits", field.to(EBFourier), seed=3, description="a long name")
    ndmap = enmap.read_map(str(tmp_path / "map.fits"))
    header = fits.getheader(tmp_path / "map.fits")
    np.testing.assert_allclose(ndmap, field.array, atol=1e-5)
    np.testing.assert_allclose(np.degrees(ndmap.pix2sky([8, 0])), [0.2, 30.325])
    assert (header["POLCCONV"], header["SEED"], header["description"]) == ("COSMO", 3, "a long name")
    require_same_sky(field, read_map(tmp_path / "map.fits"), "written", "read")


def test_patch_wcs_is_centred_and_follows_the_signs_of_the_pixel_sides():
    wcs = patch_wcs(GRID, centre_deg=(352.5, -55))
    np.testing.assert_allclose(wcs.pixel_to_world_values(6.5, 4), (352.5, -55))
    ra, dec = wcs.pixel_to_world_values(7.5, 5)
    assert ra < 352.5
    assert dec > -55
    with pytest.raises(InputError, match="centre_deg"):
        patch_wcs(GRID, centre_deg=(-55, 352.5))


def test_patch_wcs_rejects_an_unknown_frame():
    with pytest.raises(InputError, match=r"frame must be one of .*; got 'solar'"):
        patch_wcs(GRID, frame="solar")


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    write_map(tmp_path / "map.fits", ONES)
    with pytest.raises(InputError, match="already exists"):
        write_map(tmp_path / "map.fits", 2 * ONES)
    write_map(tmp_path / "map.fits", 3 * ONES, overwrite=True)
    assert read_map(tmp_path / "map.fits").array.max() == 3


def test_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(hdu, path):
        path.write_bytes(b"SIMPLE")
        raise OSError(28, "No space left on device")

    write_map(tmp_path / "map.fits", ONES)
    monkeypatch.setattr(fits.PrimaryHDU, "writeto", raise_disk_full)
    with pytest.raises(InputError, match=r"map\.fits: cannot be written: No space"):
        write_map(tmp_path / "map.fits", 2 * ONES, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["map.fits"]
    assert read_map(tmp_path / "map.fits").array.max() == 1


@pytest.mark.parametrize(
    ("name", "field", "options", "expected_message"),
    [
        ("absent/map.fits", ONES, {}, "cannot be written"),
        (".", ONES, {}, "a directory"),
        ("map.fits", ONES.array, {}, "field must be a Field"),
        ("map.fits", stack([ONES, ONES]), {}, "must have no batch axes"),
        ("map.fits", ONES, {"unit": "Jy"}, "unit must be"),
        ("map.fits", ONES, {"polcconv": "IAU"}, "POLCCONV is derived from field"),
        ("map.fits", ONES, {"seeds": {1, 2}}, "seeds=.* is not a valid FITS header card"),
    ],
)
def test_write_map_rejects_invalid_arguments(tmp_path, name, field, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        write_map(tmp_path / name, field, **options)


def test_keyword_value_that_resembles_a_card_is_stored_verbatim(tmp_path):
    text = "<b>it's</b> / END" + " " * 70 + "POLCCONV= 'IAU'"
    write_map(tmp_path / "map.fits", ONES, note=text)
    header = fits.getheader(tmp_path / "map.fits")
    assert (header["NOTE"], header["POLCCONV"]) == (text, "COSMO")
