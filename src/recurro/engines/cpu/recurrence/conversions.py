"""Moves the rounding of a long input into the steps that multiply it, where a matrix unit does that.

The rounded copy would go out to memory and come back, which takes a tenth as long as such a recurrence.
"""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.schedule import schedule_recurrence
from recurro.engines.cpu.recurrence.stages import has_many_rows
from recurro.ir.dims import stride_of
from recurro.lower.kernels import Map, Product, Recurrence, Stage, Step, Store, Write, loaded, stored
from recurro.lower.offsets import dense_order, locate, nominal
from recurro.lower.scalar import Apply, Convert, Load, Number, Read, Rewriter, Slot, extent, new_axis, walk


def with_conversions_in_steps(steps: Sequence[Step], target: Target, threads: int) -> list[Step]:
    result = list(steps)
    for conversion in (x for x in steps if isinstance(x, Map) and _converts_an_input(x, target)):
        (buffer,) = stored(conversion)
        users = [x for x in result if x is not conversion and buffer in (*loaded(x), *stored(x))]
        match users:
            case [Recurrence() as kernel] if _gains(kernel, target, threads):
                if buffer not in loaded(merged := _merged(conversion, kernel)):
                    result = [merged if x is kernel else x for x in result if x is not conversion]
    return result


def _converts_an_input(step: Map, target: Target) -> bool:
    match step.stores:
        case (Store(buffer, offset, value, ()),) if buffer.role == "scratch" and not step.ordered:
            return (
                buffer.dtype in target.matrix_products
                and nominal(buffer.size) > target.l2_bytes // 8
                and dense_order(offset, step.axes) is not None
                and all(isinstance(x, Apply | Convert | Load | Number) for x in walk([value]))
                and all(x.role in ("input", "constant") for x in loaded(step))
            )
    return False


def _gains(kernel: Recurrence, target: Target, threads: int) -> bool:
    """Each step must multiply its own input anyway. Threads that share units would have to meet once more."""
    schedule = schedule_recurrence(kernel, target, threads)
    is_plain = kernel.lengths is None and len(kernel.reverse) == 1 and extent(kernel.time) != 1
    return is_plain and schedule.threads.members == 1 and has_many_rows(kernel, schedule)


def _merged(conversion: Map, kernel: Recurrence) -> Recurrence:
    """The recurrence with a new first stage for each operand that lies in the conversion's buffer."""
    (store,), first = conversion.stores, list[Stage]()
    order = dense_order(store.offset, conversion.axes) or ()

    def reading_a_slot(term: Product) -> Product:
        (k,), operand = term.axes, term.operand
        if not isinstance(operand, Load) or operand.buffer is not store.buffer:
            return term
        unit, slot = new_axis("converted", extent(k)), Slot(store.buffer.dtype, nominal(extent(k)))
        value = Rewriter(locate(Rewriter({k: unit.dim}).index(operand.offset), order))(store.value)
        if any(stride_of(x.offset, unit) not in (0, 1) for x in walk([value]) if isinstance(x, Load)):
            return term
        first.append(Stage(unit, (), (Write(slot, unit.dim, value),), ()))
        return replace(term, operand=Read(slot, k.dim))

    stages = [replace(x, products=tuple(map(reading_a_slot, x.products))) for x in kernel.stages]
    return replace(kernel, stages=(*first, *stages), sources=kernel.sources | conversion.sources)
