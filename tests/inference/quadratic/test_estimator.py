"""The periodic quadratic estimator, against direct sums over modes, simulations and symlens."""

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.fields.resampling import resample_field, resample_grid
from fieldlens.theory import Spectra
from tests.inference.quadratic import symlens_reference
from tests.surveys import flatten_pixels

LENSED = fl.fiducial_spectra(lensed=True)
UNLENSED = fl.fiducial_spectra()
SPECTRUM_NAMES = ("TT", "TE", "EE", "BB")
PAIR_SELECTIONS = ["TT", "TE", "EE", "TB", "EB", "pol", "MV", ("TT", "EE", "EB")]


def compute_mode_coupling(first, second, spectra, is_curl):
    """Return the f of Hu and Okamoto 2002 for wave vectors lx + i ly, as a matrix over T, E and B."""
    extract_component = np.imag if is_curl else np.real
    dot1 = extract_component((first + second).conjugate() * first)
    dot2 = extract_component((first + second).conjugate() * second)
    tt1, te1, ee1, bb1 = (spectra[name](abs(first)) for name in SPECTRUM_NAMES)
    tt2, te2, ee2, bb2 = (spectra[name](abs(second)) for name in SPECTRUM_NAMES)
    angle = 2 * (np.angle(first) - np.angle(second))
    cos, sin = np.cos(angle), np.sin(angle)
    rows = [
        [tt1 * dot1 + tt2 * dot2, te1 * dot1 * cos + te2 * dot2, te1 * dot1 * sin],
        [te1 * dot1 + te2 * dot2 * cos, (ee1 * dot1 + ee2 * dot2) * cos, (ee1 * dot1 + bb2 * dot2) * sin],
        [-te2 * dot2 * sin, -(bb1 * dot1 + ee2 * dot2) * sin, (bb1 * dot1 + bb2 * dot2) * cos],
    ]
    return np.moveaxis(rows, (0, 1), (-2, -1))


def compute_total_covariance(wave_vectors):
    """Return the covariance of T, E and B with noise of 4 uK arcmin, after deconvolving a 2 arcmin beam."""
    ell = abs(wave_vectors)
    noise = (4 * np.pi / 10800 / fl.gaussian_beam(2.0)(ell)) ** 2
    te = LENSED["TE"](ell)
    zero = np.zeros_like(te)
    rows = [
        [LENSED["TT"](ell) + noise / 2, te, zero],
        [te, LENSED["EE"](ell) + noise, zero],
        [zero, zero, LENSED["BB"](ell) + noise],
    ]
    return np.moveaxis(rows, (0, 1), (-2, -1))


def compute_direct_n0(grid, mode, pairs, ell_range, weight_spectra, is_curl):
    """Return N0 at ``mode`` by a sum over pairs of wave vectors, which has no aliasing."""
    row, column = mode
    ell_min, ell_max = ell_range
    first = (2 * np.pi * np.fft.fftfreq(grid.shape[1], grid.dx) + 1j * grid.ly).ravel()
    second = grid.lx[0, column] + 1j * grid.ly[row, 0] - first
    is_in_range = (np.minimum(abs(first), abs(second)) > ell_min) & (
        np.maximum(abs(first), abs(second)) < ell_max
    )
    first = first[is_in_range]
    second = second[is_in_range]
    first_covariance = compute_total_covariance(first)
    second_covariance = compute_total_covariance(second)

    is_used = np.array([[x + y in pairs or y + x in pairs for y in "TEB"] for x in "TEB"])
    filter_entries = 1 if is_used.all() else np.eye(3)
    weights = (
        np.linalg.inv(first_covariance * filter_entries)
        @ (is_used * compute_mode_coupling(first, second, weight_spectra, is_curl))
        @ np.linalg.inv(second_covariance * filter_entries)
    )
    response = np.sum(weights * compute_mode_coupling(first, second, LENSED, is_curl)) / 2
    variance = np.sum(weights * (first_covariance @ weights @ second_covariance)) / 2
    return variance / response**2 * grid.size * grid.pixel_area


