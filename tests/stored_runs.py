"""The runs that commit 275926e stored, made by scripts/make_stored_runs.py."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

import fieldlens as fl
from fieldlens.cli import main
from scripts.make_stored_runs import COMMAND_ARGUMENTS

ARCHIVE = Path(__file__).parent / "fixtures" / "runs-275926e.tar.xz"


def skip_figure_rendering(monkeypatch):
    """Build the figures of reports but do not render them, which takes longer than a small run."""
    monkeypatch.setattr("fieldlens.pipeline.reporting.html_report.Section.png", "")


@dataclass
class StoredRuns:
    """Each run is a subdirectory of the working directory, named by a key of ``COMMAND_ARGUMENTS``."""

    capsys: pytest.CaptureFixture

    def run_command(self, name, *options, out=None):
        """Repeat the command that made a run. Returns the exit status, standard output and standard error.

        An option that is given again overrides the original one, as ``"--steps", "9"`` does.
        """
        status = main([*COMMAND_ARGUMENTS[name].split(), "--out", out or name, "--quiet", *options])
        return status, *self.capsys.readouterr()

    def read_summary(self, name):
        return json.loads(Path(name, "summary.json").read_text())

    def read_files(self, name):
        """Return the content of every file under a directory, by relative path."""
        paths = [path for path in Path(name).rglob("*") if path.is_file()]
        return {path.relative_to(name).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def stored_runs(tmp_path, capsys, monkeypatch):
    """Extracts every run into a temporary working directory."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    skip_figure_rendering(monkeypatch)
    with fl.using_threads(1):  # no workers, which take seconds to start
        yield StoredRuns(capsys)
