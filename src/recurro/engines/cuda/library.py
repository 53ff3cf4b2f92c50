"""Turns a contraction into products of plain matrices for cuBLASLt, with maps before and after as needed."""

from collections.abc import Mapping, Sequence

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps import generate_map
from recurro.engines.cuda.matrices import Factor, as_matrices, pitch_for
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import provably_nonnegative, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, Store, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.precompute import is_constant
from recurro.lower.scalar import (
    Buffer,
    Load,
    Number,
    Rewriter,
    Scalar,
    Sum,
    added,
    choose,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.runtime.cuda.commands import Matrix, Multiply

#: Some of the library's kernels number their matrices by the grid's z, which goes no higher.
_MAX_BATCH = 65535


def suits_library(kernel: Contraction, context: CudaContext) -> bool:
    """Whether cuBLASLt should take it, as it does large products of floats or bytes.

    An operand that is not a plain matrix must be copied to one, which pays only if it is much used.
    """
    sums, gpu = sums_of(kernel.scalars), costs_of(context.target)
    if len({total.dtype for total in sums}) != 1:
        return False
    if not provably_nonnegative(_MAX_BATCH - points(kernel.batch)):
        return False
    results = typical(points((*kernel.batch, *kernel.rows, kernel.unit)))
    least = gpu.large_plain_product
    for product in kernel.products:
        dtype = _factor_type(product, sums[0].dtype, context)
        if not provably_nonnegative(points(product.axes) - 1) or not (dtype.is_float or dtype is DType.I8):
            return False
        on_tensor_cores = dtype.itemsize < 4 or context.precision == "tf32"
        is_plain = _factors(kernel, product, dtype)[0].in_place() is not None
        columns = typical(extent(kernel.unit)) * len(product.weights)
        if dtype is DType.I8 and extent(kernel.unit) * len(product.weights) % 4 != 0:
            return False
        if not is_plain and columns < (
            gpu.wide_product_on_tensor_cores if on_tensor_cores else gpu.wide_product
        ):
            return False
        if not is_plain or _stored_directly(kernel, dtype) is None:
            least = gpu.large_product
    return results * sum(typical(points(p.axes)) * len(p.weights) for p in kernel.products) >= least


def library_jobs(kernel: Contraction, context: CudaContext) -> list[Job]:
    """The jobs of a contraction by cuBLASLt. A product's columns are its units, each with its sums."""
    jobs: list[Job] = []
    results: dict[int, list[Scalar]] = {}
    sum_type = sums_of(kernel.scalars)[0].dtype
    for product in kernel.products:
        dtype, columns = _factor_type(product, sum_type, context), extent(kernel.unit) * len(product.weights)
        left, right = _factors(kernel, product, dtype)
        are_constant = is_constant(right.values, (*kernel.batch, kernel.unit, *product.axes))
        operand, weights = left.in_place(), None if are_constant else right.in_place()
        # A copy that runs along the depth is padded, for which the other factor must be a copy too.
        depth = points(product.axes)
        if operand is None and (
            weights is None or not (left.lies_transposed or depth == pitch_for(depth, dtype))
        ):
            depth, weights = pitch_for(depth, dtype), None
        if operand is None:
            operand, copying = left.copied(depth, context, are_weights=False)
            jobs += copying
        if weights is None:
            weights, copying = right.copied(depth, context, are_weights=True)
            jobs += copying
        result = _stored_directly(kernel, dtype)
        if result is None and _runs_along_rows(kernel):
            pitch = pitch_for(points(kernel.rows))
            buffer = Buffer(sum_type, points(kernel.batch) * columns * pitch)
            result = Matrix(buffer, buffer.dtype, 0, pitch, columns * pitch, transposed=True)
            place = flat((*kernel.batch, kernel.unit)) * pitch + flat(kernel.rows)
            results.setdefault(next(iter(product.weights)), []).append(Load(buffer, place))
        elif result is None:
            pitch = pitch_for(columns)
            buffer = Buffer(sum_type, points((*kernel.batch, *kernel.rows)) * pitch)
            result = Matrix(buffer, buffer.dtype, 0, pitch, points(kernel.rows) * pitch)
            first = flat((*kernel.batch, *kernel.rows)) * pitch + position(kernel.unit) * len(product.weights)
            for n, number in enumerate(product.weights):
                results.setdefault(number, []).append(Load(buffer, first + n))
        sizes = (points(kernel.batch), points(kernel.rows), columns, depth)
        is_tf32 = context.precision == "tf32" and dtype is DType.F32
        jobs.append(Multiply(*sizes, operand, weights, result, is_tf32))
    if results:
        axes = (kernel.unit, *kernel.rows) if _runs_along_rows(kernel) else (*kernel.rows, kernel.unit)
        jobs.append(generate_map(Map((*kernel.batch, *axes), stores_with(kernel, results)), context))
    return jobs


def stores_with(kernel: Contraction, terms: Mapping[int, Sequence[Scalar]]) -> tuple[Store, ...]:
    """The kernel's stores, in which each sum is its start plus the `terms` of its number."""

    def added_up(x: Scalar) -> Scalar:
        return added([x.start, *terms.get(x.number, ())]) if isinstance(x, Sum) else x

    rewrite = Rewriter(replace=added_up)
    return tuple(store.rewritten(rewrite) for store in kernel.stores)


def _factor_type(product: Product, sum_type: DType, context: CudaContext) -> DType:
    return context.multiplied_as(list(product.scalars), sum_type)


def _factors(kernel: Contraction, product: Product, dtype: DType) -> tuple[Factor, Factor]:
    operand = choose(product.valid, product.operand, zero(product.operand.dtype))
    return (
        Factor(kernel.batch, kernel.rows, product.axes, [operand], dtype),
        Factor(kernel.batch, [kernel.unit], product.axes, list(product.weights.values()), dtype),
    )


def _stored_directly(kernel: Contraction, factor_type: DType) -> Matrix[Buffer] | None:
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
    if first.buffer.dtype not in (factor_type.accumulated_as, *[factor_type] * factor_type.is_float):
        return None
    dense = flat((*kernel.batch, *kernel.rows, kernel.unit)) * len(kernel.stores)
    if not factor_type.is_float and (
        first.buffer.role != "scratch"
        or (first.offset - dense) % 4 != 0
        or symbols_of(first.offset - dense) & {*kernel.rows, kernel.unit}
    ):
        return None
    if len(kernel.stores) == 1:
        return as_matrices(first.buffer, first.offset, kernel.batch, kernel.rows, [kernel.unit])
    if stride_of(first.offset, kernel.unit) != len(kernel.stores):
        return None
    gate = new_axis("gate", len(kernel.stores))
    return as_matrices(first.buffer, first.offset + gate.dim, kernel.batch, kernel.rows, [kernel.unit, gate])


def _runs_along_rows(kernel: Contraction) -> bool:
    """Whether it stores its sums transposed, and reads nothing else that has a row and a unit."""
    (store, *others), axes = kernel.stores, {*kernel.rows, kernel.unit}
    loads = (x for x in walk(store.scalars) if isinstance(x, Load) and x.symbols >= axes)
    is_alone = not others and len(kernel.rows) == 1 and len(sums_of(kernel.scalars)) == 1 and not any(loads)
    is_float = sums_of(kernel.scalars)[0].dtype.is_float
    return is_alone and is_float and stride_of(store.offset, kernel.rows[0]) == 1
