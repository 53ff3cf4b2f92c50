"""Packs the weights of a step's products in the order in which products.cuh takes them."""

from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.packing import pack, zero
from recurro.engines.cuda.recurrence.schedule.layout import batches
from recurro.engines.cuda.recurrence.schedule.schedule import WORD_BYTES, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import Replica, StepSlots, pieces_of, writes_to
from recurro.engines.cuda.splitting import SHRINKAGE, parts_of, row_scale
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import Buffer, Load, Rewriter, Scalar, choose, extent, moving, new_axis, position


def pack_weights(
    slots: StepSlots, product: Product, schedule: GpuSchedule, context: CudaContext
) -> tuple[Buffer, list[Job]]:
    """A buffer with the product's weights in the order of use, and the jobs that fill it.

    It lies as [group][block][pass][round][gate][thread][element], where a thread is (part, unit, lane).
    """
    gates, operand, stage = list(product.weights.values()), slots.operands[product], slots.stage_of[product]
    rounds, (passes, words) = schedule.rounds(operand), batches(slots, schedule, product)
    section, member = new_axis("section", schedule.sections), new_axis("member", schedule.members)
    pass_, round_ = new_axis("pass", passes), new_axis("round", rounds)
    part = new_axis("part", schedule.parts)
    held, lane = new_axis("held", schedule.units), new_axis("lane", schedule.lanes)
    outer, thread = (slots.kernel.group, section, member, pass_, round_), (part, held, lane)
    dtype = schedule.cores or operand.dtype
    run, is_scattered = WORD_BYTES // dtype.itemsize, stage in slots.shares
    first = flat((round_,) if is_scattered else (part, round_)) * schedule.depth(operand)

    def offset(word: int, element: Dim) -> Dim:
        return ((flat(outer) * words + word) * schedule.threads + flat(thread)) * run + element

    def weight(gate: int, k: Dim) -> Scalar:
        unit = flat((pass_, section, member, held))
        inside: list[Dim] = []
        if is_scattered:
            receiver = flat((part, pass_)) * (words // len(gates)) + gate // len(gates)
            unit = receiver * schedule.members * schedule.units + flat((member, held))
            k, inside = _in_slot(slots, operand, schedule, position(section), k)
        value = Rewriter({stage.unit: unit, product.axes[0]: k})(gates[gate % len(gates)])
        return choose([stage.unit.high - unit, product.axes[0].high - k, *inside], value, zero(value.dtype))

    values: dict[Dim, Scalar] = {}
    if not schedule.cores:
        element = new_axis("element", run)
        for gate in range(words):
            values[offset(gate, element.dim)] = weight(gate, first + lane.dim * run + element.dim)
    else:
        element = new_axis("element", run // 4)
        # A register of bytes meets two of the state, which are four words apart.
        held_run = WORD_BYTES // operand.dtype.itemsize
        half, within = position(element) // (held_run // 4), position(element) % (held_run // 4)
        near = first + half * 4 * held_run + lane.dim * (held_run // 4) + within
        for word in range(words):
            for register in range(4):
                gate, quarter = _fragment(word, register, words, schedule)
                place = offset(word, register * (run // 4) + position(element))
                values[place] = weight(gate, near + quarter * held_run)
    size = points(outer) * words * schedule.threads * run
    return pack((*outer, *thread, element), values, dtype, size, context)


def split_weights(
    packed: Buffer, gates: int, rounds: int, schedule: GpuSchedule, context: CudaContext
) -> tuple[Buffer, Buffer, list[Job]]:
    """The parts and the scales of weights that are packed for multiply-adds, and the jobs that make them.

    A word of parts lies where the word of weights does. The scales lie as [group][block][pass][gate][unit],
    where each of a block's parts has units of its own.
    """
    unit, lane = new_axis("held", schedule.threads // schedule.lanes), new_axis("lane", schedule.lanes)
    pass_ = new_axis("pass", packed.size // (rounds * gates * schedule.threads * 4))
    round_, gate = new_axis("round", rounds), new_axis("gate", gates)
    half, element = new_axis("half", 2), new_axis("element", 2)

    def word(number: Dim) -> Dim:
        return (flat((pass_, round_)) * gates + number) * schedule.threads + flat((unit, lane))

    def weight(number: Dim) -> Scalar:
        return Load(packed, word(number) * 4 + flat((half, element)))

    rows, scale = (pass_, gate, unit), row_scale(weight(position(gate)), moving(round_, lane, half, element))
    scales, jobs = pack(moving(*rows), {flat(rows): scale}, DType.F32, points(rows), context)
    values: dict[Dim, Scalar] = {}
    for n in range(gates):
        scale = Load(scales, (position(pass_) * gates + n) * extent(unit) + unit.dim)
        is_paired = n < gates // 2 * 2
        for part, value in enumerate(parts_of(weight(n), scale, SHRINKAGE)):
            number, lower = (n // 2 * 2 + part, n % 2) if is_paired else (n, part)
            values[word(number) * 8 + (2 * half.dim + lower) * 2 + element.dim] = value
    axes = moving(pass_, round_, unit, lane, half, element)
    parts, splitting = pack(axes, values, DType.F16, 2 * packed.size, context)
    return parts, scales, [*jobs, *splitting]


def _in_slot(
    slots: StepSlots, replica: Replica, schedule: GpuSchedule, section: Dim, k: Dim
) -> tuple[Dim, list[Dim]]:
    """Which element of the slot is number `k` in a section's replica, and what is negative if none is."""
    pieces, (writer, _) = pieces_of(slots.kernel, replica.slot), writes_to(slots.kernel, replica.slot)[0]
    assert pieces is not None
    units = schedule.members * schedule.units
    piece, unit = k // units, section * units + k % units
    return pieces.start + piece * pieces.step + unit, [len(pieces) - 1 - piece, writer.unit.high - unit]


def _fragment(word: int, register: int, gates: int, schedule: GpuSchedule) -> tuple[int, int]:
    """The gate, and the quarter of the round, in a register of the A operand of `mma`.

    The odd registers are its lower 8 rows, and the last two are the second half of its depth.
    """
    if schedule.cells == 1:
        return word, register
    if gates % 2 and word == gates - 1:
        return word, 2 * (register % 2) + register // 2
    half, pair = divmod(word, gates // 2)
    return 2 * pair + register % 2, 2 * half + register // 2
