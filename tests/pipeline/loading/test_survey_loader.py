"""Each way of describing the instrument in a configuration."""

import json

import healpy
import numpy as np
import pytest
from scipy.signal import resample

import fieldlens as fl
from fieldlens.io import patch_wcs
from fieldlens.pipeline.config.config_file import ConfigFile
from fieldlens.pipeline.loading.survey_loader import read_inputs
from tests.io.spherical_sky import compute_max_relative_error, make_alm, make_spt3g_hdus, make_weight_matrices
from tests.pipeline.config.helpers import (
    append_config,
    assert_sample_rejects,
    load_data_pixels,
    load_survey_analysis,
)


def draw_white_noise(grid, rng, batch_shape, depth=2.0):
    return np.sqrt(fl.pixel_variance(depth, grid)) * fl.Space(grid, 2).white_noise(rng, batch_shape)


def get_unmasked_depths(analysis):
    channel = analysis.survey.primary_channel
    return channel.noise.depth.planes[:, channel.mask.array > 0]


def get_mask_on_file_grid(analysis):
    return analysis.frame.leave(analysis.survey.primary_channel.mask).array


def make_survey_grid(shape, pixel_arcmin):
    """Return a grid with the same centre as the maps of the ``survey_files`` fixture."""
    grid = fl.Grid(shape, (pixel_arcmin, -pixel_arcmin))
    return grid.replace(wcs=patch_wcs(grid, (20.0, -55.0)))


def test_noise_stack_gives_correct_depth_and_run_stores_noise_fill(survey_files, rng):
    fl.write_stack(
        survey_files.directory / "noise.fits", draw_white_noise(survey_files.data.grid, rng, (60,))
    )
    survey_files.edit_config("noise = 2.0", 'noise = "noise.fits"')
    analysis = load_survey_analysis(survey_files)
    np.testing.assert_allclose(get_unmasked_depths(analysis), 2.0, 0.06)
    _, output, _ = survey_files.run_command("map")
    assert "The model fits" in output
    output_directory = survey_files.directory / "out"
    stored_fill = fl.read_map(output_directory / "noise-fill.fits")
    np.testing.assert_array_equal(stored_fill.array, analysis.noise_fills["d"].to(fl.QUMap).array)
    assert 1 <= json.loads((output_directory / "summary.json").read_text())["alpha"] < 1.01


def test_observations_give_depth_of_their_coadd(survey_files, rng):
    noise = draw_white_noise(survey_files.data.grid, rng, (64,), depth=16.0)
    fl.write_stack(survey_files.directory / "obs.fits", survey_files.data + noise)
    survey_files.edit_config("noise = 2.0", 'observations = "obs.fits"')
    np.testing.assert_allclose(get_unmasked_depths(load_survey_analysis(survey_files)), 2.0, 0.06)


def test_depth_map_and_catalogue_define_noise_and_mask(survey_files):
    depth = np.where(survey_files.mask.array > 0, 2.0, 9.0)
    survey_files.write_map("depth.fits", fl.Map(depth, survey_files.mask.grid), None)
    (survey_files.directory / "sources.csv").write_text("RA,Dec\n20,-55\n")
    survey_files.edit_config("noise = 2.0", 'depth = "depth.fits"\nell_knee = 100')
    survey_files.edit_config('mask = "mask.fits"\n', "")
    append_config(survey_files, '[masking]\ndepth_threshold = 5\ntaper = 0\nsources = "sources.csv"')
    analysis = load_survey_analysis(survey_files)
    mask = get_mask_on_file_grid(analysis)
    assert mask[22, 26] == 0  # the source
    assert mask[12, 26] == 1
    assert mask[7, 26] == 0  # the noisy border
    assert analysis.survey.primary_channel.alpha > 1
    np.testing.assert_array_equal(get_unmasked_depths(analysis), 2.0)


