"""The entry from Python takes just the feeds that suit the variant, and leaks nothing."""

import pickle
import sys

import numpy as np
import pytest

from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.ir.guards import Guard
from recurro.lower.kernels import Map, Store
from recurro.lower.scalar import Load, new_axis
from support.programs import Sketch, call

N, K = Symbol("n"), Symbol("k", 2, 10)
X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def executable():
    """Takes x of shape (n, 3) with n other than 5, and the pair (16, k). Repeats -x, k times."""
    sketch, copy, i = Sketch(), new_axis("copy", K.dim), new_axis("i", 3 * N.dim)
    x = sketch.input(N.dim, 3)
    sketch.input(2, dtype=DType.I64, values=(16, K.dim))
    store = Store(sketch.output(K.dim, N.dim, 3), copy.dim * 3 * N.dim + i.dim, call("neg", Load(x, i.dim)))
    return sketch.compile(Map((copy, i), (store,)), guards=[Guard(N.dim - 5, "!=")]).executable


def feeds(x=X, pair=(16, 2)):
    return {"x0": x, "x1": np.array(pair, np.longlong)}


def test_it_returns_fresh_outputs_by_name(executable):
    first, second = (
        executable.try_run(feeds()),
        executable.try_run(pickle.loads(pickle.dumps(feeds(pair=(16, 3))))),
    )
    assert list(first) == ["y0"] and first["y0"].flags.owndata
    np.testing.assert_array_equal(first["y0"], [-X] * 2)
    np.testing.assert_array_equal(second["y0"], [-X] * 3)


DECLINED = {
    "no dict": [X],
    "a missing input": {"x0": X},
    "a wrong name": {"x0": X, "other": np.array([16, 2])},
    "an extra input": feeds() | {"other": X},
    "a list": feeds(X.tolist()),
    "a subclass": feeds(np.ma.array(X)),
    "another dtype": feeds(X.astype(np.int32)),
    "swapped bytes": feeds(X.astype(">f4")),
    "strides": feeds(np.asfortranarray(X)),
    "misalignment": feeds(np.zeros(49, np.uint8)[1:].view(np.float32).reshape(4, 3)),
    "another rank": feeds(X[None]),
    "another size": feeds(X.reshape(3, 4)),
    "a size below its symbol's bound": feeds(X[:1]),
    "a failed guard": feeds(np.zeros((5, 3), np.float32)),
    "another pinned value": feeds(pair=(8, 2)),
    "a value above its symbol's bound": feeds(pair=(16, 11)),
    "too few pinned values": feeds(pair=()),
}


@pytest.mark.parametrize("fault", DECLINED)
def test_it_declines(executable, fault):
    assert executable.try_run(DECLINED[fault]) is None


def test_it_keeps_no_reference(executable):
    good, bad = feeds(), feeds(pair=(8, 2))
    watched = (X, good, good["x1"], bad["x1"], X.dtype)
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        executable.try_run(good), executable.try_run(bad)
    after = list(map(sys.getrefcount, watched))
    assert after == before
    output, fresh = executable.try_run(good)["y0"], np.empty(1)
    assert sys.getrefcount(output) == sys.getrefcount(fresh)


def test_run_fills_the_buffers_it_is_given(executable):
    out = np.empty((2, 4, 3), np.float32)
    assert executable.run(list(feeds().values()), {N: 4, K: 2}, [out], None)[0] is out
    np.testing.assert_array_equal(out, [-X] * 2)
