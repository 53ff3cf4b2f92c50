"""Rewrites a deep product whose operand is transposed as a loop over slabs of its depth.

A weight's gradient is such a product. Taken whole, neither a panel nor a tile's operands stay in a cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cpu.schedule_tiles import choose_tiling
from recurro.engines.cpu.target import Target
from recurro.ir.dims import Dim, Symbol, bounds, ceil_divide, minimum
from recurro.lower.kernels import Chunk, Contraction, Loop, Map, Product, Step, Store, sums_of
from recurro.lower.offsets import locate, points, ravel, step_along
from recurro.lower.scalar import (
    Buffer,
    Load,
    Rewriter,
    Sum,
    added,
    choose,
    extent,
    moving,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import number

_SLAB = 1024
#: With fewer rows or units, an element serves too few results to pay for its copy.
_LEAST_SIDE = 32


def in_slabs(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    for step in steps:
        yield from _slabs(step, target) if isinstance(step, Contraction) and _gains(step) else [step]


def _gains(kernel: Contraction) -> bool:
    (term, *others), sums = kernel.products, sums_of(kernel.scalars)
    return (
        not (others or term.valid or sums[1:])
        and sums[0].dtype.is_float
        and isinstance(term.operand, Load)
        and step_along(term.operand.offset, term.axes[-1]) > 1
        and any(isinstance(x, Load) and x.buffer.role != "constant" for x in walk(term.weights.values()))
        and bounds(points(term.axes))[1] > _SLAB // 2
        and all(isinstance(n, int) and n >= _LEAST_SIDE for n in (points(kernel.rows), extent(kernel.unit)))
    )


def _slabs(kernel: Contraction, target: Target) -> list[Step]:
    """A slab's operands are copied in the order in which tiles read them. The sums go back and forth between
    two halves of a buffer, since a kernel may not load what it stores."""
    (term,), (total,) = kernel.products, sums_of(kernel.scalars)
    dtype, depth, rows, units = total.dtype, points(term.axes), points(kernel.rows), extent(kernel.unit)
    counter = new_axis("slab", ceil_divide(depth, _SLAB))
    chunk = Chunk(
        depth,
        _SLAB,
        Symbol("first_of_slab", 0),
        Symbol("slab_depth", 1, _SLAB, likely=_SLAB),
        independent=False,
    )
    k = new_axis("k", chunk.rows.dim)
    in_slab = locate(chunk.first.dim + k.dim, term.axes)

    tiling = choose_tiling(replace(kernel, products=(replace(term, axes=(k,)),)), target)
    tile, row = new_axis("tile", ceil_divide(rows, tiling.height)), new_axis("row", tiling.height)
    flat_row = minimum(position(tile) * tiling.height, rows - tiling.height) + position(row)
    members, member = points(kernel.batch), _flat(kernel.batch)

    copies = Buffer(dtype, members * extent(tile) * _SLAB * tiling.height)
    copy_at = (_flat((*kernel.batch, tile)) * _SLAB + k.dim) * tiling.height + position(row)
    operand = Rewriter(in_slab | locate(flat_row, kernel.rows))(term.operand)
    copying = Map(moving(*kernel.batch, k, tile, row), (Store(copies, copy_at, operand),), kernel.sources)

    sums = Buffer(dtype, 2 * members * rows * units)

    def sum_at(slab: Dim, row: Dim) -> Dim:
        return ravel((slab % 2, member, row, kernel.unit.dim), (2, members, rows, units))

    zero = number(0, dtype)
    before = choose([counter.dim - 1], Load(sums, sum_at(counter.dim + 1, flat_row)), zero)
    product = Product((k,), Load(copies, copy_at), {0: Rewriter(in_slab)(term.weights[total.number])})
    store = Store(sums, sum_at(counter.dim, flat_row), added([Sum(0, zero), before]))
    adding = replace(kernel, rows=moving(tile, row), products=(product,), stores=(store,))

    last = Load(sums, sum_at(counter.high, _flat(kernel.rows)))
    finish = Rewriter(given={total: added([total.start, choose([counter.high], last, zero)])})
    stores = tuple(store.rewritten(finish) for store in kernel.stores)
    return [
        Loop(counter, None, (copying, adding), f"it sums {_SLAB} terms at a time", kernel.sources, chunk),
        Map((*kernel.batch, *kernel.rows, kernel.unit), stores, kernel.sources),
    ]


def _flat(axes: Sequence[Symbol]) -> Dim:
    return ravel(list(map(position, axes)), list(map(extent, axes)))
