"""Turns a contraction into products of plain matrices for cuBLASLt, with maps before and after as needed."""

from __future__ import annotations

from collections.abc import Sequence

from recurro.engines.cuda.context import HALVES, Context, typical
from recurro.engines.cuda.jobs import Job, LibraryProduct, Strided
from recurro.engines.cuda.maps import generate_map
from recurro.engines.cuda.packing import flat, pack, zero
from recurro.ir.dims import Dim, Symbol, ceil_divide, provably_nonnegative, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, sums_of
from recurro.lower.offsets import locate, points
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Load,
    Number,
    Rewriter,
    Scalar,
    Sum,
    choose,
    extent,
    new_axis,
    position,
)

#: Below this many multiply-adds, a generated kernel with its epilogue fused is as quick.
_LARGE = 1 << 24
#: The same, where the library's kernel is all that would be launched.
_LARGE_AND_PLAIN = 1 << 21
#: From this many columns on, copying the operand costs less than the library saves.
_WIDE, _WIDE_ON_TENSOR_CORES = 256, 32
#: The library's fastest kernels need rows whose starts and lengths are multiples of 16 bytes.
_ROW_ALIGNMENT = 8
#: Some of the library's kernels number their matrices by the grid's z, which goes no higher.
_MAX_BATCH = 65535


