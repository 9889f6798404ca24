"""The stopping rule for the maps."""

import itertools

import numpy as np
import pytest
from scipy.signal import lfilter

import fieldlens as fl
from fieldlens.inference.mcmc import chain_record
from fieldlens.inference.mcmc.convergence import diagnose_maps
from fieldlens.inference.postprocessing.map_statistics import extract_large_scale_modes

GRID = fl.Grid(8, 4.0, "float64")
SERIAL_OPTIONS = {"workers": fl.Workers(), "progress": False, "seed": 1}


def build_unlensed_posterior(covariance=1.0):
    field = fl.Latent("x", GRID)
    offset = fl.Parameter("offset", 0.0, fl.Gaussian())
    data = fl.Observed("d", fl.Space(GRID).white_noise(0))
    mean = field + offset * fl.Map(np.ones(GRID.shape), GRID)
    return fl.Posterior(fl.Normal(field, cov=covariance), fl.Normal(data, mean=mean, cov=4.0))


def simulate_series(rng):
    """Return 25 stationary AR(1) series of 2 chains and 600 draws, each with an ESS of 150."""
    return dict(enumerate(lfilter([1], [1, -7 / 9], rng.normal(size=(25, 2, 700)))[..., 100:]))


def add_mode_offsets(monkeypatch, compute_offset):
    """Add ``compute_offset(draw_index)`` to the large-scale modes that the sampler records."""
    draw_indices = itertools.count()
    monkeypatch.setattr(
        chain_record,
        "extract_large_scale_modes",
        lambda field: extract_large_scale_modes(field) + compute_offset(next(draw_indices)),
    )


def test_map_diagnostics_pass_stationary_series_and_fail_one_offset_chain(rng):
    for _ in range(4):
        series = simulate_series(rng)
        assert diagnose_maps(series, 200).passed
    series[7][0] += 1.5 * series[7].std()
    assert not diagnose_maps(series, 200).passed


@pytest.mark.filterwarnings("ignore::fieldlens.ConvergenceWarning")
def test_sampler_records_modes_of_potential_regardless_of_its_name(tmp_path, backend):
    grid = GRID.replace(backend=backend)
    spectra = fl.fiducial_spectra()
    cmb_field = fl.Latent("phi", grid, 2)
    potential = fl.Latent("psi", grid)
    data = fl.Observed("d", cmb_field.space.white_noise(0))
    posterior = fl.Posterior(
        fl.Normal(cmb_field, cov=fl.covariance(grid, EE=spectra["EE"])),
        fl.Normal(potential, cov=fl.covariance(grid, PP=spectra["PP"])),
        fl.Normal(data, mean=fl.LenseFlow(potential) @ cmb_field, cov=1.0),
    )
    chain = fl.sample(posterior, chains=1, steps=2, warmup=0, thin=1, out=tmp_path, **SERIAL_OPTIONS)
    assert "modes_phi" not in chain["sample_stats"]
    recorded = chain["sample_stats"]["modes_psi"].values[0]
    transform = np.fft.rfft2(chain["posterior_fields"]["psi"].values[0])
    lowest_modes = transform[:, [0, 1], [1, 0]]
    np.testing.assert_allclose(recorded[:, :2] + 1j * recorded[:, 12:14], lowest_modes, rtol=1e-6)


def test_drifting_mode_fails_convergence_only_if_map_convergence_is_required(monkeypatch):
    options = {"chains": 1, "steps": 200, "warmup": 20} | SERIAL_OPTIONS
    drift_per_draw = np.eye(24)[3]
    add_mode_offsets(monkeypatch, lambda draw_index: draw_index * drift_per_draw)
    with pytest.warns(fl.ConvergenceWarning, match="converged: the maps have ESS"):
        chain = fl.sample(build_unlensed_posterior(), **options)
    assert not chain.attrs["converged"]
    assert chain.attrs["map_r_hat"] > 1.1
    assert fl.sample(build_unlensed_posterior(), require_map_convergence=False, **options).attrs["converged"]


def test_run_continues_until_transient_in_modes_is_negligible(monkeypatch):
    add_mode_offsets(monkeypatch, lambda draw_index: 30.0 if draw_index < 30 else 0.0)
    chain = fl.sample(build_unlensed_posterior(), chains=1, ess=10, warmup=20, **SERIAL_OPTIONS)
    assert chain.attrs["converged"]
    assert chain.attrs["map_r_hat"] < 1.1
    assert chain["posterior"].sizes["draw"] > 150


def test_modes_without_prior_variance_do_not_block_convergence():
    covariance = fl.fourier_filter(GRID, lambda ell: np.where(ell > 1000, 1.0, 0.0))
    chain = fl.sample(build_unlensed_posterior(covariance), chains=1, ess=10, warmup=20, **SERIAL_OPTIONS)
    assert chain.attrs["converged"]
