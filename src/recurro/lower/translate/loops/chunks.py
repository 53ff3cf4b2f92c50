"""Translates the `chunks` primitive, a loop that takes a few rows of its sequences at a time."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol, as_symbol, ceil_divide, minimum, product
from recurro.ir.graph import Value
from recurro.ir.signature import LARGE_STATE_BYTES
from recurro.lower.kernels import Chunk, Loop, Step, Store, stored
from recurro.lower.offsets import Index, nominal
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Let, Scalar
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.bodies import BodyTranslator
from recurro.lower.translate.loops.sized import with_size
from recurro.lower.views import Region, View, derived
from recurro.ops import primitives as p

#: Counts the rows of a chunk of one. An engine sizes a loop's memory by its symbol, so two loops share none.
_ONE_ROW = Symbol("one_row", 1, 1)


def is_written_in_chunks(value: Value) -> bool:
    """Tells whether `value` is a stack or a table of a `chunks` loop. Those are too large to be copied."""
    node = value.producer
    return (
        node is not None and node.op == p.Chunks.name and value in node.outputs[node.attributes["carries"] :]
    )


def chunks(
    block: Block,
    op: p.Chunks,
    bodies: Sequence[BodyTranslator],
    rows: Dim,
    operands: Sequence[View],
    places: Sequence[Region],
) -> list[View]:
    """Adds a loop for each body to `block`, and gives the views of their results. Only one makes any passes.

    `rows` is the first body's symbol for the rows of a chunk. `places` are those of the stacks, and then of
    the tables.
    """
    initial, sequences, tables, invariants = op.split(operands)
    total, symbol = sequences[0].shape[0], as_symbol(rows) or _ONE_ROW
    current, following = ([Region.scratch(x.dtype, x.shape) for x in initial] for _ in range(2))
    for region, view in zip(current, initial, strict=True):
        block.fill(region, view)
    sequences, invariants = list(map(block.strided, sequences)), list(map(block.settled, invariants))
    chunk = Chunk(total, op.most, Symbol("first_of_chunk", 0), symbol, independent=not op.carries)
    first = chunk.first.dim

    def add_loop(body: BodyTranslator, chunk: Chunk, rows: Dim, reason: str) -> None:
        counter = block.axis(ceil_divide(chunk.total, chunk.most), "c")
        cut = [x.moved((rows, *x.shape[1:]), lambda i: (first + i[0], *i[1:])) for x in sequences]
        entering, inner, copies = block.inner(), block.inner(), block.inner()
        table_rows = (_OneRow if rows == 1 and block.options.measures_freely else _TableRows)(
            inner, cut[-2:], tables
        )
        states = _with_small_ones_copied(entering, list(map(table_rows.read, tables)))
        results = body(inner, [*(x.view for x in current), *cut, *states, *invariants])
        carries, yields, new_rows = op.split_results(results)
        for old, new, view in zip(current, following, carries, strict=True):
            inner.fill(new, view)
            copies.fill(old, new.view)
        for stack, view in zip(places, yields, strict=False):
            inner.fill(stack.part((first, *(0 for _ in view.shape[1:])), view.shape), view)
        for table, view in zip(places[len(yields) :], new_rows, strict=True):
            table_rows.write(table, view)
        work = [
            *finished(entering.steps, [x for step in entering.steps for x in stored(step)]),
            *finished(inner.steps, [x.buffer for x in (*following, *places)]),
        ]
        steps = (
            *table_rows.around(work),
            *finished(copies.steps, [x.buffer for x in current]),
        )
        block.steps.append(Loop(counter, None, steps, "chunks", reason, block.sources, chunk))

    together = total * minimum(total // op.least, 1) if op.least > 1 else total
    add_loop(bodies[0], replace(chunk, total=together), rows, f"it takes at most {op.most} rows at a time")
    if op.least > 1:
        reason = f"it takes fewer than {op.least} rows one at a time"
        add_loop(bodies[1], replace(chunk, total=total - together, most=1, rows=_ONE_ROW), 1, reason)
    return [x.view for x in (*current, *places)]


def _with_small_ones_copied(block: Block, states: Sequence[View]) -> Sequence[View]:
    """Beside a large state, the small ones are read first.

    A stream has one row number for all its states, so it can write where it reads only if each allows that.
    """
    is_large = [nominal(product(x.shape[1:])) * x.dtype.itemsize >= LARGE_STATE_BYTES for x in states]
    if not (any(is_large) and block.options.measures_freely):
        return states
    return [x if large else block.stored(x) for x, large in zip(states, is_large, strict=True)]


class _TableRows:
    """Gathers and scatters the rows of tables, by the `numbers` of those to read and those to write."""

    def __init__(self, block: Block, numbers: Sequence[View], tables: Sequence[View]) -> None:
        self._block, self._numbers = block, numbers

    def read(self, table: View) -> View:
        numbers = self._numbers[0]

        def at(i: Index) -> Scalar:
            row = self._block.axis(table.shape[0], "g")
            return Let(row, numbers.at(i[:1]), table.at((row.dim, *i[1:])))

        return derived(table.dtype, (*numbers.shape, *table.shape[1:]), at, [table, numbers])

    def write(self, table: Region, rows: View) -> None:
        if rows.size != 0:
            index, row = self._block.index(rows.shape), self._block.axis(table.shape[0], "g")
            offset, chosen = table.offset((row.dim, *index[1:])), ((row, self._numbers[1].at(index[:1])),)
            self._block.add(index, Store(table.buffer, offset, rows.at(index), chosen), rows.sources)

    def around(self, steps: Sequence[Step]) -> Sequence[Step]:
        """The steps of a pass, with any that they need around them."""
        return steps


class _OneRow(_TableRows):
    """The numbers of a single row are symbols, so kernels read and write it where it lies."""

    def __init__(self, block: Block, numbers: Sequence[View], tables: Sequence[View]) -> None:
        super().__init__(block, numbers, tables)
        self._symbols = [block.axis(x.shape[0], "row") for x in tables[:1] for _ in numbers]

    def read(self, table: View) -> View:
        return table.moved((1, *table.shape[1:]), lambda i: (self._symbols[0].dim, *i[1:]))

    def write(self, table: Region, rows: View) -> None:
        self._block.fill(table.part((self._symbols[1].dim, *(0 for _ in rows.shape[1:])), rows.shape), rows)

    def around(self, steps: Sequence[Step]) -> Sequence[Step]:
        before = self._block.inner()
        for symbol, number in zip(self._symbols, self._numbers, strict=False):
            before.fill(place := Region.scratch(number.dtype, number.shape), number)
            steps = [with_size(self._block, symbol, place.buffer, steps)]
        return [*before.steps, *steps]
