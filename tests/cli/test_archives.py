"""Archives keep any name, hold no pickle, and are written whole or not at all."""

import contextlib
import random

import numpy as np
import pytest

from recurro.cli.archives import check_destination, read_arrays, write_arrays
from recurro.errors import InputError


def test_numpy_reads_back_any_name(tmp_path):
    arrays = {"file": np.arange(3), "allow_pickle": np.array(1.5), "/lstm/out:0": np.array(["a"], object)}
    write_arrays(tmp_path / "out", arrays)
    with np.load(tmp_path / "out") as archive:
        assert {n: archive[n].tolist() for n in archive} == {n: a.tolist() for n, a in arrays.items()}
    assert list(read_arrays(tmp_path / "out")) == list(arrays)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.npz"
    path.write_text("old")
    with pytest.raises(AttributeError):
        write_arrays(path, {"first": np.zeros(3), "second": None})
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_destination_must_be_a_file_in_a_folder(tmp_path):
    with pytest.raises(InputError, match="no folder"):
        check_destination(tmp_path / "absent" / "out.npz")
    with pytest.raises(InputError, match="not a regular file"):
        check_destination(tmp_path)


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="plain arrays"):
        read_arrays(tmp_path / "in.npz")


def test_a_damaged_archive_is_refused_or_read_right(tmp_path):
    path, rng = tmp_path / "in.npz", random.Random(0)
    np.savez_compressed(path, x=np.arange(40))
    sound = path.read_bytes()
    for _ in range(300):
        damaged = bytearray(sound)
        damaged[rng.randrange(len(sound))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        with contextlib.suppress(InputError, OSError):
            assert all(array.tolist() == list(range(40)) for array in read_arrays(path).values())
