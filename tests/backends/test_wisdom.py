import numpy as np
import pyfftw
import pytest
from numpy.testing import assert_allclose

from fieldlens.backends import export_plans, wisdom
from fieldlens.backends.fft import PlaneTransform
from fieldlens.backends.wisdom import import_plans


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache directory, with no wisdom in this process."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    original_plans = export_plans()
    pyfftw.forget_wisdom()
    yield tmp_path / "fieldlens"
    pyfftw.forget_wisdom()
    import_plans(original_plans)


def plan_and_check_transform():
    pixels = np.arange(24.0).reshape(1, 4, 6)
    modes = np.empty((1, 4, 4), complex)
    PlaneTransform(1, (4, 6), pixels.dtype).execute_forward(pixels, modes)
    assert_allclose(modes, np.fft.rfft2(pixels), atol=1e-12)


def list_wisdom_entries():
    return sorted(line for text in export_plans() for line in text.splitlines())


def test_cached_plans_are_loaded_and_not_measured_again(cache_directory):
    plan_and_check_transform()
    # A measurement would replace the files.
    inodes = {path.name: path.stat().st_ino for path in cache_directory.iterdir()}
    assert sorted(inodes) == ["fftw-float32.wisdom", "fftw-float64.wisdom"]
    for name in inodes:
        # The link prevents a new file from reusing the inode.
        (cache_directory.parent / name).hardlink_to(cache_directory / name)
    pyfftw.forget_wisdom()
    plan_and_check_transform()
    assert {path.name: path.stat().st_ino for path in cache_directory.iterdir()} == inodes


def plan_large_transform():
    """Return the plan's output, whose last digits identify the algorithm."""
    pixels = np.random.default_rng(0).normal(size=(1, 60, 90))
    modes = np.empty((1, 60, 46), complex)
    PlaneTransform(1, (60, 90), pixels.dtype).execute_forward(pixels, modes)
    return modes


@pytest.mark.parametrize("is_cached_by_old_release", [False, True])
def test_timed_out_plan_is_measured_again_but_kept_by_its_run(
    cache_directory, monkeypatch, is_cached_by_old_release
):
    monkeypatch.setattr(wisdom, "_PLANNING_TIMEOUT_SECONDS", 1e-9)
    expected = plan_large_transform()
    run_plans = export_plans()
    cache_file = cache_directory / "fftw-float64.wisdom"
    assert "TIMEOUT" in run_plans[0]
    assert "TIMEOUT" not in cache_file.read_text()
    if is_cached_by_old_release:
        cache_file.write_text(run_plans[0])

    pyfftw.forget_wisdom()
    monkeypatch.setattr(wisdom, "_PLANNING_TIMEOUT_SECONDS", 1e3)
    plan_large_transform()
    assert "TIMEOUT" not in export_plans()[0]
    assert "rank_geq2" in cache_file.read_text()  # the measured plan of the 2-D transform
    monkeypatch.setattr(wisdom, "_PLANNING_TIMEOUT_SECONDS", 1e-9)
    with wisdom.use_plans(run_plans):
        np.testing.assert_array_equal(plan_large_transform(), expected)


def test_corrupt_cache_is_replaced(cache_directory):
    cache_directory.mkdir()
    for precision in ("float32", "float64"):
        (cache_directory / f"fftw-{precision}.wisdom").write_bytes(b"(fftw \xff\x00 cut sho")
    plan_and_check_transform()
    assert (cache_directory / "fftw-float64.wisdom").read_text() == export_plans()[0]


def test_planning_succeeds_if_cache_is_unwritable(cache_directory):
    cache_directory.write_text("a file at the path of the directory")
    plan_and_check_transform()
    assert cache_directory.is_file()


@pytest.mark.usefixtures("cache_directory")
def test_import_plans_restores_exported_plans():
    plan_and_check_transform()
    plans = export_plans()
    expected = list_wisdom_entries()
    pyfftw.forget_wisdom()
    assert list_wisdom_entries() != expected
    import_plans(plans)
    assert list_wisdom_entries() == expected


def test_export_plans_is_empty_without_pyfftw(monkeypatch):
    plans = export_plans()
    monkeypatch.setattr(wisdom, "import_pyfftw", lambda: None)
    import_plans(plans)
    assert export_plans() == ()
