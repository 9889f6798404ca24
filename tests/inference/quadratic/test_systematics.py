"""The correction of maps for leakage, and for shifted values of the instrument's parameters."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.quadratic.systematics import build_systematic_variants, subtract_leakage
from tests.instrument.test_systematics import PARAMETER_VALUES, build_survey
from tests.surveys import flatten_pixels


def test_systematic_variants_correct_one_sigma_shift_of_each_parameter(rng):
    survey = build_survey((24, 27))
    grid = survey.grid
    survey = survey.replace(mask=fl.Map(np.ones(grid.shape), grid), noise=5.0)
    polarization = fl.Space(grid, 2).white_noise(rng)
    temperature = 30 * fl.Space(grid).white_noise(rng)

    def simulate_maps(**changes):
        signal = survey.signal(polarization, survey.resolve_values(PARAMETER_VALUES | changes), temperature)
        return fl.TQUMap(np.concatenate([temperature.planes, signal.to(fl.QUMap).planes]), grid)

    expected = flatten_pixels(subtract_leakage(survey, simulate_maps(), PARAMETER_VALUES)["d"])
    without_leakage = flatten_pixels(survey.masked(simulate_maps(eps_Q=0, eps_U=0)))
    np.testing.assert_allclose(expected, without_leakage, atol=1e-9)
    for name, error, entry_name, shifted_value in [
        ("P_cal", 0.1, "P_cal", 1.2),
        ("psi_pol_deg", 1.0, "psi_pol_deg", 3.0),
        ("eps_U", 0.02, "eps_U", 0.01),
        ("beta", [1.0, 3.0], "beta[1]", [1.0, 1.0]),
    ]:
        maps = simulate_maps(**{name: shifted_value})
        variants = build_systematic_variants(survey, maps, PARAMETER_VALUES, {name: error})
        np.testing.assert_allclose(
            flatten_pixels(variants[entry_name]["d"]), expected, atol=1e-7, err_msg=name
        )


def test_leakage_subtraction_rejects_nan_in_unmasked_temperature(rng):
    survey = build_survey((14, 16), noise=5.0)
    planes = rng.standard_normal((3, *survey.grid.shape))
    planes[0, 4, 4] = np.nan
    with pytest.raises(fl.InputError, match="NaN or infinite at 1 pixels"):
        subtract_leakage(survey, fl.TQUMap(planes, survey.grid), {"eps_Q": 0.01})
