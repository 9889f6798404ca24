import tomllib

import healpy
import numpy as np
from astropy.io import fits

import fieldlens as fl
from fieldlens import pipeline
from fieldlens.cli import main


def test_init_writes_the_header_values_and_marks_the_missing_settings(survey_files):
    map_path = survey_files.directory / 'odd "name".fits'
    config = survey_files.directory / "new.toml"
    fl.write_map(map_path, survey_files.data, "mK", BMAJ=1 / 60)
    assert main(["init", str(map_path), "--out", str(config)]) == 0
    text = config.read_text()
    assert tomllib.loads(text)["data"] == {"maps": map_path.name, "beam": 1, "ell_min": 300, "ell_max": 1836}
    assert "46 x 53 pixels of 5 x 5 arcmin, centred at (20.00, -55.00)" in text
    assert "The header says mK" in text
    assert main(["init", str(map_path), "--out", str(config)]) == 2
    assert config.read_text() == text
    config.write_text(text.replace("# mask =", "mask =").replace("# noise = 5.8", "noise = 2.0"))
    assert pipeline.run_check(config) == []


def test_init_marks_the_unit_if_the_header_is_ambiguous(survey_files):
    map_path = survey_files.directory / "data.fits"
    fits.setval(map_path, "BUNIT", value="Tcmb")
    text = pipeline.run_init([map_path], survey_files.directory / "new.toml").read_text()
    assert '# unit = "uK"  # GIVE' in text
    assert "unit" not in tomllib.loads(text)["data"]


def test_init_escapes_toml_in_headers_and_file_names(survey_files):
    map_path = survey_files.directory / 'a"\nnoise = 1\n#.fits'
    fl.write_map(map_path, survey_files.data)
    fits.setval(map_path, "BUNIT", value='<b>" noise = 2')
    text = pipeline.run_init([map_path], survey_files.directory / "new.toml").read_text()
    assert tomllib.loads(text)["data"] == {"maps": map_path.name, "ell_min": 300, "ell_max": 3000}


def test_init_marks_the_patch_for_a_healpix_map(tmp_path):
    healpy.write_map(tmp_path / "sky.fits", np.ones((3, 12), np.float32), coord="G", dtype=np.float32)
    text = pipeline.run_init([tmp_path / "sky.fits"], tmp_path / "new.toml").read_text()
    assert "# patch = {centre_deg" in text
