import re

import numpy as np
import pytest
from astropy.io import fits
from scipy.stats import norm

import fieldlens as fl
from fieldlens.instrument.channel import Channel
from fieldlens.io import patch_wcs, require_same_sky


def test_map_writes_kappa_on_the_input_pixels(survey_files):
    status, output, _ = survey_files.run_command("map", "--simulations", "4")
    summary = survey_files.read_summary()
    assert (status, summary["estimate"]) == (0, "marginal maximum")
    assert re.search(r"The model fits the data: .* \(PTE 0\.\d+", output)
    fit = summary["chi_squared"]
    assert fit["pte"] == pytest.approx(norm.sf(fit["value"], fit["expected"], fit["sd"]), abs=0.02)
    kappa = survey_files.read_kappa()
    require_same_sky(kappa, survey_files.data, "kappa", "data")
    mask = survey_files.mask
    estimate = mask * fl.Map(kappa.array, mask.grid)
    truth = mask * fl.Map(survey_files.kappa.array, mask.grid)
    assert fl.correlation(estimate, truth, [100, 700])[0] > 0.6
    assert (survey_files.directory / "out" / "report.html").read_text().count("data:image/png") == 6


def test_mirrored_iau_maps_give_the_mirrored_kappa(survey_files, monkeypatch):
    # The noise fill is drawn in array order, so it would differ between the two runs.
    monkeypatch.setattr(Channel, "draw_noise_fill", lambda channel, rng: channel.space.zeros())
    survey_files.run_command("map", "--joint", "--no-check")
    grid = survey_files.data.grid.replace(pixel_arcmin=(5.0, 5.0))
    grid = grid.replace(wcs=patch_wcs(grid, (20.0, -55.0)))
    survey_files.write_map("mask.fits", fl.Map(survey_files.mask.array[:, ::-1], grid), None)
    survey_files.write_map("data.fits", fl.QUMap(survey_files.data.array[..., ::-1] * [[[1]], [[-1]]], grid))
    fits.setval(survey_files.directory / "data.fits", "POLCCONV", value="IAU")
    survey_files.run_command("map", "--joint", "--no-check", out="mirrored")
    is_observed = survey_files.mask.array > 0
    expected = survey_files.read_kappa().array
    actual = survey_files.read_kappa("mirrored").array[:, ::-1]
    np.testing.assert_allclose(actual[is_observed], expected[is_observed], atol=0.05 * expected.std())


@pytest.mark.parametrize("noise", [1.4, 2.4])
def test_wrong_noise_level_fails_the_fit_check_with_status_0(survey_files, noise):
    survey_files.edit_config("noise = 2.0", f"noise = {noise}")
    status, output, _ = survey_files.run_command("map")
    assert status == 0
    assert not survey_files.read_summary()["chi_squared"]["in_band"]
    assert "does NOT fit" in output


def test_delensing_reduces_b_modes_that_were_excluded_from_the_fit(survey_files):
    survey_files.edit_config("ell_max = 2000\n", "ell_max = 2000\nb_ell_min = 700")
    assert survey_files.run_command("map")[0] == 0
    directory = survey_files.directory / "out" / "delensed"
    spectra = np.genfromtxt(directory / "BB.txt", names=True)
    excluded_bins = spectra[spectra["independent"] > 0]
    assert excluded_bins["l_max"].max() == 700
    assert excluded_bins["noise"].mean() == pytest.approx((2 * np.pi / 10800) ** 2, rel=0.25)
    assert (
        excluded_bins["noise"].mean() < excluded_bins["after"].mean() < 0.75 * excluded_bins["before"].mean()
    )
    delensed = fl.read_map(directory / "maps.fits")
    template = fl.read_map(directory / "template_QU.fits")
    subtracted = fl.QUMap(survey_files.data.array - delensed.array, template.grid)
    assert fl.dot(subtracted, template) == pytest.approx(fl.dot(template, template), rel=0.25)
