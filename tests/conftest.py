from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from tests.devices import fake_cupy

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory of external reference data beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("../shared does not exist")
    return directory


@pytest.fixture
def rng():
    return np.random.default_rng(2021)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the cuda backend on a real GPU, not on the fake CuPy"
    )
    parser.addoption(
        "--skip-missing-packages", action="store_true", help="skip tests that import a missing package"
    )


def _skip_if_package_missing(report, error, location, config):
    if config.getoption("--skip-missing-packages") and isinstance(error, ModuleNotFoundError):
        report.outcome = "skipped"
        report.longrepr = (str(location), 0, f"Skipped: needs {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    error = report.call.excinfo.value.__cause__ if report.failed else None
    return _skip_if_package_missing(report, error, collector.path, collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    error = call.excinfo.value if call.excinfo else None
    return _skip_if_package_missing(report, error, item.nodeid, item.config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker("cuda")


@pytest.fixture(scope="session")
def cuda(request):
    """The name of the CUDA backend, which runs on a GPU or on the fake CuPy."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--gpu"):
            fake_cupy.install(patch)
        yield "cuda"


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    """The name of each backend in turn."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