def test_downgrade_of_upsampled_maps_recovers_original_data(survey_files):
    expected = load_data_pixels(survey_files)
    ny, nx = survey_files.data.grid.shape
    fine_grid = make_survey_grid((3 * ny, 3 * nx), 5 / 3)
    pixels = resample(resample(survey_files.data.array, 3 * ny, axis=1), 3 * nx, axis=2)
    pixels = np.roll(pixels, (1, 1), (1, 2))
    pixels[:, :20] = 3000  # masked, so it must not alias into the data
    fine_mask = np.kron(survey_files.mask.array, np.ones((3, 3)))
    survey_files.write_map("data.fits", fl.QUMap(pixels, fine_grid))
    survey_files.write_map("mask.fits", fl.Map(fine_mask, fine_grid), None)
    append_config(survey_files, "downgrade = 3")
    noise_sd = np.sqrt(fl.pixel_variance(2.0, survey_files.data.grid))
    assert (load_data_pixels(survey_files) - expected).std() < 0.2 * noise_sd


@pytest.mark.parametrize("couples_modes", [False, True])
def test_transfer_simulations_give_mean_gain_and_flag_mode_coupling(couples_modes, survey_files, rng):
    grid = survey_files.data.grid
    projected = draw_white_noise(grid, rng, (10,), depth=10.0)
    gain = fl.Map(rng.normal(0.95, 0.2 if couples_modes else 0, grid.shape), grid)
    fl.write_stack(survey_files.directory / "projected.fits", projected)
    fl.write_stack(survey_files.directory / "observed.fits", gain * projected)
    append_config(survey_files, 'transfer_simulations = ["observed.fits", "projected.fits"]')
    transfer = load_survey_analysis(survey_files).survey.primary_channel.transfer
    assert np.median(transfer.values) == pytest.approx(0.95, abs=0.02)
    _, output, _ = survey_files.run_command("map")
    assert ("does NOT describe" in output) == couples_modes


@pytest.mark.parametrize(
    ("lines", "expected_phrase"),
    [
        ('[model]\nsample = ["A_f", "P_cal"]', "not both"),
        ('[model]\nsample = ["beta"]', "no error modes"),
        ('[model]\nsample = ["eps_U"]', "must include T"),
        ("[model]\nvalues = {P_cal = 9}", "outside its prior"),
        ("[model]\na_phi_window = [2000, 100]", "window of A_phi"),
        ('depth = "mask.fits"', "only one of"),
        ("downgrade = 40", "downgraded by 1 to 23"),
        ("[masking]\ntaper = 30", "no effect without depth_threshold"),
    ],
)
def test_inconsistent_settings_are_rejected(survey_files, lines, expected_phrase):
    append_config(survey_files, lines)
    assert_sample_rejects(survey_files, "analysis.toml", expected_phrase)


@pytest.mark.parametrize(("batch_shape", "expected_phrase"), [((), "stack of Q and U"), ((4,), "too few")])
def test_noise_stack_with_wrong_shape_or_few_maps_is_rejected(
    survey_files, rng, batch_shape, expected_phrase
):
    noise_maps = draw_white_noise(survey_files.data.grid, rng, batch_shape)
    fl.write_stack(survey_files.directory / "noise.fits", noise_maps)
    survey_files.edit_config("noise = 2.0", 'noise = "noise.fits"')
    assert_sample_rejects(survey_files, "noise.fits", expected_phrase)


@pytest.mark.filterwarnings("ignore:.*none of its 0 sources")
def test_empty_catalogue_without_taper_leaves_mask_unchanged(survey_files):
    (survey_files.directory / "sources.csv").write_text("RA,Dec\n")
    append_config(survey_files, '[masking]\nsources = "sources.csv"\nsource_taper = 0')
    mask = get_mask_on_file_grid(load_survey_analysis(survey_files))
    np.testing.assert_array_equal(mask, survey_files.mask.array)
    assert survey_files.run_command("map")[0] == 0


def test_catalogue_that_masks_every_pixel_is_rejected(survey_files):
    (survey_files.directory / "sources.csv").write_text("RA,Dec,radius\n20,-55,600\n")
    append_config(survey_files, '[masking]\nsources = "sources.csv"')
    assert_sample_rejects(survey_files, "zero everywhere")


