"""Gives each product factors that lie in memory, in the dtype in which it multiplies them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.spread import is_matrix, roles_of
from recurro.engines.cuda.block.steps import (
    LEAST_SIDE,
    in_order_of_loads,
    is_in_order,
    loads_in,
    most_points,
    tile_for,
)
from recurro.engines.cuda.context import HALVES, CudaContext
from recurro.engines.cuda.contraction.jobs import as_folds, needed
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Loop, Map, Product, Step, Store, stored, sums_of
from recurro.lower.rewrite.axes import coalesced
from recurro.lower.scalar import Convert, Load, Rewriter, Scalar, extent, moving, new_axis


def with_stored_factors(steps: Sequence[Step], context: CudaContext) -> list[Step]:
    """A product that is too thin for squares becomes a fold. Equal factors are stored once."""
    factors = _Factors(context)
    return [new for step in steps for new in factors.change(step)]


class _Factors:
    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._known: dict[Scalar, Load] = {}

    def change(self, kernel: Step) -> Iterator[Step]:
        if isinstance(kernel, Loop):
            kernel = replace(kernel, steps=tuple(with_stored_factors(kernel.steps, self._context)))
        elif isinstance(kernel, Contraction):
            kernel = replace(kernel, products=needed(kernel.products, kernel.scalars))
            if _fills_squares(kernel):
                before: list[Step] = []
                kernel = replace(
                    kernel, products=tuple(self._product(kernel, x, before) for x in kernel.products)
                )
                yield from before
            else:
                kernel = coalesced(as_folds(kernel))
        yield kernel
        changed = set(stored(kernel))
        self._known = {
            x: held for x, held in self._known.items() if changed.isdisjoint(y.buffer for y in loads_in([x]))
        }

    def _product(self, kernel: Contraction, product: Product, before: list[Step]) -> Product:
        dtype = self._context.multiplied_as(list(product.scalars), sums_of(kernel.scalars)[0].dtype)
        axes = moving(*kernel.batch, *kernel.rows, kernel.unit, *product.axes)
        operand, *weights = (self._factor(x, axes, dtype, before) for x in product.scalars)
        return replace(product, operand=operand, weights=dict(zip(product.weights, weights, strict=True)))

    def _factor(self, value: Scalar, axes: Sequence[Symbol], dtype: DType, before: list[Step]) -> Load:
        if isinstance(value, Convert) and isinstance(value.operand, Load):
            is_widened = value.type is DType.F32 and value.operand.buffer.dtype in HALVES
            value = value.operand if is_widened or value.type is value.operand.buffer.dtype else value
        if isinstance(value, Load) and (value.buffer.dtype is dtype or dtype not in HALVES):
            return value
        if isinstance(value, Convert) and value.type is dtype and value.operand.dtype is value.dtype:
            value = value.operand
        own = in_order_of_loads([axis for axis in axes if axis in value.symbols], value)
        named = [new_axis(f"factor{n}", extent(axis)) for n, axis in enumerate(own)]
        plain = Rewriter({old: new.dim for old, new in zip(own, named, strict=True)})(value)
        if (key := Convert(plain, dtype)) not in self._known:
            tile = self._known[key] = tile_for(named, dtype)
            before.append(Map(tuple(named), (Store(tile.buffer, tile.offset, plain),)))
        found = Rewriter({new: old.dim for old, new in zip(own, named, strict=True)})(self._known[key])
        assert isinstance(found, Load)
        return found


def _fills_squares(kernel: Contraction) -> bool:
    _, rows, columns = roles_of(kernel)
    return (
        bool(kernel.products)
        and is_matrix(rows, columns)
        and not is_in_order(kernel)
        and len({x.dtype for x in sums_of(kernel.scalars)}) == 1
        and all(
            len(x.axes) == 1 and not x.valid and most_points(x.axes) >= LEAST_SIDE for x in kernel.products
        )
    )
