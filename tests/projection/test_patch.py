"""Cutouts and resampled patches of images."""

import tracemalloc

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from pixell import curvedsky, enmap

import fieldlens as fl
from fieldlens.io import Patch, read_map, read_mask, read_stack, read_weight_stack, read_weights
from tests.io.spherical_sky import (
    CENTRE,
    compute_max_relative_error,
    make_alm,
    make_spt3g_hdus,
    make_wcs,
    make_weight_matrices,
    synthesize_tqu,
)

PATCH = Patch(CENTRE, (12, 15), 60)


@pytest.fixture(scope="module")
def full_sky_path(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("sky") / "sky.fits")
    shape, wcs = enmap.fullsky_geometry(res=np.radians(1))
    enmap.write_map(path, curvedsky.alm2map(make_alm(), enmap.zeros((3, *shape), wcs)))
    return path


@pytest.fixture
def write_image(tmp_path):
    def write(values, wcs, name="map.fits"):
        fits.writeto(tmp_path / name, values, wcs.to_header(), overwrite=True)
        return tmp_path / name

    return write


@pytest.mark.parametrize("longitude", [0, 100, 179, -179, 359.9])
def test_cutout_preserves_pixel_positions_across_the_longitude_wrap(full_sky_path, longitude):
    field = read_map(full_sky_path, patch=Patch((longitude, -60), (10, 15)))
    assert field.grid.shape == (10, 30)
    assert field.grid.pixel_arcmin == pytest.approx((60, -30), rel=0.02)
    assert compute_max_relative_error(field) < 1e-6
    centre_pixel = field.grid.wcs.world_to_pixel_values(longitude, -60)
    np.testing.assert_allclose(centre_pixel, (14.5, 4.5), atol=0.501)


def test_cutout_beyond_the_image_is_padded_and_aligned_with_a_mask_of_another_size(write_image):
    patch = Patch(CENTRE, 12)
    wcs = make_wcs("ZEA", (8, 30), 1.0)
    field = read_map(write_image(synthesize_tqu(wcs, (8, 30)), wcs), patch=patch)
    mask = read_mask(write_image(np.ones((20, 10)), make_wcs("ZEA", (20, 10), 1.0)), patch=patch)
    fl.io.require_same_sky(field, mask, "map", "mask")
    assert np.isnan(field.array[0]).all(axis=1).tolist() == 2 * [True] + 8 * [False] + 2 * [True]
    assert mask.array[0].tolist() == [0] + 10 * [1] + [0]


def test_cutout_memory_scales_with_the_patch_instead_of_the_file(tmp_path):
    shape = (3, 10320, 43200)
    path = tmp_path / "large.fits"
    header = fits.PrimaryHDU(
        np.zeros((3, 2, 2), "f4"), make_wcs("CAR", shape[1:], 1 / 120).to_header()
    ).header
    header.update(NAXIS1=shape[2], NAXIS2=shape[1])
    header.tofile(path)
    header_size = path.stat().st_size
    with path.open("r+b") as file:
        file.truncate(header_size + 4 * np.prod(shape))  # sparse, and an integer number of FITS blocks
    np.memmap(path, ">f4", "r+", header_size, shape)[:, 5160, 21600] = [1, 2, 3]
    with pytest.raises(fl.InputError, match=r"10320 x 43200 pixels.*centre_deg and size_deg"):
        read_map(path)
    with pytest.raises(fl.InputError, match="reduce size_deg"):
        read_map(path, patch=Patch(CENTRE, 80, 3))
    tracemalloc.start()
    field = read_map(path, patch=Patch(CENTRE, 2))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert field.array.sum(axis=(1, 2)).tolist() == [1, 2, 3]
    assert peak < 10 * field.array.nbytes


@pytest.mark.parametrize("name", ["tiles.fits", "gzipped.fits.gz"])
def test_cutout_of_a_compressed_weighted_file_matches_exact_synthesis(tmp_path, name):
    wcs = make_wcs("CEA", (30, 40), 0.5)
    hdu_class = fits.CompImageHDU if name == "tiles.fits" else fits.ImageHDU
    hdus = make_spt3g_hdus(
        synthesize_tqu(wcs, (30, 40)), wcs, make_weight_matrices((30, 40)), hdu_class, POLCCONV="COSMO"
    )
    hdus.writeto(tmp_path / name)
    field = read_map(tmp_path / name, unit="uK", patch=Patch((5, -48), 5))
    assert compute_max_relative_error(field) < (0.3 if name == "tiles.fits" else 1e-5)


