"""Describes each factor of a contraction as a matrix of rows by depth, and how it comes to a tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Literal

from recurro.engines.cuda.context import CudaContext, typical
from recurro.engines.cuda.jobs import Job
from recurro.engines.cuda.maps.runs import WIDEST
from recurro.engines.cuda.packing import pack, zero
from recurro.ir.dims import Dim, Expr, Symbol, ceil_divide, stride_of, symbols_of, terms_of, total
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, sums_of
from recurro.lower.offsets import calls_on, flat, is_multiple, locate, points, step_along
from recurro.lower.precompute import is_constant
from recurro.lower.rewrite.axes import indices_in
from recurro.lower.scalar import (
    Apply,
    Convert,
    Load,
    Number,
    Rewriter,
    Scalar,
    choose,
    extent,
    new_axis,
    walk,
)
from recurro.lower.views import converted

#: The bytes of a tile's line, which is the depth of one stage.
LINE = 128
#: As in implicit.cuh.
TF32_NUDGE = 1.000352


@dataclass(frozen=True)
class Gathered:
    """A matrix whose element is `value`, or zero where one of `valid` is negative.

    If it is `copied`, the value is a load of which each 16 bytes `along` the last axis of its depth or its
    rows are neighbours. Otherwise it is computed element by element, with neighbouring threads `along` those.
    """

    rows: tuple[Symbol, ...]
    depth: tuple[Symbol, ...]
    value: Scalar
    valid: tuple[Dim, ...]
    along: Literal["depth", "rows"]
    copied: bool
    #: Whether it has still to be multiplied by `TF32_NUDGE` on its way to the tile, and so is not `copied`.
    nudged: bool = False
    #: How many neighbours along the depth are the matrix's own, from the present one on. Zeros follow them.
    left: Dim | None = None

    @property
    def transposed(self) -> bool:
        """Whether its tile's lines run along the rows."""
        return self.copied and self.along == "rows"


@dataclass(frozen=True)
class GateTerm:
    """A product that adds to the `gates`, which number the kernel's sums in order.

    The rows of its weights are a gate and a unit.
    """

    operand: Gathered
    weights: Gathered
    gates: range


@dataclass(frozen=True)
class ImplicitProduct:
    """A contraction whose factors are held as `dtype`. For `tf32` that is float32.

    If it is `split`, tensor cores multiply each float32 in two parts, with the accuracy of multiply-adds.

    Its `rows` are the kernel's in the order of the operand's strides. The last may be longer, to end with
    a whole chunk.
    """

    kernel: Contraction
    rows: tuple[Symbol, ...]
    terms: tuple[GateTerm, ...]
    dtype: DType
    tf32: bool
    split: bool = False
    #: The number of rows to choose a blocking for, if that is not their typical number.
    likely_rows: int = 0

    @cached_property
    def gates(self) -> list[int]:
        """The numbers of the sums."""
        return [x.number for x in sums_of(self.kernel.scalars)]

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """The typical numbers of matrices, of rows and of units."""
        kernel = self.kernel
        return (
            typical(points(kernel.batch)),
            self.likely_rows or typical(points(self.rows)),
            typical(extent(kernel.unit)),
        )

    @property
    def is_on_cores(self) -> bool:
        return self.tf32 or self.split or self.dtype.itemsize == 2

    @property
    def stage_depth(self) -> int:
        return LINE // self.dtype.itemsize

    def stages(self, term: GateTerm) -> Dim:
        return ceil_divide(points(term.operand.depth), self.stage_depth)


def implicit_product(
    kernel: Contraction, context: CudaContext, split: bool = False
) -> tuple[ImplicitProduct, list[Job]]:
    """Describes a contraction with float32 sums, and gives the jobs that pack its weights."""
    dtypes = {context.multiplied_as(list(x.scalars), DType.F32) for x in kernel.products}
    dtype = dtypes.pop() if len(dtypes) == 1 else DType.F32
    tf32 = dtype is DType.F32 and all(map(context.allows_tf32, kernel.products))
    kernel = replace(kernel, rows=_by_stride(kernel.rows, kernel.products[0].operand))
    rows = _lengthened(kernel.rows, kernel.products, dtype)
    whole, terms, jobs = ImplicitProduct(kernel, rows, (), dtype, tf32, split), [], []
    for product in kernel.products:
        axes = _by_stride(product.axes, product.operand)
        depth = _lengthened(axes, [product], dtype)
        product = product.rewritten(
            Rewriter(
                {a: b.dim for a, b in zip((*kernel.rows, *axes), (*rows, *depth), strict=True) if a != b}
            )
        )
        left = None if depth == axes else extent(axes[-1]) - depth[-1].dim
        operand = _gathered(rows, depth, product.operand, product.valid, dtype, left)
        for gates in _neighbours(whole.gates, product):
            values = [product.weights[whole.gates[gate]] for gate in gates]
            values = values if left is None else [choose([left - 1], x, zero(x.dtype)) for x in values]
            weights, packing = _weights(whole, depth, values, context)
            terms.append(GateTerm(operand, weights, gates))
            jobs += packing
    return replace(whole, terms=tuple(terms)), jobs


def parted(index: Dim, depth: Sequence[Symbol]) -> tuple[Dim, Dim]:
    """The terms of `index` that stay the same along the depth, and the others."""
    terms = (Expr((term,)) for term in terms_of(index) if term[0])
    moving = total(term for term in terms if not term.symbols.isdisjoint(depth))
    return index - moving, moving


