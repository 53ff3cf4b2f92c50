"""A symbol's range is narrowed to what its guards allow, and no further."""

import numpy as np
import pytest

import recurro
from recurro.ir.dims import MAX_SIZE, Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph
from recurro.ir.guards import Guard, Guards
from recurro.ir.signature import Port, Signature
from recurro.passes.ranges import narrow_ranges
from support.graphs import parse_model

SYMBOL = Symbol("s", 1)
S = SYMBOL.dim


@pytest.mark.parametrize(
    ("guards", "low", "high", "left"),
    [
        ([Guard((S - 5) // 3 - 2, ">=")], 11, MAX_SIZE, 0),
        ([Guard((S + 15) // 32 - 1, "==")], 17, 48, 0),
        ([Guard(S - 3, "!="), Guard(S - 3, ">="), Guard(100 - S, ">=")], 4, 100, 0),
        ([Guard(S - 6, "!=")], 1, MAX_SIZE, 1),
        ([Guard(S % 8, "==")], 8, MAX_SIZE, 1),
    ],
)
def test_the_same_sizes_are_accepted_with_fewer_guards(guards, low, high, left):
    before = Signature((Port("x", DType.F32, (S,)),), (), tuple(guards))
    _, signature, remaining = narrow_ranges(IRGraph((), (), ()), before, Guards({SYMBOL: 32}, guards))
    (symbol,) = signature.symbols
    assert (symbol.low, symbol.high, len(remaining.recorded)) == (low, high, left)
    after = Signature(signature.inputs, (), remaining.recorded)
    for size in range(130):
        assert (before.match([(size,)], list) is None) == (after.match([(size,)], list) is None)


def test_open_sizes_of_heads_are_fixed_so_that_their_scan_is_chunked():
    vectors = "float[t, h, k, 1] key, float[t, h, 1, v] value"
    model = recurro.compile(
        parse_model(f"""g (float[h, k, v] s, {vectors}) => (float[] last, float[] y) {{
            last, y = Scan <num_scan_inputs = 2, body = step (old, k, v) => (new, read) {{
                kv = Mul(k, v) new = Add(old, kv)
                row = Transpose <perm = [0, 2, 1]> (k) read = MatMul(row, new)
            }}> (s, key, value)
        }}"""),
        shapes={"key": ("t", "h", "k", 1)},
    )
    key, value = np.ones((40, 2, 8, 1), "f"), np.ones((40, 2, 1, 9), "f")
    y = model.run({"s": np.zeros((2, 8, 9), "f"), "key": key, "value": value})["y"]
    assert y[:, 1, 0, 8].tolist() == list(range(8, 328, 8)) and model.explain().recurrences[0].chunk
