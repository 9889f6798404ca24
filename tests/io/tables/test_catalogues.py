import bz2
import gzip

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import fieldlens as fl


@pytest.fixture
def read_text_catalogue(tmp_path):
    def read(text):
        (tmp_path / "sources.csv").write_text(text, encoding="utf-8")
        return fl.read_catalogue(tmp_path / "sources.csv")

    return read


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ('Radius ["]', 180),
        ('"radius ("")"', 180),
        ("radius ('')", 180),
        ("radius\N{DOUBLE PRIME}", 180),
        ("radius (')", 3),
        ("'radius'", 3),
        ("mask radius [\N{DEGREE SIGN}]", 0.05),
        ("radius (arc seconds)", 180),
        ("radius in degrees", 0.05),
        ("radius_arcminutes", 3),
        ("radius_mas", 180_000),
        ("radius_rad", np.radians(0.05)),
    ],
)
def test_radius_is_converted_from_the_unit_in_its_name(read_text_catalogue, name, value):
    catalogue = read_text_catalogue(f"RA (\N{DEGREE SIGN}),Dec,{name}\n10,-20,{value}\n11,-21,{value}\n")
    np.testing.assert_allclose(catalogue, [[10, 11], [-20, -21], [3, 3]])


def test_position_in_hours_is_converted_unless_degrees_are_present(read_text_catalogue):
    assert read_text_catalogue("RA (hours) Dec [rad]\n2 0\n").ra_deg == pytest.approx([30])
    assert read_text_catalogue("RA_hours,RA,Dec\n2,31,0\n").ra_deg == [31]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("ra,dec,radius (pixels)\n1,2,3\n", "column for radius, in a unit of angle"),
        ("id,ra,dec\nx,1,2\n#7,3,4\n", "line 3: .* could be a source or a comment"),
        ('id,ra,dec\nx,1,2\n"y,3,4\nz,5,6\n', "line 3: an unpaired double quote"),
        ('id,ra,dec\n"x,1,2\ny,3,4\nz",5,6\n', "line 2: an unpaired double quote"),
        ('ra,dec,note\n1,2,"x\n3,4,y\n', "line 2: an unpaired double quote"),
    ],
)
def test_ambiguous_catalogue_is_rejected(read_text_catalogue, text, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        read_text_catalogue(text)


@pytest.mark.parametrize(
    "text",
    [
        'id,ra,dec\n"#1",1,2\n# skipped,7,8\n#END\nb,3,4\n',
        'ra|dec|"note\ndeg|deg|\n1|2|x\n3|4|y\n',
        "ra dec radius\n1 2 5\n#7 8 5\n3 4 5\n",
        'ra,dec,note\n1,2,"two\nlines"\n3,4,5" wide\n',
    ],
)
def test_comments_and_quoted_cells_keep_every_source(read_text_catalogue, text):
    assert list(read_text_catalogue(text).ra_deg) == [1, 3]


def test_column_name_that_contradicts_its_unit_is_rejected(tmp_path):
    table = Table({"RA": [1.0], "DEC": [2.0], "RADIUS_DEG": [3.0]}, units={"RADIUS_DEG": "arcsec"})
    table.write(tmp_path / "sources.fits")
    with pytest.raises(fl.InputError, match="RADIUS_DEG contradicts its unit"):
        fl.read_catalogue(tmp_path / "sources.fits")


def test_gzipped_catalogue_is_limited_by_its_header_before_decompression(tmp_path):
    header = fits.table_to_hdu(Table({"RA": [1.0], "DEC": [2.0]})).header
    header["NAXIS2"] = 10**8
    content = fits.PrimaryHDU().header.tostring() + header.tostring()
    (tmp_path / "sources.fits.gz").write_bytes(gzip.compress(content.encode()))
    with pytest.raises(fl.InputError, match="uncompressed size is at least 1600 MB; the limit is 500 MB"):
        fl.read_catalogue(tmp_path / "sources.fits.gz")


def test_bzip2_catalogue_is_limited_by_its_uncompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr("fieldlens.io.tables.catalogues.MAX_CATALOGUE_MB", 0.1)
    Table({"RA": np.ones(10_000), "DEC": np.ones(10_000)}).write(tmp_path / "sources.fits")
    (tmp_path / "sources.fits.bz2").write_bytes(bz2.compress((tmp_path / "sources.fits").read_bytes()))
    with pytest.raises(fl.InputError, match="uncompressed size"):
        fl.read_catalogue(tmp_path / "sources.fits.bz2")


@pytest.mark.parametrize(
    "text",
    [
        "ra,dec,radius\n10.5,-3.25,6\n350,40,3\n",
        "\ufeffBright sources\r\n\r\nName;RA (deg);Dec (deg);Radius [arcsec]\r\n"
        "A 1;10,5;-3,25;360\r\n;;;\r\nB;350;40;180\r\n",
        "#RESOURCE\nRAJ2000|DEJ2000|Radius|ID\ndeg|deg|arcsec|\n---|---|--|--\n10.5|-3.25|360|a\n350|40|180|b\n",
        "# DEJ2000  RAJ2000  radius_deg\n-3.25\t10.5\t0.1\n\n40  350  0.05\n",
        '"name"\t"RADeg"\t"decDeg"\t"mask_radius"\n"a, b"\t10.5\t-3.25\t6\nc\t350\t40\t3\n',
    ],
)
def test_text_formats_give_the_same_catalogue(text, tmp_path):
    (tmp_path / "sources.csv").write_bytes(text.encode())
    np.testing.assert_allclose(
        fl.read_catalogue(tmp_path / "sources.csv"), [[10.5, 350], [-3.25, 40], [6, 3]]
    )


def test_fits_catalogue_is_converted_from_its_column_units(tmp_path):
    Table({"RA": [np.pi], "DEC": [-1.0]}, units={"RA": "rad", "DEC": "deg"}).write(tmp_path / "sources.fits")
    assert fl.read_catalogue(tmp_path / "sources.fits") == (pytest.approx([180]), pytest.approx([-1]), None)


def test_published_catalogue_has_the_expected_positions(shared):
    ra, dec, _ = fl.read_catalogue(shared / "files" / "E-D56Clusters.fits")
    assert (len(ra), ra[0], dec[0]) == pytest.approx((182, 0.36334, -3.10161), abs=1e-5)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("1,2\n3,4\n", "no header"),
        ("ra,dec\n23:30:00,-55:00:00\n", "decimal degrees"),
        ("ra,dec\n1,2\n3,\n", "missing in row 2"),
    ],
)
def test_malformed_catalogue_is_rejected(text, expected_message, tmp_path):
    (tmp_path / "sources.csv").write_text(text)
    with pytest.raises(fl.InputError, match=expected_message):
        fl.read_catalogue(tmp_path / "sources.csv")


def test_unicode_minus_is_parsed_and_out_of_range_dec_is_rejected(tmp_path):
    path = tmp_path / "sources.csv"
    path.write_text("ra,dec\n10,\N{MINUS SIGN}50\n", encoding="utf-8")
    assert fl.read_catalogue(path).dec_deg == [-50]
    path.write_text("name,ra,dec\nA,10,-50\nB,20,-60\nTotal,30,-110\n")
    with pytest.raises(fl.InputError, match=r"dec in row 3 must be in \[-90, 90\] degrees; got -110"):
        fl.read_catalogue(path)
