import pickle

import numpy as np
import pytest

from fieldlens.errors import InputError
from fieldlens.theory import Spectra, Spectrum


def test_spectrum_interpolates_any_shape_and_is_zero_outside_its_table():
    spectrum = Spectrum([2, 3, 10], [4.0, 2.0, 9.0])
    assert spectrum(2.5) == 3
    np.testing.assert_allclose(spectrum([[-0.5, 1.9], [4, 10], [10.1, 1e9]]), [[0, 0], [3, 9], [0, 0]])


def test_spectrum_drops_monopole_and_dipole():
    spectrum = Spectrum([0, 1, 2, 3], [7, 7, 1, 1])
    assert spectrum([0, 1, 1.5, 2]).tolist() == [0, 0, 0, 1]
    assert spectrum.ell_min == 2


def test_spectrum_ell_max_ignores_zero_padding_unless_all_values_are_zero():
    assert Spectrum([2, 3, 4, 5], [1, 1, 0, 0]).ell_max == 3
    assert Spectrum([2, 3, 4, 5], [0, 0, 0, 0]).ell_max == 5


def test_spectra_are_immutable_before_and_after_pickling():
    values = np.array([1.0, 2.0])
    original = Spectra({"EE": Spectrum([2, 3], values)}, lensed=True)
    values[:] = 0
    for spectra in (original, pickle.loads(pickle.dumps(original))):
        assert spectra.lensed
        assert spectra["EE"](3) == 2
        with pytest.raises(ValueError, match="read-only"):
            spectra["EE"].values[0] = 5
        with pytest.raises(AttributeError, match="immutable"):
            spectra["EE"].ell_max = 9


@pytest.mark.parametrize(
    ("ell", "values", "expected_message"),
    [
        ([2, 3], [1], "vectors of equal length"),
        ([3, 2], [1, 1], "strictly increasing"),
        ([2, 3], [1, np.nan], "NaN"),
        ([0, 1], [1, 1], "beyond l = 2"),
        ([2, 3], ["a", "b"], "numbers"),
    ],
)
def test_spectrum_rejects_invalid_table(ell, values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Spectrum(ell, values)


def test_spectra_error_for_missing_name_lists_available_names():
    spectra = Spectra({"EE": Spectrum([2, 3], [1, 1])}, source="cl.dat")
    assert "PP" not in spectra
    assert spectra.get("PP") is None
    assert repr(spectra) == "<Spectra from cl.dat, unlensed: EE to l = 3>"
    with pytest.raises(InputError, match=r"^cl\.dat: there is no PP spectrum, only EE"):
        spectra["PP"]
