"""A corrupt file either raises a one-line InputError or gives the same values as the intact file."""

import gzip

import healpy
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from hypothesis import assume, given
from hypothesis import strategies as st

import fieldlens as fl
from fieldlens.io import Patch
from tests.io.spherical_sky import CENTRE, make_spt3g_hdus, make_wcs, make_weight_matrices

TQU = np.random.default_rng(0).standard_normal((3, 12, 14)).astype(np.float32)
WCS = make_wcs("CAR", (12, 14), 1.0)
ELL = np.arange(2.0, 3000, 100)


def write_cube(path):
    header = WCS.to_header()
    header.update(BUNIT="mK", POLCCONV="IAU")
    fits.writeto(path, TQU, header)


def write_spt3g(path, hdu_class=fits.ImageHDU):
    make_spt3g_hdus(
        TQU, WCS, make_weight_matrices((12, 14)), hdu_class, flattened=True, POLCCONV="IAU"
    ).writeto(path)


def write_healpix(path):
    values = np.random.default_rng(0).standard_normal((3, 12 * 16**2))
    healpy.write_map(path, values, coord="G", dtype=np.float32, column_units="mK")


def write_spectra(path):
    columns = [fl.fiducial_spectra(lensed=True)[name](ELL) for name in ("TT", "EE", "BB", "TE")]
    np.savetxt(path, np.column_stack([ELL, *columns]), "%.5e", header="l TT EE BB TE")


def read_map_values(path, **options):
    """Return the pixel values, the pixel sides and the position of the first pixel as one list."""
    field = fl.read_map(path, **options)
    return [*field.array.ravel(), *field.grid.pixel_arcmin, *field.grid.wcs.pixel_to_world_values(0, 0)]


FITS_FORMATS = {
    "cube": (write_cube, read_map_values),
    "cut": (write_cube, lambda path: read_map_values(path, patch=Patch(CENTRE, 4))),
    "resampled": (write_cube, lambda path: read_map_values(path, patch=Patch(CENTRE, 4, 80))),
    "stack": (write_cube, lambda path: fl.read_stack(path).array),
    "spt3g": (write_spt3g, lambda path: read_map_values(path, unit="mK")),
    "tiles": (
        lambda path: write_spt3g(path, fits.CompImageHDU),
        lambda path: read_map_values(path, unit="mK"),
    ),
    "healpix": (write_healpix, lambda path: read_map_values(path, patch=Patch(CENTRE, 30, 300))),
    "catalogue": (Table({"RA": TQU[0, 0], "DEC": TQU[1, 0]}).write, lambda path: fl.read_catalogue(path)[:2]),
}
TEXT_FORMATS = {
    "spectra": (write_spectra, lambda path: fl.read_spectra(path)["EE"](ELL)),
    "beam": (
        lambda path: np.savetxt(path, np.column_stack([ELL, np.exp(-((ELL / 2000) ** 2))]), "%g", ","),
        lambda path: fl.read_beam(path)(ELL),
    ),
    "profile": (
        lambda path: np.savetxt(path, np.column_stack([ELL / 3e4, np.exp(-((ELL / 900) ** 2))]), "%.4g"),
        lambda path: fl.read_beam(path)(ELL),
    ),
    "sources": (
        lambda path: path.write_text("name,ra,dec,radius [arcsec]\nA,10.5,-3.25,60\nB,350,40,30\n"),
        lambda path: fl.read_catalogue(path)[:2],
    ),
}


class SampleFile:
    """A valid file, its reader, and the values that the reader returns for it."""

    def __init__(self, path, write, read):
        write(path)
        self.path = path
        self.content = path.read_bytes()
        self._read = read
        self._expected = read(path)

    def read_content(self, content):
        """Return the values that are read from ``content``, or None if an error names the file."""
        self.path.write_bytes(content)
        try:
            return self._read(self.path)
        except fl.InputError as error:
            message = str(error)
        assert self.path.name in message
        assert "\n" not in message
        return None

    def assert_rejected_or_unchanged(self, content):
        values = self.read_content(content)
        if values is not None:
            np.testing.assert_allclose(values, self._expected, atol=1e-3)

    def find_card_offsets(self):
        """Return the offset of each header card that has a value."""
        offsets = range(0, len(self.content), 80)
        return [offset for offset in offsets if self.content[offset + 8 : offset + 10] == b"= "]

    def replace_card_value(self, card_offset, value):
        return self.content[: card_offset + 10] + value.ljust(70) + self.content[card_offset + 80 :]


