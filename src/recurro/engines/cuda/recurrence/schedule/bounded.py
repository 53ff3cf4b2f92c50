"""Guesses whether a slot stays small, as the state of a cell with sigmoid and tanh gates does."""

import math

from recurro.engines.cuda.recurrence.schedule.slots import writes_to
from recurro.lower.kernels import Recurrence
from recurro.lower.scalar import Apply, Choose, Convert, Number, Read, Scalar, Slot, walk

#: The parts of an operand that has no scale overflow from here on.
_LIMIT = 4


def is_bounded(kernel: Recurrence, slot: Slot) -> bool:
    """Whether it is below the limit after carries of at most 1. Only speed depends on the answer."""
    carries = {carry.current for carry in kernel.carries}
    sizes: dict[Scalar, float] = {}

    def largest(slot: Slot) -> float:
        values = [write.value for _, write in writes_to(kernel, slot)]
        return max((sizes[x] for x in values), default=math.inf)

    for x in walk(write.value for stage in kernel.stages for write in stage.writes):
        match x:
            case Number(value):
                sizes[x] = abs(value)
            case Read(read):
                sizes[x] = 1 if read in carries else largest(read)
            case Apply("sigmoid" | "tanh"):
                sizes[x] = 1
            case Apply("add" | "sub" | "neg" | "mul" as function, operands):
                sizes[x] = (math.prod if function == "mul" else sum)(sizes[y] for y in operands)
            case Apply("select") | Choose() | Convert():
                sizes[x] = max(sizes[y] for y in x.children[-2:])
            case _:
                sizes[x] = math.inf
    return largest(slot) < _LIMIT
