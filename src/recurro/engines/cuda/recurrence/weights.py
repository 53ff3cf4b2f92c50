"""Packs the weights of a step's products in the order in which products.cuh takes them."""

from recurro.engines.cuda.context import Context
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.packing import count, flat, pack, zero
from recurro.engines.cuda.recurrence.schedule import WORD_BYTES, Schedule
from recurro.engines.cuda.recurrence.slots import Image, width_of
from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Product, Stage
from recurro.lower.scalar import Buffer, Rewriter, Scalar, choose, new_axis


def pack_weights(
    group: Symbol, stage: Stage, product: Product, operand: Image, schedule: Schedule, context: Context
) -> tuple[Buffer, list[Job]]:
    """As [group][block][pass][round][word][thread][element], where a thread is (part, unit, lane)."""
    gates = list(product.weights.values())
    rounds, words = schedule.rounds(operand), schedule.words(len(gates))
    block, pass_ = new_axis("block", schedule.blocks), new_axis("pass", schedule.passes(width_of(stage.unit)))
    round_, part = new_axis("round", rounds), new_axis("part", schedule.parts)
    held, lane = new_axis("held", schedule.units), new_axis("lane", schedule.lanes)
    outer, thread = (group, block, pass_, round_), (part, held, lane)
    run = WORD_BYTES // operand.dtype.itemsize
    unit, first = flat((pass_, block, held)), flat((part, round_)) * schedule.depth(operand.dtype)

    def offset(word: int, element: Dim) -> Dim:
        return ((flat(outer) * words + word) * schedule.threads + flat(thread)) * run + element

    def weight(gate: int, k: Dim) -> Scalar:
        if gate >= len(gates):
            return zero(gates[0].dtype)
        value = Rewriter({stage.unit: unit, product.axes[0]: k})(gates[gate])
        return choose([stage.unit.high - unit, product.axes[0].high - k], value, zero(value.dtype))

    values: dict[Dim, Scalar] = {}
    if not schedule.half:
        element = new_axis("element", run)
        for gate in range(words):
            values[offset(gate, element.dim)] = weight(gate, first + lane.dim * run + element.dim)
    else:
        # A word is the A fragment of mma.m16n8k16: each register holds two neighbours along the depth,
        # the odd registers for the lower 8 rows, and the last two for the second half of the depth.
        element = new_axis("element", 2)
        near = first + 2 * lane.dim + element.dim
        for word in range(words):
            for register in range(4):
                gate, k = word, 8 * register
                if schedule.cells > 1:
                    half, pair = divmod(word, words // 2)
                    gate, k = 2 * pair + register % 2, 16 * half + 8 * (register // 2)
                values[offset(word, 2 * register + element.dim)] = weight(gate, near + k)
    size = count(outer) * words * schedule.threads * run
    return pack((*outer, *thread, element), values, operand.dtype, size, context)
