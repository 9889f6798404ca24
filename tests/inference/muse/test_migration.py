"""A MUSE store of layout version 1 resumes."""

import shutil
from pathlib import Path

import pytest

import fieldlens as fl
from fieldlens.inference.muse.score import ScoreEvaluator
from fieldlens.runtime.array_store import ArrayStore
from tests.inference.linear_models import build_variance_posterior
from tests.inference.muse.bandpower_model import SERIAL

# The store of ``muse(build_variance_posterior(), simulations=20)`` at commit 275926e, and its point.
LAYOUT_1_ARCHIVE = Path(__file__).parents[2] / "fixtures" / "muse_layout_1.tar.xz"
LAYOUT_1_POINT = {"offset": 1.5080170081750865, "red": 0.049479512589248535, "white": 9.452152743339681}


def test_layout_1_store_resumes_at_its_original_point(tmp_path, monkeypatch):
    shutil.unpack_archive(LAYOUT_1_ARCHIVE, tmp_path, filter="data")
    original_keys = set(ArrayStore(tmp_path))
    result = fl.muse(build_variance_posterior(), simulations=20, out=tmp_path, **SERIAL)
    assert result.point == pytest.approx(LAYOUT_1_POINT, rel=1e-9)
    assert all(key.startswith(("point", "displaced")) for key in set(ArrayStore(tmp_path)) - original_keys)
    monkeypatch.setattr(ScoreEvaluator, "__call__", None)
    assert fl.muse(build_variance_posterior(), simulations=20, out=tmp_path, **SERIAL).mean == result.mean
