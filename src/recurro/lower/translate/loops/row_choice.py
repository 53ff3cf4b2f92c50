"""Chooses which independent axes of a scan's body become its groups and rows, and which stay in a row.

The first axes of the state always do. So do all others if the body has weights, since rows share those. A
matrix state is cut into rows that suit the engine: as small as they can be, or tiles that fill a cache.
"""

from collections.abc import Collection, Sequence

from recurro.ir.dims import Symbol, total
from recurro.lower.kernels import Map
from recurro.lower.offsets import nominal, points
from recurro.lower.rewrite.sums import dots_of
from recurro.lower.scalar import Buffer, Dot, Fold, walk
from recurro.lower.translate.block import RowSizes
from recurro.lower.translate.loops.independence import Body, Trace, traces
from recurro.lower.translate.loops.off_cycle import with_partial_sums
from recurro.lower.translate.loops.step_products import changes
from recurro.lower.translate.products.matmul import NARROW

#: If one value of an axis takes under a quarter of a row's bytes, a tile has at least 16. They fill a vector,
#: and make its partial sums few.
_LEAST_SHARE, _LEAST_TILE = 4, 16


def in_rows(
    body: Body, states: Sequence[tuple[Buffer, Buffer]], leading: int, time: Symbol, sizes: RowSizes
) -> tuple[Body, list[Map]]:
    """Gives the body of one row, and the kernels that must follow its last step.

    `states` has the two buffers of each carry. The first `leading` axes that are found are never tiled.
    """
    folds = any(isinstance(x, Fold | Dot) for kernel in body.kernels for x in walk(kernel.scalars))
    has_weights = any(_weighted(body, kernel, time) for kernel in body.kernels)
    while found := next(filter(None, (_row_of(x, time) for x in traces(body))), None):
        trace, row = found
        may_tile = sizes.tiles and folds and not has_weights and len(body.axes) >= leading
        if (
            may_tile
            and _is_fixed(trace)
            and (trace.start.stride == 1 or _has_small_parts(trace, states, sizes))
        ):
            tiles = _tiles(trace, states, sizes)
            return (tiles.taken_out() if tiles else body), []
        body = row
    if _is_one_vector(body, time) or _held(body, states) <= sizes.most_bytes:
        return body, []
    return _summed_later(body, states, time, sizes) or (body, [])


def _row_of(trace: Trace, time: Symbol) -> tuple[Trace, Body] | None:
    """The trace and the body without its axis, unless that axis is all that vectors could run along."""
    if _is_fixed(trace) and all(width == trace.start.parts for width in trace.body.widths.values()):
        return None
    row = trace.taken_out()
    for kernel in row.kernels:
        for dot in _weighted(row, kernel, time):
            own = dot.weight.symbols - dot.operand.symbols
            if trace.axis in own and _is_fixed(trace) and nominal(points(own & {*kernel.axes})) < NARROW:
                return None
    return trace, row


def _summed_later(
    body: Body, states: Sequence[tuple[Buffer, Buffer]], time: Symbol, sizes: RowSizes
) -> tuple[Body, list[Map]] | None:
    """Tiles the longest axis that only the sums for the yields keep from being independent."""
    carried: Collection[Buffer] = [buffer for pair in states for buffer in pair]
    for trace in sorted(
        filter(_is_fixed, traces(body, past_sums=True)), key=lambda x: -nominal(x.start.parts)
    ):
        tiles = _tiles(trace, states, sizes)
        found = with_partial_sums(tiles, carried, time) if tiles and not tiles.misfit else None
        if tiles and found and (own := Trace(found[0], tiles.start)).misfit is None:
            return own.taken_out(), found[1]
    return None


def _tiles(trace: Trace, states: Sequence[tuple[Buffer, Buffer]], sizes: RowSizes) -> Trace | None:
    """The axis of the largest tiles that fit in a row, or else of the smallest. None stands for one tile."""
    count, held = nominal(trace.start.parts), _held(trace.body, states)
    step = sizes.run if trace.start.stride == 1 else 1
    least = _LEAST_TILE if _has_small_parts(trace, states, sizes) else 1
    options = [*(n for n in range(step, count, step) if n >= least and count % n == 0), count]
    size = max((n for n in options if held * n <= sizes.most_bytes * count), default=options[0])
    return trace.in_tiles(size) if size < count else None


def _has_small_parts(trace: Trace, states: Sequence[tuple[Buffer, Buffer]], sizes: RowSizes) -> bool:
    """Whether one value of the axis is too little for a tile."""
    return _LEAST_SHARE * _held(trace.body, states) <= sizes.most_bytes * nominal(trace.start.parts)


def _held(body: Body, states: Sequence[tuple[Buffer, Buffer]]) -> int:
    """The bytes of a row's carries."""
    return nominal(total(body.widths[x] * x.dtype.itemsize for x, _ in states))


def _is_one_vector(body: Body, time: Symbol) -> bool:
    """Whether a row is one vector for some weights. Cutting it would only repeat their work."""
    return any(
        dot.operand.symbols.isdisjoint(x.axes) for x in body.kernels for dot in _weighted(body, x, time)
    )


def _weighted(body: Body, kernel: Map, time: Symbol) -> list[Dot]:
    return [dot for dot in dots_of(kernel) if not changes(dot.weight, body.widths, time)]


def _is_fixed(trace: Trace) -> bool:
    return isinstance(trace.start.parts, int)
