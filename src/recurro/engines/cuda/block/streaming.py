"""Leaves an input that would fill shared memory where it lies. Products then take it a slice at a time."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.steps import (
    coarsest_first,
    expanded,
    most,
    most_points,
    rewritten,
    tile_for,
)
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import Symbol, power_of_two, substitute
from recurro.lower.kernels import Contraction, Kernel, Map, Product, Step, Store, all_kernels, stored, sums_of
from recurro.lower.offsets import dense_order, locate
from recurro.lower.scalar import Apply, Buffer, Load, Rewriter, Scalar, Sum, extent, moving, new_axis

#: No copy of more bytes than this is made.
LARGEST_TILE = 60 << 10
_LEAST_DEPTH = 16


def with_streamed_inputs(steps: Sequence[Step], outer: Collection[Buffer]) -> list[Step]:
    writers = Counter(buffer for kernel in all_kernels(steps) for buffer in stored(kernel))
    copies: dict[Buffer, tuple[Load, Sequence[Symbol]]] = {}

    def source(x: Scalar) -> Scalar:
        if not isinstance(x, Load) or x.buffer not in copies:
            return x
        load, order = copies[x.buffer]
        return Load(load.buffer, substitute(load.offset, locate(x.offset, order)))

    def change(kernel: Kernel) -> Iterator[Step]:
        match kernel:
            case Map(axes, (Store(buffer, offset, Load() as load, ()),)) if (
                most(buffer.size) * buffer.dtype.itemsize > LARGEST_TILE
                and (writers[buffer], writers[load.buffer], buffer.dtype) == (1, 0, load.buffer.dtype)
                and buffer not in outer
                and (order := dense_order(offset, axes))
            ):
                copies[buffer] = load, order
                return
        kernel = rewritten(kernel, Rewriter(replace=source)) if copies else kernel
        yield from _in_slices(kernel, outer) if isinstance(kernel, Contraction) else [kernel]

    return list(expanded(steps, change))


def _in_slices(kernel: Contraction, outer: Collection[Buffer]) -> Iterator[Step]:
    """Each slice but the last is a kernel of its own, which adds to what those before it have summed."""
    axes = coarsest_first(moving(*kernel.batch, *kernel.rows, kernel.unit), kernel.stores[0].offset)
    sums, products = {x.number: x for x in sums_of(kernel.scalars)}, list[Product]()
    before = dict[int, Scalar]()
    for product in kernel.products:
        *first, last = _slices(product, axes, outer)
        products.append(last)
        for part in first:
            tiles = {n: tile_for(axes, sums[n].dtype) for n in part.weights}
            stores = (
                Store(x.buffer, x.offset, Sum(n, before.get(n, zero(x.dtype)))) for n, x in tiles.items()
            )
            yield replace(kernel, products=(part,), stores=tuple(stores))
            before |= tiles
    given: dict[Scalar, Scalar] = {sums[n]: Apply("add", (sums[n], x)) for n, x in before.items()}
    yield rewritten(replace(kernel, products=tuple(products)), Rewriter(given=given))


def _slices(product: Product, axes: Sequence[Symbol], outer: Collection[Buffer]) -> list[Product]:
    (depth,), size = product.axes, most(extent(product.axes[0]))
    loads = (x for x in product.scalars if isinstance(x, Load) and x.buffer in outer)
    lines = max(
        (most_points(a for a in axes if a in x.symbols) * x.buffer.dtype.itemsize for x in loads), default=0
    )
    if lines * size <= LARGEST_TILE or extent(depth) != size:
        return [product]
    step = max(power_of_two(LARGEST_TILE // lines + 1) // 2, _LEAST_DEPTH)
    parts = {start: new_axis(depth.name, min(step, size - start)) for start in range(0, size, step)}
    return [
        replace(product.rewritten(Rewriter({depth: start + x.dim})), axes=(x,)) for start, x in parts.items()
    ]
