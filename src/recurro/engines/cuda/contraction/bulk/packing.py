"""Packs a factor in tile order: now if it is constant, and otherwise by a kernel.

A float32 factor is split in float16 parts, which tensor cores multiply at twice the rate of tf32.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.contraction.bulk.tile_order import (
    EIGHT,
    WIDTH,
    Tiled,
    TileOrder,
    held_as,
    stage_depth,
)
from recurro.engines.cuda.contraction.matrices import Factor
from recurro.engines.cuda.jobs import Generated, Job
from recurro.engines.cuda.maps.runs import WIDEST, RunArrays, RunPlace, Runs, loads_along
from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.scalars import Scalars, combiner
from recurro.engines.cuda.splitting import SHRINKAGE, parts_of, row_scale
from recurro.engines.cuda.writer import CudaWriter, literal
from recurro.ir.dims import Dim, ceil_divide, minimum, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Store
from recurro.lower.offsets import flat, is_multiple, locate, points
from recurro.lower.precompute import precompute
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Fold,
    Load,
    Position,
    Rewriter,
    Scalar,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import converted, number
from recurro.ops.primitives.reductions import identity
from recurro.runtime.cuda.commands import Geometry

_WARP, _MOST_THREADS = 32, 512


def within(index: Dim, size: Dim, value: Scalar) -> Scalar:
    """`value`, or zero from `size` on. Unlike a `Choose` it loads in either case, and so in runs."""
    if provably_nonnegative(size - 1 - index):
        return value
    is_inside = Apply("lt", (Position(index - size), number(0, DType.I64)))
    return Apply("select", (is_inside, value, zero(value.dtype)))


def packed(
    factor: Factor, split: bool, are_weights: bool, context: CudaContext, early: bool = False
) -> tuple[Tiled, list[Job]]:
    """The factor in tile order, and the jobs that pack it, which may start `early`."""
    packer = _Packer(factor, split, WIDTH if are_weights else 2)
    order, matrix, maps = packer.order, flat(packer.batch), list[Map]()

    def filled(kernel: Map) -> Buffer:
        buffer = kernel.stores[0].buffer
        if (data := precompute(kernel)) is not None:
            return Buffer(buffer.dtype, buffer.size, "constant", data=data)
        maps.append(kernel)
        return buffer

    if split:
        scales = Load(filled(packer.scaling()), matrix * order.lines)
        own = (Load(scales.buffer, scales.offset + line) for line in packer.lines)
        parts = [parts_of(x, y, SHRINKAGE * are_weights) for x, y in zip(packer.values, own, strict=True)]
        result = Tiled(filled(packer.placing(parts)), matrix * order.size, order, scales)
    else:
        elements = [held_as(x, factor.dtype) for x in packer.values]
        result = Tiled(filled(packer.placing(elements)), matrix * order.size, order)
    if not maps:
        return result, []
    return result, [replace(packer.generate(maps, context, early), packing=tuple(maps) * are_weights)]


class _Packer:
    """The lines of a factor, and the axes along which they are packed.

    Of each eight columns of sums a thread has two neighbours. So that it has `width` neighbouring rows of all
    the values, the lines go by groups of `4 * width` rows, and then by values. The last row is repeated.
    """

    def __init__(self, factor: Factor, split: bool, width: int) -> None:
        rows, size, cores = points(factor.rows), points(factor.depth), None if split else factor.dtype
        run, depth = WIDEST // (cores or DType.F16).itemsize, stage_depth(cores)
        self.batch = tuple(factor.batch) if any(x.symbols & set(factor.batch) for x in factor.values) else ()
        group, pair = new_axis("group", ceil_divide(rows, 4 * width)), new_axis("pair", width // 2)
        thread, side = new_axis("thread", 4), new_axis("side", 2)
        stage, chunk = new_axis("stage", ceil_divide(size, depth)), new_axis("chunk", depth // run)
        self._chunks = stage, chunk
        self._element, count = new_axis("element", run), len(factor.values)
        #: The axes that differ from block to block of the packing kernel, and those of a block's lines.
        self._blocks, self._eight = (*self.batch, group, pair), (thread, side)
        self.order = TileOrder(extent(group) * 4 * width * count, size, cores)

        k = flat((stage, chunk, self._element))
        inside = minimum(k, size - 1)
        if is_multiple(size, run):
            inside = minimum(flat(self._chunks), size // run - 1) * run + self._element.dim
        row = minimum(flat((group, thread, pair, side)), rows - 1)
        rewrite = Rewriter(locate(row, factor.rows) | locate(inside, factor.depth))
        self.values = [
            within(k, size, converted(rewrite(x), factor.dtype.computed_as)) for x in factor.values
        ]
        self.lines = [
            (position(group) * count + n) * 4 * width + flat((pair, thread, side)) for n in range(count)
        ]

    def scaling(self) -> Map:
        lines = self.order.lines
        buffer, first = Buffer(DType.F32, points(self.batch) * lines), flat(self.batch) * lines
        scales = (row_scale(x, (*self._chunks, self._element)) for x in self.values)
        stores = (Store(buffer, first + line, x) for line, x in zip(self.lines, scales, strict=True))
        return Map((*self._blocks, *self._eight), tuple(stores))

    def placing(self, elements: Sequence[Sequence[Scalar]]) -> Map:
        """The map that stores the parts of each value's `elements`."""
        order, (stage, chunk) = self.order, self._chunks
        buffer, first = Buffer(order.dtype, points(self.batch) * order.size), flat(self.batch) * order.size
        stores = tuple(
            Store(buffer, first + offset, x)
            for line, parts in zip(self.lines, elements, strict=True)
            for offset, x in zip(order.offsets(line, flat((stage, chunk, self._element))), parts, strict=True)
        )
        return Map((*self._blocks, stage, chunk, *self._eight, self._element), stores)

    def generate(self, maps: Sequence[Map], context: CudaContext, early: bool) -> Generated:
        """The kernel of the maps, in which a block takes eight lines of each value, and a thread a chunk."""
        chunks, code, (*scaling, placing) = points(self._chunks), CudaWriter(), maps
        turns = -(-typical(chunks) * EIGHT // _MOST_THREADS)
        threads = -(-typical(chunks) * EIGHT // (turns * _WARP)) * _WARP
        scalars, run = Scalars(code, context.checks), WIDEST // self.order.dtype.itemsize

        @contextlib.contextmanager
        def each_chunk() -> Iterator[None]:
            with code.loop("c", chunks, f"threadIdx.x / {EIGHT}", threads // EIGHT, min(turns, 2)) as c:
                code.bind_flat(self._chunks, c)
                yield

        code.line("wait_for_earlier_kernels();")
        code.bind_flat(self._blocks, "blockIdx.x")
        code.bind_flat(self._eight, f"(threadIdx.x % {EIGHT})")
        folds = [x for kernel in scaling for x in walk(kernel.scalars) if isinstance(x, Fold)]
        for kernel in scaling:
            totals = code.values(
                "f32", "totals", [literal(identity(x.function, x.dtype), x.dtype) for x in folds]
            )
            with each_chunk():
                loaded = RunArrays(code, loads_along(self.values, self._element), self._element, run)
                loaded.move("0", "0")
                with code.loop("e", run, unroll="all") as e:
                    code.bind(self._element, e)
                    loaded.remember("0", e)
                    for n, x in enumerate(folds):
                        code.line(f"{totals}[{n}] = op::{x.function}_({totals}[{n}], {scalars(x.body)});")
            for n, x in enumerate(folds):
                combined = f"combine_lines<{threads}>({totals}[{n}], {n}, {combiner(x.function, x.dtype)})"
                code.remember(x, code.let("f32", combined))
            scalars.store(kernel.stores, f"threadIdx.x < {EIGHT}")
            for store in kernel.stores:
                code.remember(Load(store.buffer, store.offset), scalars(store.value))
        with each_chunk():
            Runs(scalars, placing.stores, self._element, run, 1).write(lambda _: RunPlace("0", ()))
        geometry = Geometry(threads, len(folds) * threads, early=early)
        return code.finish("tiles", ["runs"], geometry, points(self._blocks), "")
