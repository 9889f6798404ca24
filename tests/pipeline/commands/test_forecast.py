import numpy as np
import pytest

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.inference.forecast import PRESETS
from tests.pipeline.conftest import read_summary


def test_analytic_forecast_is_extended_with_simulations(tmp_path, capsys):
    def run_forecast(*options):
        return main(
            ["forecast", "--out", str(tmp_path), "--quiet", "--noise", "10", "--ell-max", "1200", *options]
        )

    assert run_forecast("--simulations", "0") == 0
    (analytic,) = read_summary(tmp_path)["forecasts"].values()
    with fl.using_threads(1):
        assert run_forecast("--simulations", "2") == 0
    (simulated,) = read_summary(tmp_path)["forecasts"].values()
    assert "map" not in analytic
    assert simulated["map"]["sd"] == pytest.approx(analytic["analytic_iterated"]["sd"], rel=0.3)
    assert "(Figure 14)" in (tmp_path / "report.html").read_text()
    assert run_forecast("--preset", "planck") == 2
    assert "preset must be one of SPTpol, SPT-3G, SO, CMB-S4; got 'planck'" in capsys.readouterr().err
    assert run_forecast("--beam", "-1") == 2
    assert run_forecast("--seed", "3") == 2


def test_so_preset_matches_the_combined_baseline_channels():
    preset = PRESETS["SO"]
    ell = np.linspace(preset.ell_min, preset.ell_max)

    def compute_noise_power(depth, fwhm_arcmin):
        return depth**2 * np.exp(ell**2 * np.radians(fwhm_arcmin / 60) ** 2 / (8 * np.log(2)))

    # Temperature depths and beams at 93 and 145 GHz; polarization has twice the noise power.
    expected = 2 / (1 / compute_noise_power(8.0, 2.2) + 1 / compute_noise_power(10.0, 1.4))
    np.testing.assert_allclose(compute_noise_power(preset.noise, preset.beam), expected, rtol=0.03)
