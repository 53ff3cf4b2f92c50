"""Translates the `chunks` primitive, a loop that takes a few rows of its sequences at a time."""

from collections.abc import Sequence

from recurro.ir.dims import Dim, Symbol, as_symbol, ceil_divide
from recurro.ir.graph import Value
from recurro.lower.kernels import Chunk, Loop, Store
from recurro.lower.rewrite.finish import finished
from recurro.lower.translate.block import Block
from recurro.lower.translate.control import BodyTranslator
from recurro.lower.views import Region, View
from recurro.ops import primitives as p


def is_written_in_chunks(value: Value) -> bool:
    """Tells whether `value` is a stack or a table of a `chunks` loop. Those are too large to be copied."""
    node = value.producer
    return (
        node is not None and node.op == p.Chunks.name and value in node.outputs[node.attributes["carries"] :]
    )


def chunks(
    block: Block,
    op: p.Chunks,
    body: BodyTranslator,
    rows: Dim,
    operands: Sequence[View],
    places: Sequence[Region],
) -> list[View]:
    """Adds the loop to `block`, and gives the views of its results.

    `rows` is the body's symbol for the rows of a chunk. `places` are those of the stacks, and then of the
    tables.
    """
    initial, sequences, tables, invariants = op.split(operands)
    total, symbol = sequences[0].shape[0], as_symbol(rows)
    assert symbol is not None
    counter = block.axis(ceil_divide(total, op.most), "c")
    chunk = Chunk(total, op.most, Symbol("first_of_chunk", 0), symbol, independent=not op.carries)
    first = chunk.first.dim
    current, following = ([Region.scratch(x.dtype, x.shape) for x in initial] for _ in range(2))
    for region, view in zip(current, initial, strict=True):
        block.fill(region, view)
    cut = [block.strided(x).moved((rows, *x.shape[1:]), lambda i: (first + i[0], *i[1:])) for x in sequences]

    inner, copies = block.inner(), block.inner()
    results = body(inner, [*(x.view for x in current), *cut, *tables, *map(block.settled, invariants)])
    carries, yields, new_rows = op.split_results(results)
    for old, new, view in zip(current, following, carries, strict=True):
        inner.fill(new, view)
        copies.fill(old, new.view)
    for stack, view in zip(places, yields, strict=False):
        inner.fill(stack.part((first, *(0 for _ in view.shape[1:])), view.shape), view)
    for table, view in zip(places[len(yields) :], new_rows, strict=True):
        _put(inner, table, cut[-1], view)
    steps = (
        *finished(inner.steps, [x.buffer for x in (*following, *places)]),
        *finished(copies.steps, [x.buffer for x in current]),
    )
    reason = f"it takes at most {op.most} rows at a time"
    block.steps.append(Loop(counter, None, steps, "chunks", reason, block.sources, chunk))
    return [x.view for x in (*current, *places)]


def _put(block: Block, table: Region, numbers: View, rows: View) -> None:
    if rows.size != 0:
        index, row = block.index(rows.shape), block.axis(table.shape[0], "g")
        offset, chosen = table.offset((row.dim, *index[1:])), ((row, numbers.at(index[:1])),)
        block.add(index, Store(table.buffer, offset, rows.at(index), chosen), rows.sources)
