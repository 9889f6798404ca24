import math

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.neural import Recipe, Scores, SimulationDataset
from fieldlens.neural.data.preprocessing import build_whitening_filter
from fieldlens.neural.data.quadratic_estimate import FilteredQuadraticEstimator
from fieldlens.neural.data.reference_spectra import COSMOLOGY, load_published_spectra

ARCMIN = math.pi / 10800


def test_paper_recipe_reproduces_published_map_statistics():
    recipe = Recipe.paper(0, null_fraction=0.2)
    window = recipe.window.array
    assert (window.mean(), (window**2).mean()) == pytest.approx((0.483459, 0.385757), rel=1e-5)
    simulations = [recipe.simulate("training", index) for index in range(400)]
    planes = np.array(
        [
            [*observed.array, unlensed["E"].array, kappa.array, optical_depth.array]
            for observed, kappa, unlensed, optical_depth, _ in simulations
        ]
    )
    published_sds = [2.797, 2.790, 3.906, 0.04413, 0.002519]
    assert (window * planes).std(axis=(0, 2, 3), dtype=float) == pytest.approx(published_sds, rel=0.04)
    amplitudes = np.array([simulation.amplitude for simulation in simulations])
    assert np.mean(amplitudes == 0) == pytest.approx(0.2, abs=0.07)
    assert np.quantile(amplitudes[amplitudes > 0], [0, 0.5, 1]) == pytest.approx([0.75, 1, 1.25], abs=0.05)


def test_noise_level_adds_sqrt_two_times_that_noise_to_same_signal():
    noiseless, noisy = (Recipe.paper(level).simulate("test", 0).observed.array for level in (0, 5))
    assert (noisy - noiseless).std() == pytest.approx(5 * math.sqrt(2) / 2.34375, rel=0.015)


def test_null_simulation_equals_beam_convolved_unlensed_cmb():
    recipe = Recipe.paper(0, 32, null_fraction=1)
    simulation = recipe.simulate("test", 0)
    beam = np.exp(-((recipe.grid.ell * ARCMIN) ** 2) / (16 * math.log(2)))
    expected = np.fft.irfft2(beam * np.fft.rfft2(simulation.unlensed.array))
    assert simulation.observed.array == pytest.approx(expected, abs=0.01)


def test_simulation_matches_screening_then_spline_interpolation_at_deflected_positions():
    from scipy.ndimage import map_coordinates

    recipe = Recipe.paper(0)
    grid = recipe.grid
    simulation = recipe.simulate("test", 1)
    phi = 2 * np.fft.rfft2(simulation.kappa.array) / np.maximum(grid.ell, 1) ** 2
    positions = np.indices(grid.shape) + [np.fft.irfft2(1j * k * phi) / grid.dx for k in (grid.ly, grid.lx)]
    beam = fl.fourier_filter(grid, fl.gaussian_beam(1.0))

    def observe_planes(planes):
        lensed = [map_coordinates(plane, positions, order=5, mode="grid-wrap") for plane in planes]
        return (beam @ fl.QUMap(lensed, grid)).to(fl.QUMap).array

    residual = simulation.observed.array - observe_planes(simulation.unlensed.array)
    assert residual.std() < 0.01 * simulation.observed.array.std()
    screening = observe_planes(-simulation.optical_depth.array * simulation.unlensed.array)
    assert np.vdot(residual, screening) / np.vdot(screening, screening) == pytest.approx(1, abs=0.1)


def test_simulation_depends_only_on_stream_index_and_seed():
    dataset = SimulationDataset(Recipe.paper(2, 32))
    kappa = dataset("training", 0, 4)["kappa"]
    assert np.array_equal(dataset("training", 2, 4)["kappa"], kappa[2:])
    independent_batches = [
        kappa,
        dataset("validation", 0, 4)["kappa"],
        dataset("test", 0, 4)["kappa"],
        SimulationDataset(dataset.recipe, seed=1)("training", 0, 4)["kappa"],
    ]
    correlations = np.corrcoef(np.concatenate(independent_batches).reshape(16, -1))
    assert abs(correlations - np.eye(16)).max() < 0.5
    weak_kappa, strong_kappa = (dataset("test", 0, 1, amplitude)["kappa"] for amplitude in (0.25, 1.0))
    assert strong_kappa == pytest.approx(2 * weak_kappa, abs=1e-6)


def test_simulate_rejects_unknown_stream():
    with pytest.raises(fl.InputError, match="stream must be one of training, validation"):
        Recipe.paper(2, 32).simulate("train", 0)


def test_of_survey_rejects_several_channels():
    with pytest.raises(fl.InputError, match="one channel of Q and U"):
        Recipe.of_survey(Recipe.paper(2, 32).survey.adding("d_other", noise=3.0))


def test_whitening_gives_e_and_b_unit_power():
    recipe = Recipe.paper(0)
    maps = fl.QUMap(SimulationDataset(recipe)("test", 0, 8, 1.0)["observed"], recipe.grid)
    spectra = fl.power_spectrum(build_whitening_filter(recipe) @ maps, bins=[300, 1000, 2000, 3000])
    for name in ("EE", "BB"):
        assert spectra[name].mean(axis=0) / recipe.grid.pixel_area == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("periodic", [True, False])
def test_quadratic_estimate_has_wiener_filter_normalization(periodic):
    recipe = Recipe.paper(2, 64)
    estimator = FilteredQuadraticEstimator(recipe, periodic=periodic)
    simulations = [recipe.simulate("test", index) for index in range(20)]
    truth = fl.stack([recipe.window * simulation.kappa for simulation in simulations])
    scores = Scores.from_maps(truth, fl.stack([estimator(simulation.observed) for simulation in simulations]))
    _, cross_sum, estimate_sum = scores.sums.sum(axis=1)
    assert scores.correlations.mean() > 0.4
    assert cross_sum / estimate_sum == pytest.approx(1, abs=0.2)  # no multiple of it has a smaller error


def test_scores_match_closed_forms(rng):
    grid = fl.Grid(64, 2.34375)
    truth, noise = (fl.Map(rng.normal(size=(100, 64, 64)), grid) for _ in range(2))
    scores = Scores.from_maps(truth, 0.6 * truth + 0.8 * noise)
    assert scores.correlations.mean() == pytest.approx(0.6, abs=0.005)
    assert scores.squared_error == pytest.approx(0.4**2 + 0.8**2, rel=0.01)
    assert scores.spectrum_error < 0.05
    frequencies = 2 * np.pi * np.fft.fftfreq(64, grid.dx)
    ell = np.hypot(frequencies, frequencies[:, None])
    mode_count = np.count_nonzero((ell >= 50) & (ell < 3000))
    assert scores.total_signal_to_noise == pytest.approx(0.6 * math.sqrt(mode_count / 2), rel=0.01)
    assert Scores.from_maps(truth, 2 * truth).spectrum_ratio == pytest.approx(4)
    assert Scores.from_maps(truth, -truth).total_signal_to_noise == 0
    assert Scores.from_maps(truth, 0 * truth).summary() == {
        "correlation": 0, "squared_error": 1, "signal_to_noise": 0, "spectrum_error": 1
    }  # fmt: skip


@pytest.mark.long
def test_published_spectra_table_matches_camb():
    computed = fl.camb_spectra(lmax=7000, **COSMOLOGY)
    ell = np.arange(50, 4000)
    for name in ("EE", "PP"):
        assert load_published_spectra()[name](ell) == pytest.approx(computed[name](ell), rel=0.015, abs=0)
