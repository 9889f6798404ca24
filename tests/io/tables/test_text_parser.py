import contextlib

import numpy as np
import pytest

from fieldlens.errors import InputError
from fieldlens.io.tables.spectra import read_noise_spectrum
from fieldlens.io.tables.text_parser import MAX_TABLE_MB, read_table

TABLE_FORMATS = {
    "clean": "# l TT EE\n2 1.5 -0.25\n3 2.5 1e-100\n",
    "header without hash": "L TT EE\n2 1.5 -0.25\n3 2.5 1e-100",
    "windows": "\ufeffl,TT,EE\r\n2,1.5,-0.25\r\n3,2.5,1e-100\r\n",
    "old mac": "l\tTT\tEE\r2\t1.5\t-0.25\r3\t2.5\t1e-100\r",
    "decimal commas": "l;TT;EE\n2;1,5;-0,25\n3;2,5;1,0E-100\n",
    "decimal commas with tabs": "l\tTT\tEE\n2\t1,5\t-0,25\n3\t2,5\t1E-100\n",
    "quoted": '"l","TT","EE"\n"2","1,5","-0,25"\n"3","2,5","1e-100"\n',
    "spreadsheet": "My best fit,,,\n,,,\n,l,TT,EE,\n,2,1.5,-0.25,\n,,,\n,3,2.5,1e-100,\n",
    "title": "2018 best fit\n\nl, TT [uK^2], EE (uK^2)\n-----\n2, 1.5, \u22120.25\n3, +2.5, 1e-100\n",
    "units row": "l TT EE\nl uK2 uK2\n2 1.5 -0.25\n3 2.5 1e-100\n",
    "fortran": " # 1:l 2:TT 3:EE\n 0.2D+01 0.15d1 -.25D0\n 3. 2.5 0.1-099\n",
    "text columns": "run l TT kind EE\nbest 2 1.5 a -0.25\nbest 3 2.5 b 1e-100\n",
    "sparse notes": "name,l,TT,EE,note\n,2,1.5,-0.25\nb,3,2.5,1e-100,odd one\n",
    "punctuated text": "name,l,TT,EE\na &amp; b,2,1.5,-0.25\nc,3,2.5,1e-100\n",
    "words between tabs": "l\tnote\tTT\tEE\n2\ttwo words\t1.5\t-0.25\n3\tone\t2.5\t1e-100\n",
    "unsorted, with comments": "# l TT EE\n# made last week\n3 2.5 1e-100 # odd\n\n# more\n2 1.5 -0.25\n",
}


@pytest.mark.parametrize("text", TABLE_FORMATS.values(), ids=TABLE_FORMATS)
def test_every_format_gives_the_same_table(tmp_path, text):
    path = tmp_path / "table.txt"
    path.write_bytes(text.encode())
    table = read_table(path).sort_by_multipole()
    assert table.names == ("l", "tt", "ee")
    assert table.rows.tolist() == [[2, 1.5, -0.25], [3, 2.5, 1e-100]]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"2 1 1\n3 1\n4 1 1\n", "line 2: has 2 values where other rows have 3"),
        (b"2 1.O 1\n3 1 1\n4 1 1\n", "line 1: '1.O' is not a finite number"),
        (b"2 1\n3 nan\n", "line 2: 'nan' is not a finite number"),
        (b"2 1\n3 1e999\n", "line 2: '1e999' is not a finite number"),
        (b"2,#DIV/0!\n3,1\n4,1\n", "line 1: '#DIV/0!' is not a finite number"),
        (b"0,\n1,1\n2,1\n", "line 1: a value is missing"),
        (b"nan,1\n1,1\n2,1\n", "line 1: 'nan' is not a finite number"),
        (b"a b 0 1\nc 1 1\nd 2 1\n", "line 1: .* resembles a row"),
        (b",1,1\n1,1,1\n2,1,1\n", "line 1: a value is missing"),
        (b"2 1 nan\n3 1 nan\n", "line 1: 'nan' is not a finite number"),
        (b"2 1\n3 1 5\n4 1\n", "line 2: has 3 values where other rows have 2"),
        (b"2,1,1\n3,,1\n", "line 2: a value is missing"),
        (b"999;0.5\n1,000;0.4\n", "line 2: the comma in '1,000' is ambiguous"),
        (b"2;1,234\n3;1,235\n", "line 1: the comma in '1,234' is ambiguous"),
        (b"2 1\n3 1\n2 5\n", "line 3: l = 2 is also on line 1"),
        (b"-2 1\n3 1\n", "line 1: l must be in .*; got -2"),
        (b"", "expected a UTF-8 text table"),
        ("2 1\n3 1\n".encode("utf-16"), "expected a UTF-8 text table"),
        (bytes(range(256)) * 9, "expected a UTF-8 text table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parse_error_names_the_file_line_and_cause(tmp_path, content, expected_message):
    path = tmp_path / "table.txt"
    path.write_bytes(content)
    with pytest.raises(InputError, match=rf"table\.txt.*{expected_message}"):
        read_table(path).sort_by_multipole()


def test_missing_file_directory_and_oversized_file_are_rejected(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as stream:
        stream.truncate(MAX_TABLE_MB * 10**6 + 1)
    for name, expected_message in [
        ("absent.txt", "no such file"),
        (".", "a directory"),
        ("huge.txt", "larger than"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("l,N\n1OO,3\n900,2\n1100,1", "line 2: .* resembles a row"),
        ("l,N\n100,3\n#N/A,2\n1100,1\n1300,1", "line 3: '#N/A' is not"),
        ("O 3\n900 2\n1100 1", "line 1: .* resembles a row"),
        ("l;N\n100;3\n900;2\n1.000;1", "line 3: 900 is followed by 1.000"),
    ],
)
def test_typo_in_a_multipole_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "noise.csv").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_noise_spectrum(tmp_path / "noise.csv")


def test_noise_spectrum_accepts_multipoles_in_the_second_column(tmp_path):
    (tmp_path / "noise.csv").write_text("N_l,ell\n2,900\n3,100\n")
    assert np.array(read_noise_spectrum(tmp_path / "noise.csv")).tolist() == [[100, 900], [3, 2]]


def test_comments_and_titles_that_resemble_invalid_values_are_skipped(tmp_path):
    (tmp_path / "noise.txt").write_text("#NOTE! raw\nSPT-3G 2018\n100 3\n#TODO? check\n900 2\n#END!\n")
    assert np.array(read_noise_spectrum(tmp_path / "noise.txt")).tolist() == [[100, 900], [3, 2]]


@pytest.mark.parametrize("separator", " ,;\t")
@pytest.mark.parametrize("header", ["", "l TT EE\n"])
@pytest.mark.parametrize("character", "x?_\0")
def test_inserted_character_is_rejected_or_leaves_the_values_unchanged(
    tmp_path, separator, header, character
):
    rows = "10 5.5 1e-3\n200 4 2e-3\n300 3 3e-3\n400 2 4e-3\n"
    path = tmp_path / "table.txt"
    for offset in range(len(rows)):
        path.write_text((header + rows[:offset] + character + rows[offset:]).replace(" ", separator))
        with contextlib.suppress(InputError):
            assert read_table(path).rows.tolist() == np.loadtxt(rows.splitlines()).tolist(), offset
