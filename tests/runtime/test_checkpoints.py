import numpy as np
import pytest

import fieldlens as fl
from fieldlens.runtime import CheckpointStore


def save_checkpoints(directory, *indices):
    store = CheckpointStore(directory)
    for index in indices:
        store.save({"index": index, "maps": [np.full(500, index, np.complex64)]})
    return sorted(directory.glob("*.npz"))


def test_load_returns_saved_tree_exactly(tmp_path, rng):
    arrays = [rng.normal(size=(2, 3)), np.array(True), np.array(0.1, np.float32)]
    json_values = {"state": rng.bit_generator.state, "third": 1 / 3, "nothing": None}
    CheckpointStore(tmp_path).save({"arrays": arrays, "json_values": json_values})
    tree = CheckpointStore(tmp_path).load()
    assert tree["json_values"] == json_values
    for actual, expected in zip(tree["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_save_keeps_only_last_two_checkpoints(tmp_path):
    assert [path.name for path in save_checkpoints(tmp_path, 1, 2, 3)] == ["00000002.npz", "00000003.npz"]


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[:900], lambda data: b"", lambda data: data[:2000] + b"x" + data[2001:]],
    ids=["truncated", "empty", "one byte"],
)
def test_corrupt_checkpoint_warns_and_falls_back_to_previous_one(tmp_path, corrupt_bytes):
    _, last_path = save_checkpoints(tmp_path, 1, 2)
    last_path.write_bytes(corrupt_bytes(last_path.read_bytes()))
    store = CheckpointStore(tmp_path)
    with pytest.warns(fl.CheckpointWarning, match="00000002.npz is corrupt.*from 00000001.npz"):
        assert store.load()["index"] == 1
    store.save({})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00000001.npz", "00000003.npz"]


def test_load_raises_if_all_checkpoints_are_corrupt(tmp_path):
    for path in save_checkpoints(tmp_path, 1, 2):
        path.write_bytes(b"")
    with pytest.raises(fl.InputError, match=r"00000002.npz is corrupt.*00000001.npz is corrupt"):
        CheckpointStore(tmp_path).load()


def test_load_rejects_pickled_array(tmp_path):
    text = b'{"format": 1, "tree": {"array": "0"}}'
    np.savez(tmp_path / "00000001.npz", json=np.frombuffer(text, np.uint8), **{"0": np.array([{}], object)})
    with pytest.raises(fl.InputError, match="corrupt"):
        CheckpointStore(tmp_path).load()


def test_load_rejects_later_format_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fieldlens.runtime.checkpoints.FORMAT_VERSION", 99)
        save_checkpoints(tmp_path, 1)
    with pytest.raises(fl.InputError, match=r"format 99.*upgrade"):
        CheckpointStore(tmp_path).load()
