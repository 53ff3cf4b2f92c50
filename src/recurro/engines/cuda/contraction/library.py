"""Turns a contraction into products of plain matrices for cuBLASLt, with maps before and after as needed."""

from dataclasses import replace

from recurro.engines.cuda.context import HALVES, CudaContext, typical
from recurro.engines.cuda.contraction.matrices import Factor, as_matrices, fills_words, is_aligned, pitch_for
from recurro.engines.cuda.gpus import costs_of
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.emit import generate_map
from recurro.engines.cuda.packing import zero
from recurro.ir.dims import MAX_SIZE, Dim, minimum, provably_nonnegative, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, sums_of
from recurro.lower.offsets import flat, points
from recurro.lower.precompute import is_constant
from recurro.lower.rewrite.sums import stores_with
from recurro.lower.scalar import (
    Buffer,
    Fold,
    Load,
    Number,
    Scalar,
    Sum,
    choose,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.runtime.cuda.commands import BySize, Matrix, Multiply

#: Some of the library's kernels number their matrices by the grid's z, which goes no higher.
_MAX_BATCH = 65535
#: The rows and the columns of results that a block of the library's is taken to have.
_TILE = 128
#: A product that is split has at most this many pieces. Each one in its batch costs a call of the library.
_MAX_PIECES, _MAX_SPLIT_BATCH = 32, 8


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
        is_plain = factors_of(kernel, product, dtype)[0].in_place() is not None
        columns = typical(extent(kernel.unit)) * len(product.weights)
        if dtype is DType.I8 and extent(kernel.unit) * len(product.weights) % 4 != 0:
            return False
        if not is_plain and columns < (
            gpu.wide_product_on_tensor_cores if on_tensor_cores else gpu.wide_product
        ):
            return False
        if not is_plain or stored_directly(kernel, dtype) is None:
            least = gpu.large_product
    return results * sum(typical(points(p.axes)) * len(p.weights) for p in kernel.products) >= least


def library_jobs(kernel: Contraction, context: CudaContext) -> list[Job]:
    """The jobs of a contraction by cuBLASLt. Whether its depth is split depends on each call's sizes."""
    products = [_LibraryProduct(kernel, product, context) for product in kernel.products]
    copies = [job for product in products for job in product.copies]
    deepest = max(products, key=lambda product: typical(product.depth))
    pieces, longest = deepest.pieces()

    def jobs(count: int) -> list[Job]:
        found: list[Job] = []
        terms: dict[int, list[Scalar]] = {}
        for product in products:
            multiplies, results = product.multiplied(count if product.depth == deepest.depth else 1)
            found += multiplies
            for number, result in results.items():
                terms.setdefault(number, []).append(result)
        if terms:
            axes = (kernel.unit, *kernel.rows) if _runs_along_rows(kernel) else (*kernel.rows, kernel.unit)
            found.append(generate_map(Map((*kernel.batch, *axes), stores_with(kernel, terms)), context))
        return found

    if pieces == 1 or provably_nonnegative(longest - deepest.depth):
        return [*copies, *jobs(1)]
    if provably_nonnegative(deepest.depth - longest - 1):
        return [*copies, *jobs(pieces)]
    return [*copies, BySize(deepest.depth, ((longest, jobs(1)), (MAX_SIZE, jobs(pieces))))]


class _LibraryProduct:
    """One product of a contraction as two matrices, with the `copies` that make them.

    It has a column for each sum of each unit.
    """

    def __init__(self, kernel: Contraction, product: Product, context: CudaContext) -> None:
        self._kernel, self._context, self._sum_type = kernel, context, sums_of(kernel.scalars)[0].dtype
        self._dtype = dtype = _factor_type(product, self._sum_type, context)
        self._is_tf32, count = context.precision == "tf32" and dtype is DType.F32, len(product.weights)
        self._rows, self._columns = points(kernel.rows), extent(kernel.unit) * count
        self.depth = depth = points(product.axes)
        shortest = min(map(typical, (self._rows, self._columns, depth)))
        is_large = shortest >= costs_of(context.target).padded_product
        aligns = is_large and (self._is_tf32 or dtype in HALVES)
        left, right = (replace(x, aligns=aligns) for x in factors_of(kernel, product, dtype))

        self._result = stored_directly(kernel, dtype)
        if aligns and self._result and not is_aligned(self._result, self._rows, self._columns):
            self._result = None
        is_odd = not (self._result or _runs_along_rows(kernel) or fills_words(self._columns, dtype))
        are_constant = is_constant(right.values, (*kernel.batch, kernel.unit, *product.axes))
        operand, weights, places = left.in_place(), None, None
        if not are_constant and not (aligns and is_odd):
            weights = right.in_place()
            if not (weights or self._result):
                weights, places = right.in_place_by_value() or (None, None)
        # A copy that runs along the depth is padded, for which the other factor must be a copy too.
        if operand is None and (weights is None or not (left.lies_transposed or fills_words(depth, dtype))):
            self.depth, weights, places = pitch_for(depth, dtype), None, None
        unit = position(kernel.unit)
        self._column_of = {
            number: places[n] * extent(kernel.unit) + unit if places else unit * count + n
            for n, number in enumerate(product.weights)
        }

        self.copies: list[Job] = []
        pads = aligns and not self._result
        if operand is None:
            operand, self.copies = left.copied(self.depth, context, are_weights=False)
            self._rows = pitch_for(self._rows, dtype) if pads and operand.transposed else self._rows
        if weights is None:
            weights, copying = right.copied(self.depth, context, are_weights=True)
            self.copies += copying
            self._columns = pitch_for(self._columns, dtype) if pads else self._columns
        self._operand, self._weights = operand, weights

    def pieces(self) -> tuple[int, int]:
        """In how many pieces to take a long depth, so that few results fill the GPU, and what depth is long.

        The library does that by itself for 16 bits, and in tf32 for depths not far beyond the other sizes.
        """
        batch, rows, columns = points(self._kernel.batch), self._rows, self._columns
        if not (isinstance(batch, int) and isinstance(rows, int) and isinstance(columns, int)):
            return 1, 0
        target, tiles = self._context.target, -(-rows // _TILE) * -(-columns // _TILE)
        pieces = min(2 * target.processors // max(tiles, 1), _MAX_PIECES)
        if self._dtype.itemsize < 4 or batch > _MAX_SPLIT_BATCH or pieces < 4:
            return 1, 0
        if not self._is_tf32:
            return pieces, costs_of(target).long_plain_depth
        return pieces, max(costs_of(target).long_depth, 4 * rows, 4 * columns)

    def multiplied(self, pieces: int) -> tuple[list[Job], dict[int, Scalar]]:
        """The calls of the library, and each sum's term unless they have stored the sums already."""
        kernel, batch = self._kernel, points(self._kernel.batch)
        factors = (batch, self._rows, self._columns, self.depth, self._operand, self._weights)
        if self._result and pieces == 1:
            return [Multiply(*factors, self._result, self._is_tf32)], {}
        transposed = _runs_along_rows(kernel)
        lines, run = (self._columns, self._rows) if transposed else (self._rows, self._columns)
        pitch, slots = pitch_for(run), pieces + (pieces > 1)
        buffer = Buffer(self._sum_type, batch * slots * lines * pitch)
        result = Matrix(buffer, buffer.dtype, 0, pitch, slots * lines * pitch, transposed)
        whole = Multiply(*factors, result, self._is_tf32)
        row, first = flat(kernel.rows), flat(kernel.batch) * result.batch_stride
        offsets = {
            number: first + (column * pitch + row if transposed else row * pitch + column)
            for number, column in self._column_of.items()
        }
        if pieces == 1:
            return [whole], {number: Load(buffer, offset) for number, offset in offsets.items()}
        multiplies, used = _split(whole, pieces, lines * pitch)
        piece = new_axis("piece", used)
        loads = {number: Load(buffer, x + piece.dim * lines * pitch) for number, x in offsets.items()}
        return multiplies, {number: Fold("add", (piece,), load) for number, load in loads.items()}


def _split(whole: Multiply[Buffer], pieces: int, gap: Dim) -> tuple[list[Job], Dim]:
    """Each product as a batch of equal pieces of its depth, then the rest, whose results lie `gap` apart.

    It also gives the number of results that each product then has.
    """
    factors = (whole.operand, whole.weights)
    multiple = 1 if all(x.transposed for x in factors) else pitch_for(1, whole.operand.dtype)
    length = whole.depth // (pieces * multiple) * multiple
    rest = whole.depth - pieces * length

    def part(member: int, first: int, count: Dim, depth: Dim) -> Multiply[Buffer]:
        def moved(x: Matrix[Buffer], stride: Dim) -> Matrix[Buffer]:
            return replace(x, offset=x.offset + member * x.batch_stride + first * stride, batch_stride=stride)

        operand, weights = (moved(x, length * (x.pitch if x.transposed else 1)) for x in factors)
        result = moved(whole.result, gap)
        return replace(whole, batch=count, depth=depth, operand=operand, weights=weights, result=result)

    parts = [(0, pieces, length), *[(pieces, minimum(rest, 1), rest)] * (rest != 0)]
    return [part(n, *x) for n in range(typical(whole.batch)) for x in parts], pieces + minimum(rest, 1)


def _factor_type(product: Product, sum_type: DType, context: CudaContext) -> DType:
    return context.multiplied_as(list(product.scalars), sum_type)


def factors_of(kernel: Contraction, product: Product, dtype: DType) -> tuple[Factor, Factor]:
    """The operand and the weights."""
    operand = choose(product.valid, product.operand, zero(product.operand.dtype))
    return (
        Factor(kernel.batch, kernel.rows, product.axes, [operand], dtype),
        Factor(kernel.batch, [kernel.unit], product.axes, list(product.weights.values()), dtype),
    )


def stored_directly(kernel: Contraction, factor_type: DType) -> Matrix[Buffer] | None:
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
