import numpy as np
import pytest
from astropy.io import fits
from pixell import enmap

from fieldlens.errors import InputError
from fieldlens.fields import EBMap, Map, QUMap, TQUMap
from fieldlens.io import read_map, read_mask, require_same_sky

pytestmark = pytest.mark.filterwarnings("error::astropy.utils.exceptions.AstropyWarning")

TQU = np.random.default_rng(0).standard_normal((3, 21, 33)).astype(np.float32)
IAU_TQU = TQU * np.float32([1, 1, -1])[:, None, None]
ZEA_CARDS = {"CTYPE1": "RA---ZEA", "CTYPE2": "DEC--ZEA", "CRVAL1": 0.2, "CRVAL2": -55.0}
ZEA_CARDS |= {"CRPIX1": 17.0, "CRPIX2": 11.0, "CDELT1": -0.05, "CDELT2": 0.05}
NO_CDELT = {"CDELT1": None, "CDELT2": None}


def make_header(**cards):
    return fits.Header({key: value for key, value in (ZEA_CARDS | cards).items() if value is not None})


def make_cylindrical_cards(projection, **cards):
    """Return the cards of a patch centred on dec = -60, with its reference point on the equator."""
    return {
        "CTYPE1": f"RA---{projection}",
        "CTYPE2": f"DEC--{projection}",
        "CRVAL2": 0,
        "CRPIX2": 1211,
    } | cards


@pytest.fixture
def write_image(tmp_path):
    def write(values, name="map.fits", **cards):
        fits.writeto(tmp_path / name, values, make_header(**cards), overwrite=True)
        return tmp_path / name

    return write


@pytest.fixture
def write_hdus(tmp_path):
    def write(*hdus, **primary_cards):
        hdus = fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary_cards)), *hdus])
        hdus.writeto(tmp_path / "map.fits", overwrite=True)
        return tmp_path / "map.fits"

    return write


def make_iau_hdus(**cards):
    common_cards = {"MAPTYPE": "FLAT", "UNITS": "Tcmb", "ISWEIGHT": False, "WEIGHTED": False} | cards
    return [
        fits.ImageHDU(plane, make_header(POLTYPE=name, **common_cards))
        for name, plane in zip("TQU", IAU_TQU, strict=True)
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("values", "field_class"), [(TQU[0], Map), (TQU[1:], QUMap), (TQU, TQUMap)])
def test_big_endian_planes_become_a_native_field(write_image, values, field_class, dtype):
    field = read_map(str(write_image(values.astype(">f8"))), dtype=dtype)
    assert type(field) is field_class
    assert field.array.dtype == np.dtype(dtype)
    assert (field.grid.pixel_arcmin, field.grid.wcs.naxis) == ((3, -3), 2)
    np.testing.assert_array_equal(field.array, values)


@pytest.mark.parametrize(
    ("stored", "cards", "convention"),
    [
        (TQU, {}, None),
        (TQU, {"POLCCONV": "COSMO"}, None),
        (IAU_TQU, {"POLCCONV": "IAU"}, None),
        (IAU_TQU, {"POLCONV": "iau", "CTYPE3": "STOKES", "CRVAL3": 1, "CRPIX3": 1}, None),
        (IAU_TQU, {"CTYPE3": "STOKES"}, "IAU"),
        (TQU[None], {"CTYPE3": "STOKES", "CTYPE4": "FREQ"}, "cosmo"),
    ],
)
def test_every_polarization_convention_gives_the_same_field(write_image, stored, cards, convention):
    np.testing.assert_array_equal(read_map(write_image(stored, **cards), convention=convention).array, TQU)


@pytest.mark.parametrize("mirrored", [False, True])
def test_e_and_b_match_pixell_for_either_handedness(write_image, mirrored):
    path = write_image(TQU, **make_cylindrical_cards("CAR", CDELT1=0.05 if mirrored else -0.05))
    expected = enmap.ifft(enmap.map2harm(enmap.read_map(str(path)))).real[1:]
    difference = read_map(path)["P"].to(EBMap).array - expected
    assert difference.std(axis=(1, 2)).max() < 1e-3  # only the mean differs, which is neither E nor B