def pitch_for(columns: Dim) -> Dim:
    return ceil_divide(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def stride_along(offset: Dim, axes: Sequence[Symbol]) -> Dim | None:
    """How `offset` grows with the flat number of a point of `axes`, or None if it is not in proportion."""
    moving = [axis for axis in axes if extent(axis) != 1]
    stride = stride_of(offset, moving[-1]) if moving else 0
    if (
        stride is None
        or symbols_of(stride) & set(axes)
        or symbols_of(offset - stride * flat(moving)) & set(moving)
    ):
        return None
    return stride


def suits_library(kernel: Contraction, context: Context) -> bool:
    """Large products of floats do. Copying an operand into a plain matrix pays only if it is much used."""
    sums = sums_of(kernel.scalars)
    if len({total.dtype for total in sums}) != 1 or not sums[0].dtype.is_float:
        return False
    if not provably_nonnegative(_MAX_BATCH - points(kernel.batch)):
        return False
    results = typical(points((*kernel.batch, *kernel.rows, kernel.unit)))
    least = _LARGE_AND_PLAIN
    for product in kernel.products:
        dtype = _factor_type(product, sums[0].dtype, context)
        if not provably_nonnegative(points(product.axes) - 1):
            return False
        on_tensor_cores = dtype in HALVES or context.precision == "tf32"
        is_plain = _plain_operand(kernel, product, dtype) is not None
        columns = typical(extent(kernel.unit)) * len(product.weights)
        if not is_plain and columns < (_WIDE_ON_TENSOR_CORES if on_tensor_cores else _WIDE):
            return False
        if not is_plain or _stored_directly(kernel, dtype) is None:
            least = _LARGE
    return results * sum(typical(points(p.axes)) * len(p.weights) for p in kernel.products) >= least


def library_jobs(kernel: Contraction, context: Context) -> list[Job]:
    """The columns of a product are its units, with the sums of each side by side."""
    jobs: list[Job] = []
    results: dict[int, list[Scalar]] = {}
    sum_type = sums_of(kernel.scalars)[0].dtype
    for product in kernel.products:
        dtype, columns = _factor_type(product, sum_type, context), extent(kernel.unit) * len(product.weights)
        operand, depth = _plain_operand(kernel, product, dtype), points(product.axes)
        if operand is None:
            depth = pitch_for(depth)
            value = choose(product.valid, product.operand, zero(product.operand.dtype))
            operand = _copied(kernel, kernel.rows, product, [value], dtype, jobs, context)
        weights = _copied(
            kernel, [kernel.unit], product, list(product.weights.values()), dtype, jobs, context
        )
        result = _stored_directly(kernel, dtype)
        if result is None:
            pitch = pitch_for(columns)
            buffer = Buffer(sum_type, points((*kernel.batch, *kernel.rows)) * pitch)
            result = Strided(buffer, 0, pitch, points(kernel.rows) * pitch)
            first = flat((*kernel.batch, *kernel.rows)) * pitch + position(kernel.unit) * len(product.weights)
            for n, number in enumerate(product.weights):
                results.setdefault(number, []).append(Load(buffer, first + n))
        sizes = (points(kernel.batch), points(kernel.rows), columns, depth)
        jobs.append(
            LibraryProduct(
                *sizes, operand, weights, result, context.precision == "tf32" and dtype is DType.F32
            )
        )
    return [*jobs, generate_map(_epilogue(kernel, results), context)] if results else jobs


def _factor_type(product: Product, sum_type: DType, context: Context) -> DType:
    return context.multiplied_as(list(product.scalars), sum_type)


def _matrices(kernel: Contraction, buffer: Buffer, start: Dim, columns: Dim) -> Strided | None:
    """The matrices whose rows, of `columns` elements, begin at `start`."""
    row_stride = stride_along(start, kernel.rows) if points(kernel.rows) != 1 else pitch_for(columns)
    batch_stride = stride_along(start, kernel.batch)
    if row_stride is None or batch_stride is None:
        return None
    axes = {*kernel.batch, *kernel.rows, kernel.unit}
    if axes & (symbols_of(row_stride) | symbols_of(batch_stride)):
        return None
    if not provably_nonnegative(row_stride - columns) or not provably_nonnegative(batch_stride):
        return None
    return Strided(buffer, Rewriter(dict.fromkeys(axes, 0)).index(start), row_stride, batch_stride)


def _plain_operand(kernel: Contraction, product: Product, dtype: DType) -> Strided | None:
    load = product.operand
    if product.valid or not isinstance(load, Load) or load.buffer.dtype is not dtype:
        return None
    if stride_along(load.offset, product.axes) != 1:
        return None
    start = Rewriter(dict.fromkeys(product.axes, 0)).index(load.offset)
    matrices = _matrices(kernel, load.buffer, start, points(product.axes))
    if (
        matrices
        and dtype in HALVES
        and any(n != pitch_for(n) for n in (matrices.row_stride, points(product.axes)))
    ):
        return None
    return matrices


def _copied(
    kernel: Contraction,
    rows: Sequence[Symbol],
    product: Product,
    values: Sequence[Scalar],
    dtype: DType,
    jobs: list[Job],
    context: Context,
) -> Strided:
    """Matrices that have, for each point of `rows`, a row of each of `values`, padded with zeros."""
    batch = kernel.batch if any(x.symbols & set(kernel.batch) for x in values) else ()
    depth = new_axis("depth", pitch_for(points(product.axes)))
    unraveled = Rewriter(locate(depth.dim, product.axes))
    first, pitch = flat((*batch, *rows)) * len(values), extent(depth)
    placed = {
        (first + n) * pitch + depth.dim: choose(
            [points(product.axes) - 1 - depth.dim], unraveled(x), zero(x.dtype)
        )
        for n, x in enumerate(values)
    }
    size = points(rows) * len(values) * pitch
    buffer, filling = pack(
        (*batch, *rows, depth), placed, dtype, points(batch) * size, context, kernel.unit in rows
    )
    jobs += filling
    return Strided(buffer, 0, pitch, size if batch else 0)


def _stored_directly(kernel: Contraction, factor_type: DType) -> Strided | None:
    """Where the library can put its result, if the kernel only stores its sums as they are."""
    (product, *others), first = kernel.products, kernel.stores[0]
    if others or len(kernel.stores) != len(product.weights):
        return None
    for n, (store, number) in enumerate(zip(kernel.stores, product.weights, strict=True)):
        total = store.value
        if not isinstance(total, Sum) or total.number != number or store.indices:
            return None
        if not isinstance(total.start, Number) or total.start.value != 0:
            return None
        if store.buffer is not first.buffer or store.offset - first.offset != n:
            return None
    if first.buffer.dtype not in (factor_type, factor_type.computed_as):
        return None
    if stride_of(first.offset, kernel.unit) != len(kernel.stores):
        return None
    start = Rewriter({kernel.unit: 0}).index(first.offset)
    return _matrices(kernel, first.buffer, start, extent(kernel.unit) * len(kernel.stores))


def _epilogue(kernel: Contraction, results: dict[int, list[Scalar]]) -> Map:
    def added_up(scalar: Scalar) -> Scalar:
        if not isinstance(scalar, Sum):
            return scalar
        total = scalar.start
        for result in results.get(scalar.number, ()):
            total = Apply("add", (total, result))
        return total

    rewrite = Rewriter(replace=added_up)
    return Map((*kernel.batch, *kernel.rows, kernel.unit), tuple(s.rewritten(rewrite) for s in kernel.stores))
