"""A constant map is worked out right however its loads run through memory."""

import itertools

import numpy as np
import pytest

from recurro.ir.dims import evaluate, maximum, minimum
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.offsets import flat
from recurro.lower.precompute import precompute
from recurro.lower.scalar import Apply, Buffer, Fold, Load, new_axis

AXES = tuple(map(new_axis, "abc", (3, 5, 4)))
A, B, C = (axis.dim for axis in AXES)
OFFSETS = [
    20 * A + 4 * B + C,
    19 * A + minimum(4 * B, 15) + C,
    7 + 20 * minimum(A, 1) - B + 2 * C,
    maximum(9 - 3 * B, 2),
    A * minimum(B, 3) + C,
    (A + B) // 2 + C,
    30 * minimum(B, 3) + C - 2,
]


@pytest.mark.parametrize("offset", OFFSETS, ids=str)
def test_it_reads_each_offset_of_data_that_is_not_aligned(offset):
    """An offset out of bounds, which only a side that is not chosen has, reads the nearest element."""
    data = np.frombuffer(b"?" + np.arange(60, dtype=np.float32).tobytes(), np.float32, offset=1)
    load = Load(Buffer(DType.F32, 60, "constant", data=data), offset)
    got = precompute(Map(AXES, (Store(Buffer(DType.F32, 60), flat(AXES), load),)))
    points = (dict(zip(AXES, x, strict=True)) for x in itertools.product(range(3), range(5), range(4)))
    assert got.tolist() == [min(max(evaluate(offset, x), 0), 59) for x in points]


@pytest.mark.parametrize("kept", [0, 1])
def test_it_folds_the_extremes_along_other_axes(kept):
    data = np.random.default_rng(0).standard_normal((3, 5, 4), np.float32)
    load = Load(Buffer(DType.F32, 60, "constant", data=data.ravel()), flat(AXES))
    spread = Apply("sub", tuple(Fold(function, AXES[kept:], load) for function in ("max", "min")))
    got = precompute(Map(AXES[:kept], (Store(Buffer(DType.F32, 3**kept), flat(AXES[:kept]), spread),)))
    np.testing.assert_array_equal(got, np.ptp(data.reshape(3**kept, -1), 1))
