"""Gives a recurrence in bfloat16 a rounded copy of each state that it multiplies, where the machine has an
instruction for two such factors. The states themselves stay float32, as they do on a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.multipliers import stored_dtype, takes_pairs
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Product, Recurrence, Stage, Step, Write
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Convert, Read, Slot, extent

#: With fewer elements in a row, rounding them takes longer than it saves.
_LEAST_DEPTH = 32


def with_rounded_states(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    for step in steps:
        yield _rounded(step, target) if isinstance(step, Recurrence) else step


def _rounded(kernel: Recurrence, target: Target) -> Recurrence:
    paired = [term for stage in kernel.stages for term in stage.products if takes_pairs(term, target)]
    # A float32 model may have weights in bfloat16 too, but none of its operands is.
    if not any(stored_dtype(term.operand) is DType.BF16 for term in paired):
        return kernel
    states = {
        term: term.operand
        for term in paired
        if isinstance(term.operand, Read)
        and term.operand.slot.dtype is DType.F32
        and nominal(extent(term.axes[0])) >= _LEAST_DEPTH
    }
    copies = {x.slot: Slot(DType.BF16, x.slot.width) for x in states.values()}
    carries = list(kernel.carries)
    for carry in (x for x in kernel.carries if x.current in copies):
        following = copies.setdefault(carry.following, Slot(DType.BF16, carry.following.width))
        carries.append(
            Carry(copies[carry.current], following, carry.unit, Convert(carry.initial, DType.BF16), ())
        )

    def product(term: Product) -> Product:
        state = states.get(term)
        return term if state is None else replace(term, operand=Read(copies[state.slot], state.unit))

    def with_copies(stage: Stage) -> Stage:
        more = (
            Write(copies[x.slot], x.unit, Convert(x.value, DType.BF16))
            for x in stage.writes
            if x.slot in copies
        )
        return replace(stage, products=tuple(map(product, stage.products)), writes=(*stage.writes, *more))

    return replace(kernel, carries=tuple(carries), stages=tuple(map(with_copies, kernel.stages)))
