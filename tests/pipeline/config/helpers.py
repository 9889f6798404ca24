"""Helpers for tests that edit and load the configuration of the ``survey_files`` fixture."""

import fieldlens as fl
from fieldlens.pipeline import load_analysis


def append_config(survey_files, text):
    """Append ``text`` to the table [data], and return the path of the configuration."""
    survey_files.edit_config("ell_max = 2000\n", f"ell_max = 2000\n{text}\n")
    return survey_files.directory / "analysis.toml"


def load_survey_analysis(survey_files):
    return load_analysis(survey_files.directory / "analysis.toml")


def load_data_pixels(survey_files):
    """Return Q and U of the posterior's data: masked, with the noise fill, on the working grid."""
    return load_survey_analysis(survey_files).posterior.known_values["d"].to(fl.QUMap).array


def assert_sample_rejects(survey_files, *expected_phrases, options=()):
    """Require that ``fieldlens sample`` fails with a one-line message, and creates no output directory."""
    status, output, message = survey_files.run_command("sample", *options)
    assert (status, output, len(message.splitlines())) == (2, "", 1)
    for phrase in expected_phrases:
        assert phrase in message
    assert not (survey_files.directory / "out").exists()
