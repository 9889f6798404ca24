"""Locks on directories, with and without flock."""

import errno
import os
import re
import shutil
import time

import pytest

import fieldlens as fl
from fieldlens.runtime import lock_directory, locks, write_atomically

ENOTSUPP = 524  # internal to Linux, and returned by some network file systems


def disable_flock(monkeypatch, error_number=errno.ENOSYS):
    def flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", flock)


def set_host_name(monkeypatch, host_name):
    monkeypatch.setattr("socket.gethostname", lambda: host_name)


def write_file(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("result")


@pytest.mark.parametrize("error_number", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, ENOTSUPP])
def test_directory_can_be_locked_again_after_release(tmp_path, monkeypatch, error_number):
    if error_number:
        disable_flock(monkeypatch, error_number)
    for name in ("first", "second"):
        with lock_directory(tmp_path):
            write_file(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == [locks.LOCK_FILE, "first", "second"]


@pytest.mark.filterwarnings("ignore:.*seems to have been killed")
@pytest.mark.parametrize("second_host", ["node1", "node2"])
def test_live_jobs_exclude_each_other_without_flock(tmp_path, monkeypatch, second_host):
    disable_flock(monkeypatch)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 4.0)
    set_host_name(monkeypatch, "node1")
    with lock_directory(tmp_path):
        set_host_name(monkeypatch, second_host)
        message = re.escape(f"another run is writing to it (process {os.getpid()} on node1); wait")
        with pytest.raises(fl.InputError, match=message), lock_directory(tmp_path):
            pass
        write_file(tmp_path / "result")


def test_restart_on_another_host_acquires_lease_of_killed_job(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    set_host_name(monkeypatch, "node1")
    with lock_directory(tmp_path / "live"):
        shutil.copytree(tmp_path / "live", tmp_path / "killed")  # a lease that no thread renews
    set_host_name(monkeypatch, "node2")
    with pytest.warns(UserWarning, match="killed.*on node1"), lock_directory(tmp_path / "killed"):
        write_file(tmp_path / "killed" / "result")


def test_write_is_rejected_after_lease_is_lost(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)

    def write_until_rejected():
        for _ in range(1000):
            write_file(tmp_path / "result")
            time.sleep(0.02)

    with lock_directory(tmp_path):
        (tmp_path / locks.LEASE_FILE).unlink()
        with pytest.raises(fl.InputError, match="lost its lock"):
            write_until_rejected()


def test_locking_removes_abandoned_temporary_files_and_no_others(tmp_path):
    with write_atomically(tmp_path / "result") as temporary_path:
        temporary_path.write_text("incomplete")
        abandoned = shutil.copytree(temporary_path.parent, tmp_path / ".partial-result-abcdefgh")
    user_paths = [tmp_path / name for name in (".partial-result-12345678/result", ".lock", locks.LOCK_FILE)]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    with lock_directory(tmp_path):
        assert not abandoned.exists()
    assert [path.read_text() for path in user_paths] == ["user data"] * 3