@pytest.mark.parametrize(
    ("header_unit", "unit", "factor"),
    [
        ("K_CMB", None, 1e6),
        ("Kcmb", None, 1e6),
        ("mK", None, 1e3),
        ("uK_CMB", None, 1),
        ("muK", None, 1),
        ("", None, 1),
        ("counts", "mK", 1e3),
        ("K", "raw", 1),
    ],
)
def test_stored_unit_is_converted_to_microkelvin(write_image, header_unit, unit, factor):
    np.testing.assert_allclose(read_map(write_image(TQU, BUNIT=header_unit), unit=unit).array, factor * TQU)


def test_missing_pixels_are_nan_after_unit_and_sign_conversion(write_image):
    values = TQU.copy()
    values[:, 0, :4] = [np.nan, np.inf, -np.inf, -1.6375e30]
    array = read_map(write_image(values, BUNIT="K", POLCCONV="IAU")).array
    assert np.isnan(array[:, 0, :4]).all()
    assert np.isfinite(array).sum() == TQU.size - 12


@pytest.mark.parametrize(
    ("cards", "sides"),
    [
        ({"CDELT1": 0.05, "CDELT2": -0.025}, (-1.5, 3)),
        ({"CDELT1": 1, "CDELT2": 1, "PC1_1": -0.05, "PC2_2": 0.05}, (3, -3)),
        (NO_CDELT | {"CD1_1": -0.05, "CD2_2": 0.05}, (3, -3)),
        ({"CDELT1": -3, "CDELT2": 3, "CUNIT1": "arcmin", "CUNIT2": "arcmin"}, (3, -3)),
        ({"CROTA2": 30}, (3, -3)),
        ({"CROTA2": 180}, (-3, 3)),
        (make_cylindrical_cards("CAR"), (3, -1.5)),
        (make_cylindrical_cards("SFL"), (3, -3)),
        (make_cylindrical_cards("CEA", PV2_1=1, CRPIX2=11 + np.degrees(np.sqrt(0.75)) / 0.05), (6, -1.5)),
    ],
)
def test_pixel_sides_are_signed_true_angles_at_the_centre(write_image, cards, sides):
    assert read_map(write_image(TQU[0], **cards)).grid.pixel_arcmin == pytest.approx(sides)


