"""Packs the weights of a step's products in the order in which products.cuh takes them."""

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.packing import flat, pack, zero
from recurro.engines.cuda.recurrence.schedule import WORD_BYTES, Schedule
from recurro.engines.cuda.recurrence.slots import Image, width_of
from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Product, Stage
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Rewriter, Scalar, choose, new_axis, position


def pack_weights(
    group: Symbol, stage: Stage, product: Product, operand: Image, schedule: Schedule, context: Context
) -> tuple[Buffer, list[Job]]:
    """As [group][block][pass][round][gate][thread][element], where a thread is (part, unit, lane)."""
    gates = list(product.weights.values())
    rounds, words = schedule.rounds(operand), len(gates)
    block, pass_ = new_axis("block", schedule.blocks), new_axis("pass", schedule.passes(width_of(stage.unit)))
    round_, part = new_axis("round", rounds), new_axis("part", schedule.parts)
    held, lane = new_axis("held", schedule.units), new_axis("lane", schedule.lanes)
    outer, thread = (group, block, pass_, round_), (part, held, lane)
    run = WORD_BYTES // operand.dtype.itemsize
    unit, first = flat((pass_, block, held)), flat((part, round_)) * schedule.depth(operand.dtype)

    def offset(word: int, element: Dim) -> Dim:
        return ((flat(outer) * words + word) * schedule.threads + flat(thread)) * run + element

    def weight(gate: int, k: Dim) -> Scalar:
        value = Rewriter({stage.unit: unit, product.axes[0]: k})(gates[gate])
        return choose([stage.unit.high - unit, product.axes[0].high - k], value, zero(value.dtype))

    values: dict[Dim, Scalar] = {}
    if not schedule.cores:
        element = new_axis("element", run)
        for gate in range(words):
            values[offset(gate, element.dim)] = weight(gate, first + lane.dim * run + element.dim)
    else:
        element = new_axis("element", run // 4)
        near = first + lane.dim * (run // 4) + position(element)
        for word in range(words):
            for register in range(4):
                gate, quarter = _fragment(word, register, words, schedule)
                place = offset(word, register * (run // 4) + position(element))
                values[place] = weight(gate, near + quarter * run)
    size = points(outer) * words * schedule.threads * run
    return pack((*outer, *thread, element), values, operand.dtype, size, context)


def _fragment(word: int, register: int, gates: int, schedule: Schedule) -> tuple[int, int]:
    """The gate, and the quarter of the round, in a register of the A operand of `mma`.

    The odd registers are its lower 8 rows, and the last two are the second half of its depth.
    """
    if schedule.cells == 1:
        return word, register
    if gates % 2 and word == gates - 1:
        return word, 2 * (register % 2) + register // 2
    half, pair = divmod(word, gates // 2)
    return 2 * pair + register % 2, 2 * half + register // 2
