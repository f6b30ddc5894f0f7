"""The lock on an output_dir."""

import errno
import fcntl
import os
import signal

import pytest

import engine
from engine.runs import folder
from tests.support.ranks import CONTEXT


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)


def test_a_refused_run_leaves_the_lock_in_force(tmp_path):
    with folder.locked(tmp_path):
        for _ in range(2):
            with pytest.raises(engine.InputError, match=f"another run .process {os.getpid()}"), folder.locked(tmp_path):
                pass


def test_the_lock_leaves_no_file_and_no_empty_folder(tmp_path):
    with folder.locked(tmp_path / "unused/run"), folder.locked(tmp_path / "used"):
        (tmp_path / "used/result").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "used", tmp_path / "used/result"]


def die_while_locked(path):
    with folder.locked(path):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_does_not_block_the_next(tmp_path):
    process = CONTEXT.Process(target=die_while_locked, args=[tmp_path])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with folder.locked(tmp_path):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_only_gets_a_warning(tmp_path, monkeypatch, said, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / ".lock").touch()
    with folder.locked(tmp_path):
        assert "cannot be locked" in said.text


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(engine.InputError, match="cannot be written"), folder.locked(tmp_path / "file/run"):
        pass
