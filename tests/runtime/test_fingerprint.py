import numpy as np
import pytest

from fieldlens.errors import InputError
from fieldlens.runtime.fingerprint import Tolerance, find_changed_keys, verify_fingerprint

TOLERANCES = {"spectra": Tolerance(1e-3)}


@pytest.mark.parametrize(
    ("spectra", "expected"),
    [([1.0005, np.nan], []), ([1.002, np.nan], ["spectra"]), ([1.0], ["spectra"]), (None, ["spectra"])],
)
def test_find_changed_keys_compares_arrays_by_shape_and_tolerance(spectra, expected):
    assert (
        find_changed_keys({"spectra": np.array([1.0, np.nan])}, {"spectra": spectra}, TOLERANCES) == expected
    )


def test_verify_fingerprint_names_every_changed_key_and_no_other():
    stored = {"seed": 1, "chains": 2, "spectra": [1.0], "thin": 5}
    current = {"seed": 3, "chains": 2, "spectra": [2.0]}
    with pytest.raises(InputError) as raised:
        verify_fingerprint(
            stored, current, "run", tolerances=TOLERANCES, descriptions={"spectra": "the maps"}
        )
    assert str(raised.value).startswith(
        "run differs in seed (stored 1, requested 3), the maps, thin (stored 5, requested the default);"
    )
