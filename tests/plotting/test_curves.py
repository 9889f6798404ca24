import io

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

from fieldlens.errors import InputError
from fieldlens.plotting.chains import plot_chi_squared, plot_convergence, plot_parameters
from fieldlens.plotting.corner import plot_corner
from fieldlens.plotting.quadratic import plot_forecast_gains
from fieldlens.plotting.spectra import plot_spectra

INVALID_MATHTEXT = r"_a $\notmath{$"


def get_artists_by_label(axes):
    handles, labels = axes.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


def test_plot_parameters_draws_traces_and_histogram_per_parameter():
    values = np.linspace(0, 1, 303).reshape(3, 101)
    figure = plot_parameters({"A_phi": values, "P_cal": values[:1]}, truths={"A_phi": 1.2})
    trace, histogram, other_trace, other_histogram = figure.axes
    assert (trace.get_ylabel(), other_histogram.get_xlabel()) == (r"$A_\phi$", r"$P_\mathrm{cal}$")
    assert_array_equal([line.get_ydata() for line in trace.lines[:3]], values)
    artists = get_artists_by_label(histogram)
    assert artists["mean 0.50"].get_xdata()[0] == pytest.approx(0.5)
    assert_allclose(artists["68%"].get_bbox().intervalx, [0.16, 0.84], atol=0.002)
    assert artists["truth"].get_xdata()[0] == 1.2 < histogram.get_xlim()[1]
    assert sum(bar.get_width() * bar.get_height() for bar in histogram.containers[0]) == pytest.approx(1)
    assert len(other_trace.lines) == 1
    assert "truth" not in get_artists_by_label(other_histogram)


def test_plot_chi_squared_draws_traces_over_sigma_bands():
    values = np.array([[990.0, 1010, 1500], [1000, 995, 1005]])
    (axes,) = plot_chi_squared(values, expected=1000, sd=20, mean_label="mean (PTE 0.5)").axes
    wide, narrow = axes.patches
    assert [band.get_bbox().intervaly.tolist() for band in (wide, narrow)] == [[940, 1060], [980, 1020]]
    assert narrow.get_facecolor() < wide.get_facecolor()
    assert_array_equal([line.get_ydata() for line in axes.lines[:-1]], values)
    assert get_artists_by_label(axes)["mean (PTE 0.5)"].get_ydata()[0] == pytest.approx(values.mean())
    assert axes.get_ylim()[0] <= 940 < 1500 <= axes.get_ylim()[1]


def test_plot_convergence_draws_positive_differences_from_final_value():
    (axes,) = plot_convergence([-np.inf, -1100, -110, -99, -101, -100]).axes
    assert axes.get_yscale() == "log"
    assert axes.lines[0].get_xydata().tolist() == [[1, 1000], [2, 10], [4, 1]]


def test_plot_spectra_skips_negative_values_and_clips_theory_range():
    ell = np.arange(10_000.0)
    measured = {"EE": ([np.nan, 100, 200, 400], [np.nan, 4, -1, 1]), "BB": ([100, 400], [0.1, 0.2])}
    (axes,) = plot_spectra(measured, "C", theory=(ell, 5 * np.exp(-ell / 200))).axes
    assert (axes.get_xscale(), axes.get_yscale(), axes.get_ylabel()) == ("log", "log", "C")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["EE", "BB", "theory"]
    assert_array_equal(axes.lines[0].get_xydata(), [[100, 4], [200, np.nan], [400, 1]])
    assert axes.lines[2].get_ydata()[199] == pytest.approx(5 / np.e)
    assert 400 < axes.get_xlim()[1] < 500
    assert axes.get_ylim()[0] > 0.01


def test_plot_forecast_gains_with_one_noise_level_has_finite_axis_range():
    gain = {"sd": 1.1, "noise_200": 1.2, "sd_error": 0.1, "noise_200_error": 0.1}
    figure = plot_forecast_gains({}, {"survey": {"noise": 4.0, "analytic_gain": gain, "gain": gain}})
    minimum, maximum = figure.axes[0].get_xlim()
    assert minimum < 3 < 5 < maximum


def test_corner_contours_of_gaussian_draws_have_expected_radii(rng):
    draws = {"x": rng.normal(size=(4, 2500)), "y": rng.normal(5, 2, size=(4, 2500))}
    x_axes, joint_axes, y_axes = plot_corner(draws, {"y": 4.0}).axes
    assert (joint_axes.get_xlabel(), joint_axes.get_ylabel(), y_axes.get_xlabel()) == ("x", "y", "y")
    assert x_axes.get_xlim() == joint_axes.get_xlim()
    assert joint_axes.lines[-1].get_ydata()[0] == y_axes.lines[-1].get_xdata()[0] == 4
    contours = joint_axes.collections[-1].get_paths()
    radii = [np.hypot(*((contour.vertices - [0, 5]) / [1, 2]).T).mean() for contour in contours]
    assert_allclose(radii, np.sqrt(-2 * np.log([0.05, 0.32])), rtol=0.06)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make_figure",
    [
        lambda: plot_parameters({INVALID_MATHTEXT: [[1.0, np.nan, 2.0]]}),
        lambda: plot_parameters({"stuck": np.full((2, 30), 0.1), "nearly": [[1.0, np.nextafter(1, 2)]]}),
        lambda: plot_chi_squared([[5.0]], 5, 0),
        lambda: plot_convergence([-3.0]),
        lambda: plot_corner({INVALID_MATHTEXT: np.array([[1.0]]), "second": np.array([[2.0]])}),
        lambda: plot_corner({"stuck": np.full((2, 30), 0.1), "moving": np.arange(60.0).reshape(2, 30)}),
        lambda: plot_spectra({INVALID_MATHTEXT: ([100], [1])}, r"$C_\ell$"),
        lambda: plot_spectra({"nothing": ([100, 200], [0, -1])}, "C"),
        lambda: plot_spectra({"nothing": ([100, 200], [0, -1])}, "C", ([1, 1000], [1, 2])),
    ],
)
def test_degenerate_input_renders_without_pyplot_or_warnings(make_figure):
    figure_numbers = pyplot.get_fignums()
    png = io.BytesIO()
    make_figure().savefig(png, dpi=30)
    assert png.getvalue().startswith(b"\x89PNG")
    assert pyplot.get_fignums() == figure_numbers


@pytest.mark.parametrize(
    ("make_figure", "expected_message"),
    [
        (lambda: plot_parameters({}), "draws must contain at least one parameter"),
        (
            lambda: plot_parameters({"beta": np.zeros((2, 5, 3))}),
            r"beta must have shape \(chains, draws\); got \(2, 5, 3\)",
        ),
        (lambda: plot_chi_squared(np.empty((2, 0)), 1, 1), "must include a finite value"),
        (lambda: plot_corner({}), "draws must contain at least one parameter"),
        (lambda: plot_convergence([]), "one number per iteration"),
        (lambda: plot_spectra({}, "C"), "spectra must contain at least one curve"),
        (lambda: plot_spectra({"EE": ([1, 2], [1])}, "C"), "'EE' must have one value per multipole"),
    ],
)
def test_invalid_arguments_raise_input_error(make_figure, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_figure()