def _by_stride(axes: Sequence[Symbol], operand: Scalar) -> tuple[Symbol, ...]:
    assert isinstance(operand, Load)
    return tuple(sorted(axes, key=lambda axis: -abs(step_along(operand.offset, axis))))


def _lengthened(axes: tuple[Symbol, ...], products: Sequence[Product], dtype: DType) -> tuple[Symbol, ...]:
    """The axes, of which the last ends with a whole chunk if all the operands have room for that."""
    chunk = WIDEST // dtype.itemsize
    if not axes or not all(_has_chunks(x.operand, x.valid, axes[-1], chunk) for x in products):
        return axes
    if is_multiple(size := extent(axes[-1]), chunk):
        return axes
    return (*axes[:-1], new_axis(f"{axes[-1].name}_whole", size + -size % chunk))


def _has_chunks(value: Scalar, valid: Sequence[Dim], axis: Symbol, chunk: int) -> bool:
    """Whether it is a load of which each `chunk` points of `axis` can be read at once, also at the end."""
    if (
        not isinstance(value, Load)
        or value.dtype is not DType.F32
        or any(axis in symbols_of(x) for x in valid)
    ):
        return False
    has_room = is_multiple(extent(axis), chunk) or (
        isinstance(axis.high, int) and is_multiple(value.buffer.size, chunk)
    )
    return has_room and stride_of(value.offset, axis) == 1 and is_multiple(value.offset - axis.dim, chunk)


def _neighbours(numbers: Sequence[int], product: Product) -> Iterator[range]:
    """The runs of gates to which a product adds."""
    for is_own, run in groupby(range(len(numbers)), lambda gate: numbers[gate] in product.weights):
        if is_own:
            gates = list(run)
            yield range(gates[0], gates[-1] + 1)


def _gathered(
    rows: tuple[Symbol, ...],
    depth: tuple[Symbol, ...],
    value: Scalar,
    valid: tuple[Dim, ...],
    dtype: DType,
    left: Dim | None = None,
) -> Gathered:
    while isinstance(value, Convert) and value.type in (dtype, DType.F32):
        value = value.operand
    whole = new_axis("depth", points(depth))
    rewrite = Rewriter(locate(whole.dim, depth))
    indices = [*indices_in([rewrite(value)]), *map(rewrite.index, valid)]
    if len(depth) > 1 and left is None and not calls_on(indices, [whole]):
        depth, value, valid = (whole,), rewrite(value), tuple(map(rewrite.index, valid))
    offsets = [x.offset for x in walk([value]) if isinstance(x, Load)]

    def has_neighbours(axes: Sequence[Symbol]) -> bool:
        return any(stride_of(offset, axis) == 1 for offset in offsets for axis in axes[-1:])

    is_across = has_neighbours(rows) and not has_neighbours(depth)
    chunk, (*_, axis) = WIDEST // dtype.itemsize, rows if is_across else depth
    copied = (
        isinstance(value, Load)
        and _has_chunks(value, valid, axis, chunk)
        # Rows that have only one axis may end within a chunk.
        and (is_multiple(extent(axis), chunk) or (is_across and points(rows) == extent(axis)))
        and all(symbols_of(parted(x, depth)[1]).isdisjoint(rows) for x in (value.offset, *valid))
    )
    if not copied and left is not None:
        valid, left = (*valid, left - 1), None
    return Gathered(rows, depth, value, valid, "rows" if is_across else "depth", copied, left=left)


def _weights(
    whole: ImplicitProduct, depth: tuple[Symbol, ...], values: Sequence[Scalar], context: CudaContext
) -> tuple[Gathered, list[Job]]:
    """They are packed, unless neighbouring threads find neighbouring elements where they lie."""
    kernel, dtype, gate = whole.kernel, whole.dtype, new_axis("gate", len(values))
    rows = (gate, kernel.unit)
    found = _gathered(rows, depth, values[0], (), dtype)
    if whole.split and len(values) == 1 and found.copied and found.along == "depth":
        return found, []
    is_coalesced = not whole.split and (found.copied or found.along == "rows")
    if len(values) == 1 and is_coalesced and not is_constant(values, (*kernel.batch, kernel.unit, *depth)):
        # Tensor cores take weights of 32 bits only along their depth.
        is_copied = found.copied and not whole.tf32 and (dtype.itemsize == 2 or found.along == "depth")
        return replace(found, copied=is_copied, nudged=whole.tf32), []

    batch = [axis for axis in kernel.batch if any(axis in x.symbols for x in values)]
    along = new_axis("depth", ceil_divide(points(depth), whole.stage_depth) * whole.stage_depth)
    offset, unravel = flat((*batch, *rows, along)), Rewriter(locate(along.dim, depth))
    placed = {}
    for n, value in enumerate(values):
        wide = converted(unravel(value), DType.F32)
        wide = Apply("mul", (wide, Number(TF32_NUDGE, DType.F32))) if whole.tf32 else wide
        placed[Rewriter({gate: n}).index(offset)] = choose(
            [points(depth) - 1 - along.dim], wide, zero(DType.F32)
        )
    size = points((*batch, *rows, along))
    buffer, jobs = pack((*batch, kernel.unit, along), placed, dtype, size, context)
    return Gathered(rows, (along,), Load(buffer, offset), (), "depth", copied=True), jobs
