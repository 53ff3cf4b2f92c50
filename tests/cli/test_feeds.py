"""Feeds follow the flags, and what the flags leave open is generated so that it fits together."""

import ml_dtypes
import numpy as np
import pytest

from recurro.cli.feeds import make_feeds
from recurro.errors import InputError
from recurro.ir.source import TensorInfo


def declared(**inputs):
    return [TensorInfo(n, np.dtype(dtype), shape) for n, (dtype, shape) in inputs.items()]


LAYER = declared(x=("float32", ("T", "N", 5)), h=("float16", (1, "N", 7)), lengths=("int32", ("N",)))


def feeds_of(inputs=LAYER, given=None, shapes=(), values=(), seed=0):
    return make_feeds(inputs, given or {}, shapes, values, seed)


def shapes_of(feeds):
    return [array.shape for array in feeds.arrays.values()]


def test_with_no_flags_every_input_is_generated_with_its_dtype():
    feeds = feeds_of()
    assert shapes_of(feeds) == [(16, 16, 5), (1, 16, 7), (16,)]
    assert [array.dtype for array in feeds.arrays.values()] == ["float32", "float16", "int32"]
    assert list(feeds.generated) == ["x", "h", "lengths"]
    assert feeds.arrays["h"].std() > 0.3
    assert (feeds.arrays["lengths"] == 1).all()


def test_the_seed_decides_the_values():
    first, again, other = (feeds_of(seed=seed).arrays["x"] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    "flags",
    [{"shapes": ["x=2,3,5"]}, {"given": {"x": np.zeros((2, 3, 5), "f")}}, {"values": ["lengths=1,2,2"]}],
)
def test_a_symbol_has_one_size_in_all_inputs(flags):
    assert shapes_of(feeds_of(**flags))[1:] == [(1, 3, 7), (3,)]


def test_an_unnamed_dim_takes_the_smallest_size_given():
    inputs = declared(audio=("float32", (None, None)), state=("float32", (2, None, 8)))
    assert shapes_of(feeds_of(inputs, shapes=["audio=4,576"])) == [(4, 576), (2, 4, 8)]


def test_a_value_fills_an_input_or_lists_it():
    inputs = declared(rate=("int64", ()), flag=("bool", (2,)), free=("float32", None))
    inputs += declared(**{"a=b": ("float32", (2, 2))})
    feeds = feeds_of(inputs, values=["rate=16000", "flag=True", "free=0.5", "a=b=1,2,3,4"])
    assert [array.tolist() for array in feeds.arrays.values()] == [16000, [True, True], 0.5, [[1, 2], [3, 4]]]
    assert not feeds.generated


def test_raw_bytes_from_a_file_become_the_declared_bfloat16():
    raw = np.array([1.5, -2], ml_dtypes.bfloat16).view("V2")
    feeds = feeds_of(declared(x=(ml_dtypes.bfloat16, (2,))), given={"x": raw})
    assert feeds.arrays["x"].astype(float).tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"shapes": ["x"]}, "takes a name"),
        ({"shapes": ["y=1"]}, r"'y'.*\['x', 'h', 'lengths'\]"),
        ({"given": {"y": np.zeros(1)}}, "--inputs names 'y'"),
        ({"shapes": ["x=1,-2,5"]}, "must be sizes"),
        ({"shapes": ["x=1,,5"]}, "must be sizes"),
        ({"shapes": ["x=1,2,5", "x=1,2,5"]}, "twice"),
        ({"shapes": ["x=1000000,1000000,5"]}, "too large"),
        ({"shapes": [f"x=0,{10**17},{10**17}"]}, "too large"),
        ({"shapes": ["x=1,1,5"], "given": {"x": np.zeros(1)}}, "both"),
        ({"values": ["lengths=1.5"]}, "int32"),
        ({"values": [f"lengths={2**31}"]}, "int32"),
        ({"values": ["h=1e9"]}, "float16"),
        ({"values": ["x=1,2"]}, "2 values for 'x'"),
        ({"inputs": declared(x=("float32", None))}, "no rank"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, words):
    with pytest.raises(InputError, match=words):
        feeds_of(**flags)
