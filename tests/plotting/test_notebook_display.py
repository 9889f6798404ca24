import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import fieldlens as fl
from tests.surveys import build_mask_with_hole

SETUP = """
from fieldlens.fields import Grid, Space
from fieldlens.plotting.maps import plot_maps
field = Space(Grid(8, 3)).white_noise(0)
"""
IMAGE_COUNTS_BY_CELL = {
    SETUP: 0,
    "plot_maps({'before pyplot is loaded': (field, '')})": 1,
    "field.plot()": 1,
    "figure = field.plot()": 1,
    "field.plot()\nfield.plot()": 2,
    "report_figure = plot_maps({'not shown': (field, '')})": 0,
    "report_figure": 1,
}


def test_notebook_displays_each_figure_once(monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, IMAGE_COUNTS_BY_CELL)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    image_counts = [
        sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in notebook.cells
    ]
    assert image_counts == list(IMAGE_COUNTS_BY_CELL.values())


def decode_thumbnails(field):
    encoded_images = re.findall(r"base64,([^\"]+)", field._repr_html_())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(png))).convert("RGBA")) for png in encoded_images]


def test_field_html_contains_description_and_thumbnail_per_component():
    pixels = np.ones((3, 2, 4, 6))
    pixels[0, 0, 0, 0] = np.nan
    pixels[0, 1] = -1
    field = fl.QUMap(pixels, fl.Grid((4, 6), 3.0))
    q, u = decode_thumbnails(field)
    assert "QUMap: batch (3,), Grid(shape=(4, 6)" in field._repr_html_()
    assert np.argwhere(q[..., 3] == 0).tolist() == [[3, 0]]
    assert (q[0, 0, :3].argmax(), u[0, 0, :3].argmax()) == (0, 2)  # red and blue


def test_thumbnail_of_large_field_is_subsampled():
    field = fl.Space(fl.Grid((600, 300), 3.0)).white_noise(0).to(fl.Fourier)
    assert [image.shape for image in decode_thumbnails(field)] == [(86, 43, 4)]


def test_latex_shows_parameters_of_named_and_custom_operators():
    class CustomRotation(fl.Operator):
        def __init__(self, angle):
            self.angle = angle

    assert (
        CustomRotation(2 * fl.Parameter("alpha", 0.0)).to_latex()
        == r"\mathrm{CustomRotation}\left(2\,\alpha\right)"
    )
    grid = fl.Grid(12, 5.0)
    survey = fl.Survey(
        build_mask_with_hole(grid), fl.gaussian_beam(1.0), 5.0, 100, 2000, fl.fiducial_spectra()
    )
    posterior = survey.posterior(
        survey.primary_channel.space.zeros(), ["A_phi", "eps_Q"], fl.Space(grid).white_noise(0)
    )
    for expected_latex in (r"C_{\phi}\left(A_{\phi}\right)", r"\epsilon_{Q}\,t_{Q}", r"\; C_{n}\right)"):
        assert expected_latex in posterior.to_latex()