@pytest.mark.parametrize(
    ("projection", "options"),
    [
        ("ZEA", {"CROTA2": 30}),
        ("TAN", {"mirrored": True}),
        ("SFL", {"CRVAL1": 22.0, "CRPIX1": 20.0}),
        ("CAR", {"mirrored": True}),
        ("CEA", {}),
    ],
)
def test_resampled_projection_matches_exact_synthesis(write_image, projection, options):
    shape, step = ((70, 300), 0.35) if projection == "CEA" else ((100, 90), 0.5)
    wcs = make_wcs(projection, shape, step, **options)
    field = read_map(write_image(synthesize_tqu(wcs, shape), wcs), patch=PATCH)
    assert (field.grid.shape, field.grid.pixel_arcmin) == ((12, 15), (60, -60))
    assert compute_max_relative_error(field) < 0.01


@pytest.mark.parametrize("centre", [(180, 10), (30, -88), (0, 90)])
def test_resampling_is_accurate_at_the_longitude_wrap_and_the_poles(full_sky_path, centre):
    assert compute_max_relative_error(read_map(full_sky_path, patch=Patch(centre, 20, 75))) < 0.05


def test_resampled_white_noise_keeps_its_depth_and_is_uncorrelated(write_image, rng):
    wcs = make_wcs("CAR", (300, 460), 1 / 60)
    cos_dec = np.cos(np.radians(wcs.pixel_to_world_values(0, np.arange(300))[1]))[:, None]
    noise = 6 * rng.standard_normal((4, 2, 300, 460)) / np.sqrt(cos_dec)
    path = write_image(noise, wcs)
    stack = read_stack(path, patch=Patch(CENTRE, 3, 3)).array
    assert 3 * stack.std() == pytest.approx(6, rel=0.02)
    assert abs(np.mean(stack[..., 1:] * stack[..., :-1])) < 0.03 * stack.var()
    assert read_weight_stack(path, patch=Patch(CENTRE, 3, 3)).array.shape == stack.shape


def test_resampled_mask_is_zero_where_the_resampled_map_is_missing(write_image):
    wcs = make_wcs("CAR", (40, 40), 0.4)
    values = synthesize_tqu(wcs, (40, 40))
    values[:, 20, 20] = np.nan
    values[:, :9] = 0
    mask = np.full((40, 40), 0.5)
    mask[20, 20] = 0
    mask[:9] = 0
    missing = np.isnan(read_map(write_image(values, wcs), patch=PATCH).array[0])
    assert 0.2 < missing.mean() < 0.7
    assert missing[5:7, 7].any()
    for read in (read_mask, read_weights):
        np.testing.assert_array_equal(read(write_image(mask, wcs), patch=PATCH).array, 0.5 * ~missing)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (((-50, 200), 5), "centre_deg must be"),
        (("23h30m", 5), "centre_deg must be"),
        ((CENTRE, [1, 2, 3]), "size_deg must be"),
        ((CENTRE, 600), "size_deg must be"),
        ((CENTRE, 5, 0), "pixel_arcmin must be in"),
        ((CENTRE, 5, 60, "solar"), "frame must be"),
        (((90, 0), 5), r"is outside the image, whose centre is at \(2.00, -50.00\)"),
        ((CENTRE, 0.5), "per side; got 1 x 1"),
        ((CENTRE, 10, 0.05), "pixel_arcmin must be at least 30"),
        ((CENTRE, 90, 0.01), "2 to 16384 pixels"),
    ],
)
def test_invalid_patch_is_rejected(write_image, arguments, expected_message):
    path = write_image(np.ones((20, 20)), make_wcs("ZEA", (20, 20), 0.5))
    with pytest.raises(fl.InputError, match=expected_message):
        read_map(path, patch=Patch(*arguments))


def test_cutout_of_a_published_mask_crosses_zero_right_ascension(shared):
    path = shared / "files" / "surveyMask.fits.gz"
    mask = read_mask(path, patch=Patch((0, -8), 3))
    x, y = WCS(fits.getheader(path)).world_to_pixel_values(*mask.grid.wcs.pixel_to_world_values(0, 0))
    row = round(float(y))
    column = round(float(x))
    ny, nx = mask.grid.shape
    assert 0.05 < mask.array.mean() < 0.95
    np.testing.assert_array_equal(mask.array, fits.getdata(path)[row : row + ny, column : column + nx])
