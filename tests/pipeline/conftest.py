import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import fieldlens as fl
from fieldlens.cli import main
from fieldlens.io import patch_wcs
from tests.stored_runs import skip_figure_rendering, stored_runs  # noqa: F401

CONFIG = """\
[data]
maps = "data.fits"
mask = "mask.fits"
beam = 1.0
noise = 2.0
ell_min = 200
ell_max = 2000
"""


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


def snapshot_directory(directory):
    """Return the modification time and the content of every path under a directory."""
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes() if path.is_file() else None)
        for path in directory.rglob("*")
    }


def update_config(path, **tables):
    """Add or overwrite keys in the tables of a configuration file. A value of None deletes its key."""
    document = tomllib.loads(path.read_text())
    for name, changes in tables.items():
        table = document.get(name, {}) | changes
        document[name] = {key: value for key, value in table.items() if value is not None}
    path.write_text(tomli_w.dumps(document))


@dataclass
class SurveyFiles:
    """A small survey on disk, on which commands can be run."""

    directory: Path
    data: fl.QUMap
    mask: fl.Map
    kappa: fl.Map
    capsys: pytest.CaptureFixture

    @property
    def config_path(self):
        return self.directory / "analysis.toml"

    def write_map(self, name, field, unit="uK"):
        fl.write_map(self.directory / name, field, unit, overwrite=True)

    def edit_config(self, old, new):
        text = self.config_path.read_text()
        assert old in text
        self.config_path.write_text(text.replace(old, new))

    def run_command(self, command, *options, out="out"):
        """Return the exit status, the standard output and the standard error."""
        if command == "map" and not options:
            options = ["--joint"]  # the marginal MAP takes longer
        status = main(
            [command, str(self.config_path), "--out", str(self.directory / out), "--quiet", *options]
        )
        return status, *self.capsys.readouterr()

    def read_summary(self, out="out"):
        return read_summary(self.directory / out)

    def read_kappa(self, out="out"):
        return fl.read_map(self.directory / out / "kappa.fits")


@pytest.fixture
def short_warmup(monkeypatch):
    monkeypatch.setattr("fieldlens.inference.mcmc.adaptive_hmc.AdaptiveHmcSampler.default_warmup", 4)


@pytest.fixture
def fast_runs(monkeypatch):
    """Disables oversampling, figure rendering and worker processes, which dominate the time of small runs."""
    skip_figure_rendering(monkeypatch)
    monkeypatch.setattr("fieldlens.instrument.oversampling.MAX_ALIASING_SIGMAS", np.inf)
    with fl.using_threads(1):
        yield


@pytest.fixture
def survey_files(tmp_path, capsys, fast_runs):
    grid = fl.Grid((46, 53), (5.0, -5.0))
    grid = grid.replace(wcs=patch_wcs(grid, (20.0, -55.0)))
    full_mask = fl.Map(np.ones(grid.shape), grid)
    survey = fl.Survey(full_mask, fl.gaussian_beam(1.0), 2.0, 0, grid.nyquist, fl.fiducial_spectra())
    simulation = survey.posterior(fl.Space(grid, 2).zeros()).simulate(4)
    mask = fl.Map(np.pad(np.ones((30, 37)), 8), grid)
    files = SurveyFiles(tmp_path, simulation["d"].to(fl.QUMap), mask, fl.kappa(simulation["phi"]), capsys)
    files.write_map("data.fits", files.data)
    files.write_map("mask.fits", mask, None)
    files.config_path.write_text(CONFIG)
    return files
