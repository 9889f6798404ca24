"""Window functions of an ideal estimate, in which each amplitude responds only to its own band."""

from types import SimpleNamespace

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.muse.window_functions import compute_window_functions

EDGES = np.array([400, 900, 1500])


@pytest.fixture
def survey():
    grid = fl.Grid(24, 4.0)
    mask = fl.Map(np.ones(grid.shape), grid)
    spectra = fl.fiducial_spectra()
    return fl.Survey(mask, fl.gaussian_beam(1.0), 3.0, 200, 1800, spectra, bandpowers={"EE": EDGES})


@pytest.fixture
def estimate(survey):
    """The attributes of a ``MuseEstimate`` of A_phi and A_EE."""
    responses = {}
    for name in survey.signal_prior.spectrum_names:
        responses[f"window_{name}"] = np.zeros((3, len(survey.signal_prior.get_window_edges(name)) - 1))
    band_indices = np.digitize(survey.signal_prior.get_window_edges("EE")[:-1], EDGES)
    for index in (1, 2):
        responses["window_EE"][index] = (band_indices == index) / np.count_nonzero(band_indices == index)
    return SimpleNamespace(
        names=["A_phi", "A_EE[0]", "A_EE[1]"],
        point={"A_phi": 1.0, "A_EE": np.array([1.2, 0.8])},
        mean={"A_phi": 1.0, "A_EE": np.array([1.25, 0.9])},
        sd={"A_phi": 1.0, "A_EE": np.array([2.0, 3.0])},
        covariance=np.diag([1.0, 4.0, 9.0]),
        responses=responses,
    )


def test_windows_predict_amplitudes_of_rescaled_spectrum(survey, estimate):
    result = compute_window_functions(survey, estimate)
    assert list(result.windows) == ["EE"]
    window = result.windows["EE"]
    ell = np.arange(len(window))
    spectrum = survey.spectra["EE"](ell)
    predicted = result.offsets + (spectrum * np.where(ell < EDGES[1], 2.0, 0.5)) @ window
    np.testing.assert_allclose(predicted, [2.0, 0.5], rtol=1e-4)
    np.testing.assert_array_equal(result.amplitudes, [1.25, 0.9])
    np.testing.assert_array_equal(result.covariance, np.diag(result.sd**2))
    first_band = slice(EDGES[0], EDGES[1])
    expected_theory = np.average(spectrum[first_band], weights=2 * ell[first_band] + 1)
    assert result.theory[0] == pytest.approx(expected_theory, rel=1e-4)


def test_estimate_without_window_responses_is_rejected(survey, estimate):
    estimate.responses.clear()
    with pytest.raises(fl.InputError, match="windows=True"):
        compute_window_functions(survey, estimate)