def test_patch_of_padded_maps_gives_original_data_and_kappa_shape(survey_files):
    expected = load_data_pixels(survey_files)
    grid = make_survey_grid((106, 113), 5.0)
    padded_data = np.pad(survey_files.data.array, [(0, 0), (30, 30), (30, 30)])
    padded_mask = np.pad(survey_files.mask.array, 30, constant_values=1)
    survey_files.write_map("data.fits", fl.QUMap(padded_data, grid))
    survey_files.write_map("mask.fits", fl.Map(padded_mask, grid), None)
    append_config(survey_files, "patch = {centre_deg = [20, -55], size_deg = [3.833, 4.417]}")
    np.testing.assert_allclose(load_data_pixels(survey_files), expected, atol=1e-3)
    assert survey_files.run_command("map")[0] == 0
    assert fl.read_map(survey_files.directory / "out" / "kappa.fits").grid.shape == (46, 53)
    assert "centre_deg = [20.0, -55.0]" in (survey_files.directory / "out" / "report.html").read_text()


def test_weighted_and_flattened_keys_override_header(survey_files):
    expected = load_data_pixels(survey_files)
    grid = survey_files.data.grid
    flattened = (fl.observation_rotation(grid).H @ survey_files.data).to(fl.QUMap).array
    tqu = np.insert(flattened, 0, 1, axis=0)
    hdus = make_spt3g_hdus(tqu, grid.wcs, make_weight_matrices(grid.shape), POLCCONV="COSMO")
    for hdu in hdus[1:]:
        hdu.header["WEIGHTED"] = False
    hdus.writeto(survey_files.directory / "data.fits", overwrite=True)
    append_config(survey_files, 'unit = "uK"\nweighted = true\nflattened = true')
    np.testing.assert_allclose(load_data_pixels(survey_files), expected, atol=1e-3)


def test_healpix_patch_requires_coordsys_and_reads_selected_mask_column(survey_files):
    maps = healpy.alm2map(np.array(healpy.Rotator(coord=["C", "G"]).rotate_alm(make_alm())), 256)
    healpy.write_map(survey_files.directory / "data.fits", maps, dtype=np.float32, overwrite=True)
    healpy.write_map(
        survey_files.directory / "mask.fits",
        np.ones_like(maps[:2]) * [[0], [0.5]],
        column_names=["GAL020", "GAL060"],
        dtype=np.float32,
        overwrite=True,
    )
    patch = "patch = {centre_deg = [2, -50], size_deg = 12, pixel_arcmin = 20}"
    survey_files.edit_config("ell_max = 2000", f'ell_max = 500\n{patch}\nmask_layers = "GAL060"')
    assert_sample_rejects(survey_files, "data.fits", "coordsys")
    survey_files.edit_config("ell_max = 500", 'ell_max = 500\ncoordsys = "galactic"')
    analysis = load_survey_analysis(survey_files)
    assert compute_max_relative_error(analysis.frame.leave(analysis.inputs.maps_by_channel["d"])) < 0.03
    np.testing.assert_allclose(get_mask_on_file_grid(analysis), 0.5)


def test_noise_spectrum_keeps_its_power_below_ell_min(survey_files):
    ell = np.arange(2, 4000)
    np.savetxt(survey_files.directory / "noise.txt", np.c_[ell, 1e-6 * (1 + (300 / ell) ** 2)])
    survey_files.edit_config("noise = 2.0", 'noise_spectrum = "noise.txt"')
    survey = read_inputs(ConfigFile.read(survey_files.directory / "analysis.toml")).survey
    grid = survey.grid
    noise = survey.primary_channel.noise
    power = noise.relative_power.interpolate_to_grid(grid)[0] * noise.pixel_sd.mean() ** 2 * grid.pixel_area
    assert grid.ell[1, 0] < survey.primary_channel.ell_min / 2
    assert power[1, 0] == pytest.approx(1e-6 * (1 + (300 / grid.multipole[1, 0]) ** 2), rel=1e-3)
