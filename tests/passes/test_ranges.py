"""A symbol's range is narrowed to what its guards allow, and no further."""

import pytest

from recurro.ir.dims import MAX_SIZE, Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph
from recurro.ir.guards import Guard, Guards
from recurro.ir.signature import Port, Signature
from recurro.passes.ranges import narrow_ranges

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
