"""The correction of the bandpowers for leakage from below their first edge."""

import fieldlens as fl
from fieldlens.inference.quadratic.estimator import CURL, LENSING
from fieldlens.inference.quadratic.masked_estimator import MaskedEstimator
from tests.inference.quadratic.test_driver import build_survey


def test_lensing_bandpowers_cancel_leakage_from_below_first_edge():
    survey = build_survey()
    mask = survey.primary_channel.mask.array
    bins = MaskedEstimator(survey, survey.resolve_values(), "pol", [300, 420, 600]).bins
    # Patches are cut from wider maps, so that they are not periodic.
    wide_grid = survey.grid.replace(shape=(168, 192))
    phi = fl.covariance(wide_grid, PP=lambda ell: survey.spectra["PP"](ell) * (ell < 300)).sample(0, (200,))
    kappa = fl.Map(fl.kappa(phi).to(fl.Map).array[:, :56, :64] * mask**2, survey.grid)
    spectra = bins.compute_spectrum(bins.extract_modes(kappa)[:, None])
    relative_leakage = spectra.mean(axis=0) / bins.theory / (mask**4).mean()
    # The bins of the curl have no correction, so they show the leakage that was subtracted.
    uncorrected = relative_leakage[CURL, 0]
    assert uncorrected > 0.12
    assert abs(relative_leakage[LENSING, 0]) < 0.25 * uncorrected
