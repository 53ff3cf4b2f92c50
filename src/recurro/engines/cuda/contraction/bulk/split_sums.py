"""Writes the code that multiplies two split factors, and makes doubtful sums again."""

from collections.abc import Callable

from recurro.engines.cuda.contraction.bulk.schedule import GROUP_ROWS, GROUP_THREADS, PLAIN_LINE
from recurro.engines.cuda.contraction.bulk.tile_order import UNIT_GROUP, WIDTH, stage_depth
from recurro.engines.cuda.contraction.bulk.writer import SIDES, BulkTerm, BulkWriter
from recurro.engines.cuda.contraction.matrices import Factor
from recurro.ir.dtype import DType
from recurro.lower.offsets import points
from recurro.lower.views import converted

#: As in `PlainTile`.
_PLAIN_DEPTH = 16
_GROUP, _THREAD = f"int(threadIdx.x / {GROUP_THREADS})", f"threadIdx.x % {GROUP_THREADS}"
_BARRIER = f"1 + {_GROUP}, {GROUP_THREADS}"


def multiply_split(writer: BulkWriter, term: BulkTerm) -> str:
    """Gives the name of the term's sums."""
    code, columns, stage = writer.code, len(term.numbers) * writer.blocking.units, stage_depth(None)
    sums, depth = writer.new_sums(columns), code.index(term.operand.order.depth)
    (first, count), places = writer.stages(term), []
    for factor, line, _ in (writer.lines(term, side) for side in SIDES):
        if factor.scales is None:
            places.append(f"nullptr, {code.index(writer.rows)} - {line}")
            continue
        start = f"{code.pointer(factor.scales.buffer)} + {code.index(factor.scales.offset)}"
        places.append(f"{start} + {line}, {code.index(factor.order.lines)} - {line}")
    with code.block():
        is_bounded = str(term.operand.scales is None).lower()
        code.line(f"Scales<{columns // 8}, {is_bounded}> scales({', '.join(places)});")
        corrections = writer.new_sums(columns)
        code.line(f"ring.multiply_split({sums}, {corrections}, {count});")
        with code.when(f"meet_and_vote({_BARRIER}, scales.finish({sums}, {corrections}, {depth}))"):
            code.line(f"{sums} = {{}};")
            end = code.let("i64", f"least<i64>(i64({first} + {count}) * {stage}, {depth})")
            code.line("#pragma unroll 1")
            with code.block(
                f"for (i64 start = i64({first}) * {stage}; start < {end}; start += {_PLAIN_DEPTH})"
            ):
                _add_plainly(writer, term, sums)
    return sums


def _add_plainly(writer: BulkWriter, term: BulkTerm, sums: str) -> None:
    """Each group takes the factors as they were, from `start` on, through a tile of its own."""
    shape, blocking, code, gates = writer.shape, writer.blocking, writer.code, len(term.numbers)

    def weights_line(unit: str, gate: int) -> str:
        within = f"{unit} % {WIDTH} / 2 * 8 + {unit} / {WIDTH} % 4 * 2 + {unit} % 2"
        return f"{GROUP_ROWS} + ({unit} / {UNIT_GROUP} * {gates} + {gate}) * {UNIT_GROUP} + {within}"

    room = f"{blocking.plain_start(shape)} + {_GROUP} * {PLAIN_LINE * blocking.plain_lines(shape)}"
    code.line(f"const PlainTile tile{{(f32*)(shared_memory() + {room})}};")
    _fill(writer, term.factors[0], GROUP_ROWS, f"first_row + {_GROUP} * {GROUP_ROWS}", lambda row, _: row)
    _fill(writer, term.factors[1], blocking.units, "first_unit", weights_line)
    code.line(f"meet({_BARRIER});")
    template = f"0, {gates * blocking.units // 8}, {_PLAIN_DEPTH // 8}"
    code.line(f"{sums}.add_by_threads<{template}>(tile, {_THREAD} / 32 * 16, tile, {GROUP_ROWS});")
    code.line(f"meet({_BARRIER});")


def _fill(writer: BulkWriter, factor: Factor, rows: int, first: str, line: Callable[[str, int], str]) -> None:
    """Copies some rows of each of a factor's values to the lines of the plain tile."""
    code, depth = writer.code, points(factor.depth)
    with code.loop("n", rows * _PLAIN_DEPTH // GROUP_THREADS, unroll=8) as n:
        number = code.let("u32", f"{n} * {GROUP_THREADS} + {_THREAD}")
        signs, by = ("%/", rows) if factor.lies_transposed else ("/%", _PLAIN_DEPTH)
        row, k = (code.let("int", f"{number} {sign} {by}") for sign in signs)
        code.bind_flat(factor.rows, code.within(f"{first} + {row}", points(factor.rows)))
        code.bind_flat(factor.depth, code.within(f"start + {k}", depth))
        for gate, value in enumerate(factor.values):
            element = f"start + {k} < {code.index(depth)} ? {writer.scalars(converted(value, DType.F32))} : 0"
            code.line(f"tile.at({line(row, gate)}, {k}) = {element};")
