import numpy as np
import pytest

import fieldlens as fl
from fieldlens.runtime.array_store import ArrayStore


@pytest.mark.parametrize("size", [0, 3, 35, 200])
def test_truncated_entry_is_absent_and_can_be_replaced(tmp_path, size):
    store = ArrayStore(tmp_path)
    store["entry"] = {"values": np.arange(100)}
    path = tmp_path / "entry.npz"
    path.write_bytes(path.read_bytes()[:size])
    assert "entry" not in store
    store["entry"] = {"values": np.arange(3)}
    assert list(store["entry"]["values"]) == [0, 1, 2]


@pytest.mark.parametrize(
    "write_user_file",
    [lambda path: np.savez(path, values=np.ones(3), format=1), lambda path: path.write_text("notes")],
    ids=["archive", "text"],
)
def test_user_file_is_not_an_entry_and_is_never_replaced(tmp_path, write_user_file):
    path = tmp_path / "inputs.npz"
    write_user_file(path)
    expected = path.read_bytes()
    store = ArrayStore(tmp_path)
    assert (list(store), store.get("inputs")) == ([], None)
    with pytest.raises(fl.InputError, match=r"inputs\.npz: was not written by fieldlens"):
        store.setdefault("inputs", {"values": np.zeros(3)})
    with pytest.raises(fl.InputError, match="was not written by fieldlens"):
        del store["inputs"]
    assert path.read_bytes() == expected
