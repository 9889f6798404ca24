"""``quadratic_spectra`` on maps from ``simulate_survey``, which is independent of its own simulations."""

from unittest.mock import Mock

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.inference.quadratic.bias_simulations import BiasSimulator
from fieldlens.theory import Spectra
from fieldlens.theory.spectrum import Spectrum

DATASETS_PER_AMPLITUDE = 30
SERIAL = {"workers": fl.Workers(), "progress": False}


def build_survey(backend="cpu"):
    grid = fl.Grid((56, 64), (4.0, -4.0), backend=backend)
    weights = np.pad(np.pad(np.ones((38, 46)), 2, constant_values=0.5), 7)
    weights[20:23, 30:33] = 0
    return fl.Survey(fl.Map(weights, grid), fl.gaussian_beam(1.0), 2.5, 200, 1900, fl.fiducial_spectra())


def simulate_masked_maps(survey, seed):
    return survey.masked(fl.simulate_survey(survey, seed).maps)


@pytest.fixture(scope="module")
def simulations_by_amplitude():
    """Simulations for each true A_phi. Those for 0 are also unlensed outside the window of A_phi."""
    survey = build_survey()
    ell = np.arange(2, 8000)
    negligible_lensing = Spectrum(ell, 1e-8 * survey.spectra["PP"](ell))
    unlensed_survey = survey.replace(spectra=Spectra({**survey.spectra, "PP": negligible_lensing}))
    rng = np.random.default_rng(3)

    def simulate_datasets(simulated_survey, A_phi):
        return [fl.simulate_survey(simulated_survey, rng, A_phi=A_phi) for _ in range(DATASETS_PER_AMPLITUDE)]

    return {
        1.0: simulate_datasets(survey, 1.0),
        1.5: simulate_datasets(survey, 1.5),
        0.0: simulate_datasets(unlensed_survey, 1.0),
    }


@pytest.fixture(scope="module")
def results_by_amplitude(simulations_by_amplitude):
    survey = build_survey()
    masked_maps = [
        survey.masked(simulation.maps)
        for simulations in simulations_by_amplitude.values()
        for simulation in simulations
    ]
    results = fl.quadratic_spectra(survey, masked_maps, simulations=300, **SERIAL)
    return {
        amplitude: results[index * DATASETS_PER_AMPLITUDE : (index + 1) * DATASETS_PER_AMPLITUDE]
        for index, amplitude in enumerate(simulations_by_amplitude)
    }


def assert_unbiased_with_correct_errors(bandpowers, truth, shared_error):
    amplitudes = [element.amplitude for element in bandpowers]
    standard_error = np.hypot(np.std(amplitudes) / np.sqrt(len(amplitudes)), shared_error)
    assert abs(np.mean(amplitudes) - truth) < 3 * standard_error
    assert 0.6 < np.std(amplitudes) / np.mean([element.sd for element in bandpowers]) < 1.45


def test_quadratic_spectra_are_unbiased_and_errors_match_scatter(
    simulations_by_amplitude, results_by_amplitude
):
    for truth, results in results_by_amplitude.items():
        monte_carlo_error = np.mean([result.monte_carlo_error for result in results])
        assert monte_carlo_error < 0.3 * results[0].sd
        assert_unbiased_with_correct_errors([result.lensing for result in results], truth, monte_carlo_error)
        assert_unbiased_with_correct_errors([result.curl for result in results], 0.0, monte_carlo_error / 5)

    results = results_by_amplitude[1.0]
    assert np.mean([result.sd for result in results]) < 0.6  # so the checks above resolve the amplitudes
    mask = build_survey().primary_channel.mask
    reconstructed = mask * mask * fl.stack([result.kappa for result in results])
    true_kappa = mask * mask * fl.stack([simulation.kappa for simulation in simulations_by_amplitude[1.0]])
    cross_power = fl.power_spectrum(reconstructed, true_kappa, [150, 1000]).cl.sum()
    true_power = fl.power_spectrum(true_kappa, true_kappa, [150, 1000]).cl.sum()
    assert cross_power / true_power == pytest.approx(1, abs=0.1)

    bin_count = len(results[0].lensing.ell)
    assert np.mean([result.lensing.chi_squared for result in results]) == pytest.approx(
        bin_count - 1, rel=0.35
    )
    assert np.mean([result.curl.chi_squared for result in results]) == pytest.approx(bin_count, rel=0.35)
    for component in "EB":
        assert np.mean([result.power_ratios[component][0] for result in results]) == pytest.approx(
            1, abs=0.04
        )


def test_cpu_and_cuda_results_agree_within_monte_carlo_error(cuda):
    maps = simulate_masked_maps(build_survey(), 0)
    cpu_result, cuda_result = (
        fl.quadratic_spectra(build_survey(backend), [maps.to_backend(backend)], simulations=60, **SERIAL)[0]
        for backend in ("cpu", cuda)
    )
    # The backends draw different simulations.
    error = np.hypot(cpu_result.monte_carlo_error, cuda_result.monte_carlo_error)
    assert abs(cpu_result.A_phi - cuda_result.A_phi) < 4 * error
    assert fl.correlation(cpu_result.kappa, cuda_result.kappa.to_backend("cpu"), [100, 1500])[0] > 0.97


def test_store_accepts_same_inputs_and_rejects_other_maps_or_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(BiasSimulator, "__call__", Mock(side_effect=KeyboardInterrupt))
    survey = build_survey()

    def run_estimator(data_seed, seed):
        fl.quadratic_spectra(
            survey, [simulate_masked_maps(survey, data_seed)], seed=seed, out=tmp_path, **SERIAL
        )

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_estimator(data_seed=0, seed=0)
    with pytest.raises(fl.InputError, match="differs in the maps, survey, pairs or bins;"):
        run_estimator(data_seed=1, seed=0)
    with pytest.raises(fl.InputError, match=r"differs in seed \(stored 0, requested 1\);"):
        run_estimator(data_seed=0, seed=1)
