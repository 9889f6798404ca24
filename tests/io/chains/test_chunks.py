"""A missing or truncated chunk of a chain is an error, and chunks that are all zero are stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray

import fieldlens as fl
from fieldlens.io.chains.datatree import build_chain
from fieldlens.io.chains.zarr_store import ChainStore

SAMPLE_DRAWS = np.array([1, 3, 5])  # the last is beyond the 4 stored draws


def make_chain():
    rng = np.random.default_rng(0)
    statistics = {"lp": rng.normal(size=(2, 4)), "diverging": np.zeros((2, 4), bool)}
    means = {"phi": rng.normal(size=(2, 3, 3)), "B": np.zeros((2, 3, 3))}
    return build_chain({"A_phi": rng.normal(size=(2, 4))}, statistics, means, {}, 0, {})


def open_store(path):
    store = ChainStore(path)
    store.reserve_samples({"phi": ((2, 3, 3), np.float32)}, 0, SAMPLE_DRAWS)
    return store


@pytest.fixture(scope="module")
def running_store(tmp_path_factory):
    store = open_store(tmp_path_factory.mktemp("running") / "chain.zarr")
    for index in range(2):
        store.write_sample(slice(0, 2), index, {"phi": np.full((2, 3, 3), index)})
    store.write(make_chain())
    return store.path


@pytest.fixture
def store_path(running_store, tmp_path):
    return shutil.copytree(running_store, tmp_path / "chain.zarr")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-4])


def test_store_contains_every_chunk_of_arrays_without_a_fill_value(store_path, tmp_path):
    fl.write_chain(tmp_path / "copy.zarr", make_chain())
    for metadata_path in tmp_path.rglob(".zarray"):
        if json.loads(metadata_path.read_text())["fill_value"] is None:
            assert list(metadata_path.parent.glob("0*")), metadata_path
    np.testing.assert_array_equal(
        fl.read_chain(store_path)["posterior_fields"]["phi"][0, :, 0, 0], [0, 1, np.nan]
    )


@pytest.mark.parametrize("corrupt_file", [Path.unlink, truncate_file], ids=["missing", "truncated"])
@pytest.mark.parametrize(
    "chunk",
    ["posterior/A_phi/0.0", "sample_stats/diverging/0.0", "posterior/draw/0", "posterior_fields/phi/1.1.0.0"],
)
def test_corrupt_chunk_is_rejected_until_the_writer_restores_it(store_path, chunk, corrupt_file, recwarn):
    expected = fl.read_chain(store_path).load()
    corrupt_file(store_path / chunk)
    with pytest.raises(fl.InputError, match=f"{chunk} is|or is corrupt"):
        fl.read_chain(store_path)
    open_store(store_path).write(make_chain())
    is_sample = chunk.startswith("posterior_fields")
    if is_sample:
        expected["posterior_fields"]["phi"][1, 1] = np.nan
    assert any(warning.category is fl.CheckpointWarning for warning in recwarn) == is_sample
    assert fl.read_chain(store_path).identical(expected)


@pytest.mark.parametrize("corrupt_file", [Path.unlink, truncate_file], ids=["missing", "truncated"])
@pytest.mark.parametrize("chunk", ["posterior/A_phi/0.0", "posterior_fields/phi/0.0.0.0"])
def test_corrupt_chunk_of_a_compressed_chain_is_rejected(tmp_path, chunk, corrupt_file):
    chain = make_chain()
    samples = (["chain", "draw", "phi_y", "phi_x"], np.random.default_rng(1).normal(size=(2, 2, 8, 8)))
    chain["posterior_fields"] = xarray.Dataset({"phi": samples}, {"draw": SAMPLE_DRAWS[:2]})
    fl.write_chain(tmp_path / "chain.zarr", chain)
    corrupt_file(tmp_path / "chain.zarr" / chunk)
    with pytest.raises(fl.InputError, match=f"{chunk} is|or is corrupt"):
        fl.read_chain(tmp_path / "chain.zarr")


def test_xarray_copy_with_omitted_chunks_is_read(store_path, tmp_path):
    expected = fl.read_chain(store_path)
    expected.to_zarr(tmp_path / "copy.zarr", zarr_format=2)
    assert not (tmp_path / "copy.zarr" / "sample_stats/diverging/0.0").exists()
    assert fl.read_chain(tmp_path / "copy.zarr").identical(expected)


@pytest.mark.filterwarnings("ignore:Object at notes.partial")
def test_writer_deletes_only_the_temporary_files_of_zarr(store_path):
    user_path = store_path / "notes.partial"
    stale_path = store_path / "posterior" / "A_phi" / f"0.{'0f' * 16}.partial"
    for file in (user_path, stale_path):
        file.write_text("content")
    open_store(store_path).write(make_chain())
    assert (user_path.exists(), stale_path.exists()) == (True, False)