def test_file_list_requires_one_matching_plane_per_stokes_parameter(write_image):
    t = write_image(TQU[0], "t.fits")
    q = write_image(TQU[1] / 1e3, "q.fits.gz", BUNIT="mK")
    u = write_image(-TQU[2], "u.fits", POLCCONV="IAU")
    np.testing.assert_allclose(read_map([t, q, u]).array, TQU, rtol=1e-6)
    np.testing.assert_allclose(read_map((q, u)).array, TQU[1:], rtol=1e-6)
    for paths, expected_message in [
        ([], "got 0 files"),
        ([q, q], "listed twice"),
        ([q, write_image(TQU, "cube.fits")], "each file in a list must have one plane"),
        ([q, write_image(TQU[2, 1:], "small.fits")], "same shape"),
        ([q, write_image(TQU[2], "moved.fits", CRPIX1=17.5)], r"differ by up to 0\.5 pixels"),
        ([q, write_image(TQU[2], "galactic.fits", CTYPE1="GLON-ZEA", CTYPE2="GLAT-ZEA")], "same coordinates"),
        ([write_image(TQU[2], "first.fits", POLTYPE="U"), q], "labelled U, "),
        ([write_image(TQU[1], "cosmo.fits", POLCCONV="COSMO"), u], "COSMO and IAU"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_map(paths)


def test_require_same_sky_compares_positions_instead_of_header_values(write_image):
    first = read_map(write_image(TQU[0], **make_cylindrical_cards("CAR")))
    second = read_map(write_image(TQU[0], **make_cylindrical_cards("CAR", CRVAL1=359.2, CRPIX1=37.001)))
    require_same_sky(first, second, "map", "mask")
    require_same_sky(first, Map(TQU[0], first.grid.replace(wcs=None)), "map", "mask")
    with pytest.raises(InputError, match="map and mask must have the same pixels"):
        require_same_sky(first, Map(TQU[0], first.grid.replace(wcs=None, pixel_arcmin=3)), "map", "mask")


def test_compressed_extension_inherits_the_primary_keywords(write_hdus):
    image = fits.CompImageHDU(IAU_TQU, make_header(), compression_type="GZIP_2", quantize_level=0)
    np.testing.assert_allclose(read_map(write_hdus(image, BUNIT="mK", POLCCONV="IAU")).array, 1e3 * TQU)


def test_spt3g_maps_default_to_the_iau_convention(write_hdus):
    weights = fits.ImageHDU(TQU[0] ** 2, make_header(ISWEIGHT=True, WTYPE="TT"))
    np.testing.assert_allclose(read_map(write_hdus(*make_iau_hdus(), weights), unit="mK").array, 1e3 * TQU)
    np.testing.assert_array_equal(
        read_map(write_hdus(*make_iau_hdus(POLCCONV="COSMO")), unit="uK").array, IAU_TQU
    )


def test_ambiguous_hdu_list_is_rejected(write_hdus):
    weights = fits.ImageHDU(TQU[0] ** 2, make_header(ISWEIGHT=True, WTYPE="TT"))
    table = fits.BinTableHDU.from_columns([fits.Column("I_STOKES", "E", array=np.zeros(12))])
    healpix = fits.BinTableHDU(table.data, fits.Header({"NSIDE": 1}))
    for hdus, expected_message in [
        (make_iau_hdus(), "'Tcmb' does not specify a scale"),
        (make_iau_hdus(WEIGHTED=True), "lacks the weights TT, .*weighted=False"),
        ([*make_iau_hdus(WEIGHTED=None), weights], "lacks the weights TQ"),
        (make_iau_hdus(WEIGHTED="yes"), "WEIGHTED must be T or F"),
        (
            [*make_iau_hdus(UNITS="uK")[:2], make_iau_hdus(UNITS="uK", FLATPOL=True)[2]],
            "different values of FLATPOL",
        ),
        (make_iau_hdus(POLAR=True)[:1], "may be truncated"),
        (make_iau_hdus()[:2], "labelled T, Q"),
        ([weights], "only weights"),
        (
            [fits.ImageHDU(plane, make_header()) for plane in TQU],
            "do not identify the map; select it with layers=",
        ),
        ([table], "no image"),
        ([healpix], "HEALPix"),
    ]:
        with pytest.raises(InputError, match=rf"map\.fits.*{expected_message}"):
            read_map(write_hdus(*hdus))


@pytest.mark.parametrize(
    ("values", "cards", "expected_message"),
    [
        (TQU, {"BUNIT": "MJy/sr"}, "'MJy/sr' is not a CMB temperature"),
        (TQU, {"BUNIT": "uK_RJ"}, "is not a CMB temperature"),
        (TQU, {"CTYPE3": "STOKES"}, "STOKES axis and no POLCCONV"),
        (TQU, {"POLCCONV": "WMAP"}, "either COSMO or IAU; got WMAP"),
        (TQU[:2], {"CTYPE3": "STOKES", "CRPIX3": 1, "CRVAL3": 1}, "labelled T, Q"),
        (TQU, {"CTYPE3": "STOKES", "CRPIX3": 1, "CRVAL3": 2}, r"STOKES axis must .*; got \[2, 3, 4\]"),
        (TQU, {"CTYPE3": "FREQ"}, "Stokes parameters; got CTYPE3 = FREQ"),
        (TQU, {"CROTA2": 30}, "rotates the pixel grid by 30 degrees"),
        (TQU, dict.fromkeys(ZEA_CARDS), "no celestial WCS"),
        (TQU, {"CRVAL2": "-55"}, "CRVAL2 must be a number; got '-55'"),
        (TQU, NO_CDELT, "no pixel size"),
        (TQU, {"CTYPE1": "RA---XYZ", "CTYPE2": "DEC--XYZ"}, "WCS is invalid"),
        (TQU, {"CTYPE1": "DEC--ZEA", "CTYPE2": "RA---ZEA", "CRVAL2": 10}, "longitude must be FITS axis 1"),
        (TQU, {"CRPIX2": 9000}, "undefined or singular"),
        (TQU, make_cylindrical_cards("SFL", CRPIX1=300), "sheared"),
        (np.stack([TQU, TQU]), {}, "a map must have one plane"),
    ],
)
def test_invalid_or_ambiguous_image_header_is_rejected(write_image, values, cards, expected_message):
    with pytest.raises(InputError, match=rf"map\.fits.*{expected_message}"):
        read_map(write_image(values, **cards))


def test_layers_select_extensions_by_name_or_index(write_hdus):
    path = write_hdus(
        *(fits.ImageHDU(plane, make_header(), name) for name, plane in zip("ABC", TQU, strict=True))
    )
    np.testing.assert_array_equal(read_map(path, layers="b").array, TQU[1])
    np.testing.assert_array_equal(read_map(path, layers=[3, "A"]).array, TQU[[2, 0]])
    for layers, expected_message in [
        ("D", r"1 \(A\), 2 \(B\)"),
        ([1, "A"], "layers must be"),
        (0, "contains no image"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_map(path, layers=layers)


def test_unreadable_file_is_named_in_the_error(write_image, write_hdus, tmp_path):
    corrupt_files = {
        "empty.fits": b"",
        "page.fits": b"<html>Not found</html>",
        "truncated.fits": write_image(TQU).read_bytes()[:5000],
        "truncated.fits.gz": write_image(TQU, "complete.fits.gz").read_bytes()[:3000],
        "truncated_in_second_image_header.fits": write_hdus(*make_iau_hdus(UNITS="uK")).read_bytes()[:9000],
    }
    for name, content in corrupt_files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: is not a FITS file, or is truncated"):
            read_map(tmp_path / name)
    for path, expected_message in [
        (tmp_path / "absent.fits", "no such file"),
        (tmp_path, "a directory"),
        (7, "path must be a str"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_map(path)


def test_read_mask_ignores_unit_clips_rounding_errors_and_rejects_invalid_values(write_image):
    values = np.full(TQU[0].shape, 0.5)
    values[0, :3] = [np.nan, -1e-7, 1 + 1e-6]
    assert read_mask(write_image(values, BUNIT="K")).array[0, :4].tolist() == [0, 0, 1, 0.5]
    np.testing.assert_array_equal(read_mask(write_image((TQU[0] > 0).astype(np.uint8))).array, TQU[0] > 0)
    for invalid_values, expected_message in [
        (255 * values, r"must be in \[0, 1\]"),
        (0 * values, "zero everywhere"),
        (TQU, "3 planes"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_mask(write_image(invalid_values))


@pytest.mark.parametrize(
    ("names", "values", "position", "deviations"),
    [
        (
            ["Taurusfwhm10_Qmap", "Taurusfwhm10_Umap"],
            [-4.704538e-2, 6.793036e-2],
            (174.87796, -19.58786),
            [9.15749e-2, 6.65525e-2],
        ),
        (["ymv_full_proj0_crop512"], 1.196510e-6, (353.33348, -56.29583), 1.50881e-6),
        (["MM_lensed_071123"], [-87.80361, -2.533561, 1.596096], (340, 10), [100.658, 1.84142, 1.84137]),
    ],
)
def test_published_map_has_the_expected_values_and_wcs(shared, names, values, position, deviations):
    field = read_map([shared / "files" / f"{name}.fits" for name in names], unit="raw")
    np.testing.assert_allclose(field.array[..., 100, 200], values, rtol=1e-6)
    np.testing.assert_allclose(field.array.std(axis=(-2, -1), dtype=float), deviations, rtol=1e-5)
    np.testing.assert_allclose(field.grid.wcs.pixel_to_world_values(200, 100), position, atol=1e-5)


def test_published_mask_has_the_expected_area(shared):
    mask = read_mask(shared / "files" / "surveyMask.fits.gz")
    area = np.count_nonzero(mask.array) * mask.grid.pixel_area * np.degrees(1) ** 2
    assert area == pytest.approx(1002.19, abs=0.01)