@pytest.fixture(scope="module", params=FITS_FORMATS)
def fits_file(request, tmp_path_factory):
    write, read = FITS_FORMATS[request.param]
    return SampleFile(tmp_path_factory.mktemp("corrupt") / "sample.fits", write, read)


@pytest.fixture(scope="module", params=TEXT_FORMATS)
def text_file(request, tmp_path_factory):
    write, read = TEXT_FORMATS[request.param]
    return SampleFile(tmp_path_factory.mktemp("corrupt") / "sample.txt", write, read)


def replace_random_bytes(data, content, replacements):
    offset = data.draw(st.integers(0, len(content) - 1))
    replacement = data.draw(replacements)
    removed_count = data.draw(st.integers(0, 4))
    return content[:offset] + replacement + content[offset + removed_count :]


@given(data=st.data())
def test_truncated_fits_file_is_rejected_or_unchanged(fits_file, data):
    content = data.draw(st.sampled_from([fits_file.content, gzip.compress(fits_file.content, mtime=0)]))
    lengths = st.integers(0, len(content)) | st.sampled_from(range(0, len(content), 2880))
    fits_file.assert_rejected_or_unchanged(content[: data.draw(lengths)])


@given(data=st.data())
def test_corrupt_gzip_stream_is_rejected_or_unchanged(fits_file, data):
    content = gzip.compress(fits_file.content, mtime=0)
    fits_file.assert_rejected_or_unchanged(replace_random_bytes(data, content, st.binary(max_size=4)))


@given(data=st.data())
def test_fits_file_with_deleted_or_inserted_bytes_is_rejected_or_unchanged(fits_file, data):
    offset = data.draw(st.integers(0, len(fits_file.content) - 9))
    count = data.draw(st.integers(1, 8))
    suffix = fits_file.content[offset:]
    corrupt_suffix = data.draw(st.sampled_from([suffix[count:], b"\r" * count + suffix]))
    fits_file.assert_rejected_or_unchanged(fits_file.content[:offset] + corrupt_suffix)


@given(data=st.data())
def test_header_with_malformed_value_is_rejected_or_unchanged(fits_file, data):
    offset = data.draw(st.sampled_from(fits_file.find_card_offsets()))
    assume(not fits_file.content.startswith(b"TTYPE", offset))  # any string is a valid column name
    value = data.draw(st.sampled_from([b"'junk'", b"1.2.3", b"'open", b"\xff\xfe", b"(1, 2)"]))
    fits_file.assert_rejected_or_unchanged(fits_file.replace_card_value(offset, value))


@given(data=st.data())
def test_header_with_changed_number_is_rejected_or_gives_values(fits_file, data):
    offset = data.draw(st.sampled_from(fits_file.find_card_offsets()))
    value = data.draw(
        st.sampled_from([b"0", b"-1", b"1", b"7", b"99999999999", b"1E300", b"1E-300", b"F", b""])
    )
    values = fits_file.read_content(fits_file.replace_card_value(offset, value.rjust(20)))
    assert values is None or np.size(values)


@given(data=st.data())
def test_corrupt_text_table_is_rejected_or_gives_finite_values(text_file, data):
    tokens = st.sampled_from([b",", b";", b"\n", b" ", b"\t", b'"', b"#", b"-", b"e300", b"nan", b"\0", b"x"])
    content = replace_random_bytes(data, text_file.content, tokens | st.binary(max_size=4))
    length = data.draw(st.sampled_from([None, len(content) // 2]))
    values = text_file.read_content(content[:length])
    assert values is None or np.isfinite(values).all()


@pytest.mark.parametrize("keyword", [b"NAXIS   ", b"TFIELDS "])
def test_excessive_count_in_header_is_rejected_before_parsing(tmp_path, keyword):
    write, read = FITS_FORMATS["healpix"]
    sample_file = SampleFile(tmp_path / "sample.fits", write, read)
    content = sample_file.replace_card_value(sample_file.content.rindex(keyword), b"99999999999".rjust(20))
    assert sample_file.read_content(content) is None
