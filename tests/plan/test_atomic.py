"""A file is replaced whole, and a writer that is killed leaves nothing behind for good."""

import os
import signal
import subprocess
import sys

import pytest

from recurro.plan.atomic import replacing

KILLED = """import os, pathlib, sys
from recurro.plan.atomic import replacing
{}
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


def kill_a_writer(path, setup=""):
    assert subprocess.run([sys.executable, "-c", KILLED.format(setup), path]).returncode == -signal.SIGKILL


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_killed_writer_leaves_the_old_file_and_nothing_else(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        pytest.skip("the file system has no files without a name")
    (tmp_path / "plan").write_bytes(b"old")
    kill_a_writer(tmp_path / "plan")
    assert contents(tmp_path) == {"plan": b"old"}


def test_where_drafts_need_names_the_next_writer_removes_a_dead_one_and_spares_a_live_one(
    tmp_path, monkeypatch
):
    monkeypatch.delattr(os, "O_TMPFILE")
    (tmp_path / "download.part").write_bytes(b"not ours")
    with replacing(tmp_path / "slow") as slow:
        slow.write(b"slow")
        kill_a_writer(tmp_path / "plan", "del os.O_TMPFILE")
        assert len(contents(tmp_path)) == 3
        with replacing(tmp_path / "quick") as quick:
            quick.write(b"quick")
    assert contents(tmp_path) == {"download.part": b"not ours", "quick": b"quick", "slow": b"slow"}
