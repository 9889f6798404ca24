import io

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal

from fieldlens.errors import InputError
from fieldlens.fields import EBFourier, EBMap, Grid, Map, Space
from fieldlens.plotting.maps import plot_maps
from fieldlens.projection.wcs import patch_wcs

GRID = Grid((30, 40), (2, -3), "float64")
POLARIZATION = Space(GRID, 2).white_noise(0)
SCALAR = Space(GRID).white_noise(1)


@pytest.fixture(autouse=True)
def headless_pyplot():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def get_images(figure):
    return [image for axes in figure.axes for image in axes.images]


def get_titles(figure):
    return [image.axes.get_title() for image in get_images(figure)]


def test_plot_field_draws_basis_components_or_requested_components():
    for figure in (POLARIZATION.to(EBFourier).plot(), POLARIZATION.plot("EB")):
        assert get_titles(figure) == ["E", "B"]
        assert_allclose(
            [image.get_array() for image in get_images(figure)], POLARIZATION.to(EBMap).array, atol=1e-12
        )
    assert len(pyplot.get_fignums()) == 2


def test_plot_field_axes_are_in_signed_degrees():
    (image,) = get_images(SCALAR.plot())
    assert (image.axes.get_xlim(), image.axes.get_ylim()) == ((1, -1), (-0.5, 0.5))
    assert (image.origin, image.axes.get_aspect()) == ("lower", 1)


def test_plot_field_draws_row_per_batch_element_and_scale_per_component():
    figure = (np.array([1.0, 5.0]) * POLARIZATION).plot()
    assert get_titles(figure) == ["Q [0]", "U [0]", "Q [1]", "U [1]"]
    first_q, _, second_q, second_u = get_images(figure)
    assert_allclose(second_u.get_array(), 5 * POLARIZATION.array[1])
    assert first_q.get_clim() == second_q.get_clim() != second_u.get_clim()


def test_colour_scale_is_symmetric_and_ignores_outliers_zeros_and_nan():
    pixels = np.zeros(GRID.shape)
    pixels[:10] = 2
    pixels[0, :2] = 1e6, np.nan
    assert get_images(Map(pixels, GRID).plot())[0].get_clim() == (-2, 2)
    assert get_images((0 * SCALAR).plot())[0].get_clim() == (-1, 1)


def test_plot_field_applies_title_unit_limit_and_cmap():
    figure = SCALAR.plot(title="Potential", unit="uK", limit=7, cmap="PuOr")
    (image,) = get_images(figure)
    assert (figure.get_suptitle(), image.colorbar.ax.get_ylabel()) == ("Potential", "uK")
    assert (image.get_clim(), image.get_cmap().name) == ((-7, 7), "PuOr")


@pytest.mark.parametrize("as_field", [False, True])
def test_masked_pixels_are_grey_and_do_not_set_the_scale(as_field):
    mask = np.ones(GRID.shape)
    mask[:15] = 0
    field = Map(np.where(mask, 3, 1000), GRID)
    figure = plot_maps({"one": (field, "uK"), "two": (SCALAR, "")}, Map(mask, GRID) if as_field else mask)
    assert get_titles(figure) == ["one", "two"]
    image = get_images(figure)[0]
    assert_array_equal(image.get_array().mask, mask == 0)
    assert image.get_clim() == (-3, 3)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    x, y = image.axes.transData.transform((0, -0.25)).astype(int)
    assert np.asarray(canvas.buffer_rgba())[-y, x].tolist() == [208, 208, 208, 255]


def test_plot_maps_crops_to_nonzero_pixels_in_degrees_without_wcs():
    region = np.zeros(GRID.shape)
    region[15:27, 10:20] = 0.1
    (image,) = get_images(plot_maps({"map": (SCALAR, "")}, crop_to=region))
    assert_allclose([image.axes.get_xlim(), image.axes.get_ylim()], [(0.5, 0), (0, 0.4)], atol=1e-12)
    assert (image.axes.get_xlabel(), image.axes.get_ylabel()) == ("x [deg]", "y [deg]")


@pytest.mark.parametrize(
    ("centre_deg", "frame", "is_rotated", "expected_labels"),
    [
        ((0.2, -55), "equatorial", False, ("RA", "Dec")),  # crosses RA = 0
        ((120, 0), "galactic", False, ("Galactic longitude", "Galactic latitude")),
        ((40, 20), "equatorial", True, ("Dec", "RA")),
        ((0, -90), "equatorial", False, ("RA", "RA")),
    ],
)
def test_plot_maps_ticks_match_wcs_along_cropped_edges(centre_deg, frame, is_rotated, expected_labels):
    wcs = patch_wcs(GRID, centre_deg, frame)
    if is_rotated:
        wcs.wcs.pc = [[0, 2 / 3], [-3 / 2, 0]]
    region = np.zeros(GRID.shape)
    region[3:, 5:] = 1
    field = Map(SCALAR.array, GRID.replace(wcs=wcs))
    axes = get_images(plot_maps({"map": (field, "")}, crop_to=region))[0].axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == expected_labels
    bottom_edge = wcs.pixel_to_world_values(19.5 - 20 * axes.get_xticks(), 2.5)
    left_edge = wcs.pixel_to_world_values(4.5, 14.5 + 30 * axes.get_yticks())
    for axis, (longitudes, latitudes) in ((axes.xaxis, bottom_edge), (axes.yaxis, left_edge)):
        texts = [label.get_text() for label in axis.get_ticklabels()]
        angles = np.array([float(text[:-1].replace("\N{MINUS SIGN}", "-")) for text in texts])
        expected = latitudes if axis.get_label_text() in ("Dec", "Galactic latitude") else longitudes
        assert len(angles) >= 2
        assert_allclose((angles - expected + 180) % 360, 180, atol=5e-3)


def test_plot_maps_escapes_mathtext_and_opens_no_pyplot_figure():
    figure = plot_maps({r"$\notmath{$": (SCALAR, "$_$")})
    png = io.BytesIO()
    figure.savefig(png, dpi=30)
    assert png.getvalue().startswith(b"\x89PNG")
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize(
    ("make_figure", "expected_message"),
    [
        (lambda: Space(GRID).zeros((3, 3)).plot(), "1 to 8 batch elements; got 9"),
        (lambda: POLARIZATION.plot("T"), "no component 'T'"),
        (lambda: POLARIZATION.plot("P"), "some of T, Q, U, E and B"),
        (lambda: POLARIZATION.plot(limit=-1), "positive"),
        (lambda: POLARIZATION.plot(mask=np.ones((4, 4))), r"mask must have the map's shape \(30, 40\)"),
        (lambda: plot_maps({}), "maps must contain at least one map"),
        (lambda: plot_maps({"QU": (POLARIZATION, "")}), r"maps\['QU'\] must be one scalar field"),
    ],
)
def test_invalid_arguments_raise_input_error_and_open_no_figure(make_figure, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_figure()
    assert pyplot.get_fignums() == []
