import pickle

import numpy as np
import pytest

from fieldlens.errors import InputError
from fieldlens.theory import Beam, gaussian_beam


def test_beam_is_constant_before_its_table_and_zero_beyond_it():
    beam = pickle.loads(pickle.dumps(Beam([2, 4, 6], [1, 0.5, 0.25], [[0, 0.02, 0.04]])))
    assert beam([-0.5, 3, 6, 7]).tolist() == [1, 0.75, 0.25, 0]
    assert beam.error_modes[0](3) == 0.01
    assert beam.ell_max == 6


def test_gaussian_beam_matches_closed_form():
    beam = pickle.loads(pickle.dumps(gaussian_beam(5)))
    ell = np.arange(3001)
    sigma = np.radians(5 / 60) / 2.354820045
    np.testing.assert_allclose(beam(ell), np.exp(-ell * (ell + 1) * sigma**2 / 2))
    assert (beam.ell_max, beam.error_modes) == (np.inf, ())
    assert gaussian_beam(0)(5000) == 1


@pytest.mark.parametrize("fwhm", [-1, np.nan, np.inf, "1.2", None, True])
def test_gaussian_beam_rejects_invalid_fwhm(fwhm):
    with pytest.raises(InputError, match="FWHM"):
        gaussian_beam(fwhm)
