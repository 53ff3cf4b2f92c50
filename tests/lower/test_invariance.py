"""Work inside loops is done ahead of those that it does not depend on."""

import pytest

from recurro.ir.dtype import DType
from recurro.lower.invariance import loop_to_precede
from recurro.lower.kernels import Loop, Map, Store, all_steps
from recurro.lower.scalar import Buffer, Load, new_axis

OUTER, INNER, UNIT = new_axis("outer", 3), new_axis("inner", 3), new_axis("unit", 4)
FED, OF_OUTER, OF_INNER = (Buffer(DType.F32, 12) for _ in range(3))


def copying(source, offset, target):
    return Map((UNIT,), (Store(target, UNIT.dim, Load(source, offset + UNIT.dim)),))


@pytest.mark.parametrize(
    ("source", "offset", "expected"),
    [
        (FED, 0, OUTER),
        (FED, 4 * OUTER.dim, INNER),
        (OF_OUTER, 0, INNER),
        (FED, 4 * INNER.dim, None),
        (OF_INNER, 0, None),
    ],
)
def test_a_map_precedes_the_outermost_loop_that_changes_nothing_that_it_reads(source, offset, expected):
    user = copying(FED, 0, OF_INNER)
    inner = Loop(INNER, None, (user,), "loop", "")
    other = Loop(new_axis("other", 2), None, (), "loop", "")
    steps = list(all_steps([other, Loop(OUTER, None, (copying(FED, 0, OF_OUTER), inner), "loop", "")]))
    found = loop_to_precede(copying(source, offset, Buffer(DType.F32, 4)), user, steps)
    assert (found and found.counter) == expected
