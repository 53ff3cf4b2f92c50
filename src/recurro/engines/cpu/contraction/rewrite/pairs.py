"""Takes the depth of a product two terms at a time, as products of bfloat16 need their factors."""

from collections.abc import Sequence

from recurro.engines.cpu.contraction.multipliers import stored_dtype
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, ceil_divide, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.offsets import locate
from recurro.lower.scalar import Load, Rewriter, Scalar, choose, extent, moving, new_axis
from recurro.lower.storage import storage_of
from recurro.lower.views import number


def is_paired(term: Product, target: Target) -> bool:
    """Whether copies of the factors would let the machine multiply them in pairs."""
    factors = {stored_dtype(term.operand), storage_of(term.weights.values(), DType.F32)}
    return target.dots_bfloat16 and factors == {DType.BF16}


class TermRange:
    """So many points of the `summed` axes from the `first`, in steps `k` of one or, if `paired`, two halves.

    An odd count then ends with a zero.
    """

    def __init__(self, summed: Sequence[Symbol], first: Dim, count: Dim, *, paired: bool) -> None:
        self._summed, self._first, self._count = summed, first, count
        self.width = 1 + paired
        self.k, self.half = new_axis("k", ceil_divide(count, self.width)), new_axis("half", self.width)
        self.axes = (self.k, *moving(self.half))

    def product(self, term: Product) -> Product | None:
        """The part of a product over this range, and the whole of its later axes. It is None if the operand
        would not be linear in the last axis."""
        operand, axes = self.of(term.operand, 0), (self.k, *term.axes[len(self._summed) :])
        is_linear = isinstance(operand, Load) and stride_of(operand.offset, axes[-1]) is not None
        weights = {number: self.of(x, 0) for number, x in term.weights.items()}
        return Product(axes, operand, weights) if is_linear else None

    def of(self, factor: Scalar, half: Dim) -> Scalar:
        k = self.k.dim * extent(self.half) + half
        there = Rewriter(locate(self._first + k, self._summed))(factor)
        return there if half == 0 else choose([self._count - 1 - k], there, number(0, there.dtype))
