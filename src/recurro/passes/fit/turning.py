"""Computes a product in the order of axes in which it is used, and not as the transpose of that.

The gradient of a transposed factor is such a product. Vectors could store it only a lane at a time.
"""

from collections.abc import Sequence

from recurro.ops import primitives as p
from recurro.ops.array import move_axis
from recurro.ops.builder import Tensor
from recurro.passes.rules.driver import Rules, emit, made_by
from recurro.passes.rules.simplify import transpose_of_transpose, transpose_that_moves_nothing

TURNING = Rules()
TURNING.on(p.Transpose)(transpose_of_transpose)
TURNING.on(p.Transpose)(transpose_that_moves_nothing)


@TURNING.on(p.Transpose)
def transpose_of_product(op: p.Transpose, x: Tensor) -> Tensor | None:
    if op.order != (*range(x.rank - 2), x.rank - 1, x.rank - 2):
        return None
    if product := made_by(x, p.Matmul, sole=True):
        return emit(product[0], *(move_axis(factor, -1, -2) for factor in reversed(product[1])))
    found = _pointwise(x)
    return emit(found[0], *(emit(op, y) for y in found[1])) if found and _holds_product(x) else None


def _holds_product(x: Tensor) -> bool:
    """Whether pointwise work alone makes it from a product that nothing else uses."""
    found = _pointwise(x)
    return any(map(_holds_product, found[1])) if found else made_by(x, p.Matmul, sole=True) is not None


def _pointwise(x: Tensor) -> tuple[p.Primitive, Sequence[Tensor]] | None:
    if cast := made_by(x, p.Cast, sole=True):
        return cast
    return made_by(x, p.Pointwise, sole=True)


@TURNING.on(p.Pointwise)
def sum_of_products_with_one_factor(op: p.Pointwise, *terms: Tensor) -> Tensor | None:
    """The gradient of Z Z^T is G Z + G^T Z. Narrow factors would be rounded again."""
    found = [made_by(x, p.Matmul, sole=True) for x in terms] if op.function == "add" else []
    match found:
        case [(product, [a, z]), (_, [b, other])] if z is other and a.dtype is b.dtype is terms[0].dtype:
            return emit(product, a + b, z)
    return None
