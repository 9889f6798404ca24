import json

import numpy as np
import pytest

import fieldlens as fl
from fieldlens.io.chains.datatree import build_chain


@pytest.fixture
def chain(rng):
    parameters = {"A_phi": rng.normal(size=(2, 30)), "beta": rng.normal(size=(2, 30, 3))}
    statistics = {"lp": rng.normal(size=(2, 30)), "diverging": rng.random((2, 30)) < 0.1}
    return build_chain(parameters, statistics, {"f": rng.normal(size=(2, 2, 4, 5))}, {}, 0, {"converged": 1})


def test_round_trip_preserves_the_chain_and_leaves_no_temporary_file(chain, tmp_path):
    fl.write_chain(tmp_path / "chain.zarr", chain)
    assert fl.read_chain(tmp_path / "chain.zarr").identical(chain)
    assert [path.name for path in tmp_path.iterdir()] == ["chain.zarr"]


def test_arviz_summarizes_the_stored_chain(chain, tmp_path):
    import arviz
    import xarray

    fl.write_chain(tmp_path / "chain.zarr", chain)
    stored = xarray.open_datatree(tmp_path / "chain.zarr", engine="zarr")
    np.testing.assert_array_equal(stored.posterior.dataset["A_phi"], chain["posterior"]["A_phi"])
    assert list(arviz.summary(stored).index) == ["A_phi", "beta[0]", "beta[1]", "beta[2]"]


def test_write_chain_rejects_an_existing_path(chain, tmp_path):
    (tmp_path / "chain.zarr").mkdir()
    with pytest.raises(fl.InputError, match="already exists"):
        fl.write_chain(tmp_path / "chain.zarr", chain)


def test_read_chain_rejects_a_later_format_version(chain, tmp_path):
    chain.attrs["fieldlens_chain_format"] = 99
    fl.write_chain(tmp_path / "chain.zarr", chain)
    assert json.loads((tmp_path / "chain.zarr" / ".zattrs").read_text())["fieldlens_chain_format"] == 99
    with pytest.raises(fl.InputError, match=r"format 99.*upgrade"):
        fl.read_chain(tmp_path / "chain.zarr")


@pytest.mark.parametrize("name", ["missing", "."])
def test_read_chain_rejects_a_path_that_is_not_a_chain(tmp_path, name):
    with pytest.raises(fl.InputError, match="not a chain"):
        fl.read_chain(tmp_path / name)
