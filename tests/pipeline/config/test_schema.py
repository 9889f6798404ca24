"""The roles of configuration keys, and the inheritance between the tables of channels."""

import pytest

from fieldlens.pipeline.config.config_file import is_file_key
from fieldlens.pipeline.config.schema import Config

DATA = {
    "maps": "data.fits",
    "mask": "mask.fits",
    "layers": [1, 2],
    "beam": "beam.txt",
    "column": 2,
    "noise": 2.0,
    "ell_min": 200,
    "ell_max": 2000,
    "downgrade": 2,
}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("maps", True),
        ("sources", True),
        ("foreground.spectra", True),
        ("frequencies.90.temperature.noise_spectrum", True),
        ("unit", False),
        ("tracer.mask_layers", False),
    ],
)
def test_is_file_key_selects_keys_with_paths_in_every_table(key, expected):
    assert is_file_key(key) == expected


def test_temperature_table_inherits_all_keys_except_noise():
    config = Config.model_validate({"data": DATA, "temperature": {"depth": "depth.fits"}})
    assert config.temperature == config.data.model_copy(update={"noise": None, "depth": "depth.fits"})


def test_table_with_beam_and_maps_does_not_inherit_their_reader_options():
    temperature = {"maps": "t.fits", "beam": 1.0, "noise": 3.0}
    table = Config.model_validate({"data": DATA, "temperature": temperature}).temperature
    assert (table.column, table.layers, table.mask) == (None, None, "mask.fits")


def test_tracer_inherits_only_mask_and_global_keys():
    tracer = {"maps": "kappa.fits", "noise": 3.0, "ell_min": 50, "ell_max": 900}
    table = Config.model_validate({"data": DATA, "tracer": tracer}).tracer
    assert table.model_fields_set - tracer.keys() == {"mask", "downgrade", "beam", "unit"}
    assert (table.beam, table.unit) == (0, "raw")