def compute_regression_slope(estimate, truth):
    return float(fl.dot(estimate, truth).sum() / fl.dot(truth, truth).sum())


@pytest.mark.parametrize("pairs", PAIR_SELECTIONS)
@pytest.mark.parametrize(("shape", "pixel_arcmin"), [((24, 24), (3.0, 3.0)), ((21, 32), (2.5, -3.0))])
def test_n0_matches_direct_sum_where_unpadded_convolution_would_alias(shape, pixel_arcmin, pairs):
    grid = fl.Grid(shape, pixel_arcmin, "float64")
    ell_range = (310, 3410)
    beam = fl.gaussian_beam(2.0)
    for weights in (None, UNLENSED):
        estimator = fl.QuadraticEstimator(grid, 4.0, *ell_range, pairs, beam=beam, weights=weights)
        for mode in [(0, 1), (2, 3), (-5, 4), (10, 0), (-9, 11)]:
            expected = [
                compute_direct_n0(grid, mode, estimator.pairs, ell_range, weights or LENSED, is_curl)
                for is_curl in (False, True)
            ]
            np.testing.assert_allclose([estimator.n0[mode], estimator.curl_n0[mode]], expected, rtol=1e-6)


@pytest.mark.parametrize("pairs", PAIR_SELECTIONS)
@pytest.mark.parametrize("shape", [(36, 45), pytest.param((60, 60), marks=pytest.mark.long)])
def test_estimator_has_unit_response_and_noise_equal_to_n0(shape, pairs):
    grid = fl.Grid(shape, (4.0, -3.5))
    fine_grid = resample_grid(grid, tuple(length * 4 // 3 for length in shape))
    rng = np.random.default_rng(1)
    cmb = fl.covariance(fine_grid, **{name: LENSED[name] for name in SPECTRUM_NAMES}).sample(rng, (200,))
    phi = 0.1 * fl.covariance(grid, PP=lambda ell: UNLENSED["PP"](ell) * (ell < 2400)).sample(rng, (200,))
    estimator = fl.QuadraticEstimator(grid, 3.0, 200, 2500, pairs)

    # The difference between potentials of opposite signs cancels the Gaussian noise of each realization.
    fine_phi = resample_field(phi, fine_grid)
    positive, negative = (resample_field(fl.LenseFlow(sign * fine_phi) @ cmb, grid) for sign in (1, -1))
    whitening = fl.fourier_filter(grid, np.where(grid.ell < 2400, estimator.n0, np.inf) ** -0.5)
    truth = whitening @ phi
    lensing_response = whitening @ (estimator(positive) - estimator(negative)) / 2
    curl_response = whitening @ (estimator.curl(positive) - estimator.curl(negative)) / 2
    assert compute_regression_slope(lensing_response, truth) == pytest.approx(1, abs=0.04)
    assert abs(compute_regression_slope(curl_response, truth)) < 0.05

    noise_power = (3 * np.pi / 10800) ** 2
    noise = fl.covariance(grid, TT=noise_power / 2, EE=noise_power, BB=noise_power).sample(rng, (200,))
    maps = resample_field(cmb, grid) + noise
    for estimate, n0 in ((estimator(maps), estimator.n0), (estimator.curl(maps), estimator.curl_n0)):
        spectra = fl.power_spectrum(fl.fourier_filter(grid, n0**-0.5) @ estimate, bins=[1, 1000, 2000, 2600])
        np.testing.assert_allclose(spectra.cl.mean(axis=0), 1, atol=0.04)


def test_curl_estimator_has_unit_response_to_curl_deflection():
    grid = fl.Grid((40, 48), (4.0, -4.0), "float64")
    rng = np.random.default_rng(2)
    cmb = fl.covariance(grid, TT=lambda ell: LENSED["TT"](ell) * (ell < 2200)).sample(rng, (30,))
    omega = fl.covariance(grid, PP=lambda ell: 1e-16 * (ell < 450)).sample(rng, (30,))

    def differentiate(field, wavenumbers):
        return np.fft.irfft2(1j * wavenumbers * field.to(fl.Fourier).array, grid.shape)

    perturbation = fl.Map(
        differentiate(omega, grid.lx) * differentiate(cmb, grid.ly)
        - differentiate(omega, grid.ly) * differentiate(cmb, grid.lx),
        grid,
    )
    estimator = fl.QuadraticEstimator(grid, 3.0, 100, 2200, "TT")
    response = (estimator.curl(cmb + perturbation) - estimator.curl(cmb - perturbation)) / 2
    assert compute_regression_slope(response, omega) == pytest.approx(1, abs=0.1)


def test_batched_estimate_with_l_max_matches_low_pass_of_single_estimate(backend):
    host_grid = fl.Grid((20, 27), 4.0)
    maps = fl.Space(host_grid, (0, 2)).white_noise(0, (2, 3))
    full_estimator = fl.QuadraticEstimator(host_grid, 5.0, 200, 2500, "MV")
    truncated_estimator = fl.QuadraticEstimator(
        host_grid.replace(backend=backend), 5.0, 200, 2500, "MV", L_max=900
    )
    expected = flatten_pixels(
        fl.fourier_filter(host_grid, lambda ell: ell < 900) @ full_estimator(maps[1, 2])
    )
    actual = flatten_pixels(truncated_estimator(maps.to_backend(backend))[1, 2])
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.std())


def test_unlensed_spectra_are_lensed_unless_passed_as_weights():
    def compute_n0(**options):
        return fl.QuadraticEstimator(fl.Grid(16, 4.0), 2.0, 200, 2500, "EE", **options).n0[1, 1]

    default_n0 = compute_n0()
    assert compute_n0(spectra=UNLENSED) == default_n0
    assert compute_n0(weights=UNLENSED) != default_n0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"pairs": "QU"}, "no estimator 'QU'"),
        ({"pairs": []}, "at least one pair"),
        ({"ell_max": 5000}, "at most 2700"),
        ({"noise": 0.0}, "positive"),
        ({"beam": 0.0}, "beam must be positive for some mode of E"),
        ({"pairs": "BB", "weights": UNLENSED}, "no weight"),
        ({"pairs": "TT", "spectra": Spectra({"EE": LENSED["EE"]}, True)}, "no TT spectrum"),
        ({"pairs": "TE"}, "needs T, which a QUMap lacks"),
    ],
)
def test_invalid_argument_raises_input_error_naming_cause(options, expected_message):
    grid = fl.Grid(16, 4.0)
    arguments = {"noise": 2.0, "ell_min": 200, "ell_max": 2500} | options
    with pytest.raises(fl.InputError, match=expected_message):
        fl.QuadraticEstimator(grid, **arguments)(fl.Space(grid, 2).zeros())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pair", ["TT", pytest.param("TE", marks=pytest.mark.long), "EE", "TB", "EB"])
def test_n0_matches_symlens_on_full_size_grid(pair):
    import symlens

    grid = fl.Grid(260, 3.0)
    arguments, masks = symlens_reference.build_symlens_arguments(grid)
    compute_symlens_n0 = symlens.N_l if pair == "TE" else symlens.N_l_optimal
    expected = compute_symlens_n0(*arguments, "hu_ok", pair, **masks)[:, : grid.fourier_shape[1]]
    # symlens returns the noise of kappa, with a different convention in each function.
    ell = grid.ell
    phi_to_kappa = ell**3 * (ell if pair == "TE" else ell + 1) / 4
    # Its convolutions alias above this multipole.
    is_compared = (ell > 0) & (ell < 2 * (grid.nyquist - symlens_reference.ELL_MAX))
    actual = symlens_reference.build_estimator(grid, pair).n0[is_compared] * phi_to_kappa[is_compared]
    np.testing.assert_allclose(actual, expected[is_compared], rtol=0.01)
