"""Gives the sums of products in a scan's body one form, however the cell spelled them.

A vector times weights is a `Dot`, with the weights second. A vector times any other matrix is a `Fold`.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from recurro.ir.dims import Symbol
from recurro.lower.kernels import Map, stored
from recurro.lower.offsets import points, strides
from recurro.lower.rewrite.sums import as_fold
from recurro.lower.scalar import Apply, Buffer, Convert, Dot, Fold, Load, Number, Rewriter, Scalar, walk
from recurro.lower.translate.products.matmul import NARROW


def with_plain_products(
    kernels: Sequence[Map], states: Iterable[Buffer], time: Symbol, *, finds_weights: bool
) -> list[Map]:
    """Rewrites the products of kernels that are not yet fused. Folds stay unless it `finds_weights`."""
    changing = {*states, *(buffer for kernel in kernels for buffer in stored(kernel))}
    return [_Products(kernel, changing, time, finds_weights).plain() for kernel in kernels]


def changes(factor: Scalar, buffers: Collection[Buffer], time: Symbol) -> bool:
    """Whether a factor depends on the time, or on one of the `buffers`."""
    return time in factor.symbols or any(isinstance(x, Load) and x.buffer in buffers for x in walk([factor]))


class _Products:
    def __init__(self, kernel: Map, changing: Collection[Buffer], time: Symbol, finds_weights: bool) -> None:
        self._kernel, self._changing, self._time, self._finds_weights = kernel, changing, time, finds_weights

    def plain(self) -> Map:
        sums = (x for x in walk(self._kernel.scalars) if isinstance(x, Dot | Fold))
        if not (given := dict[Scalar, Scalar]((x, y) for x in sums if (y := self._plain(x)) is not x)):
            return self._kernel
        rewrite = Rewriter(given=given)
        return replace(self._kernel, stores=tuple(store.rewritten(rewrite) for store in self._kernel.stores))

    def _plain(self, total: Dot | Fold) -> Scalar:
        match total:
            case Fold("add", (k,), Apply("mul", (a, b))) if self._finds_weights:
                return self._with_weights(k, a, b) or self._with_weights(k, b, a) or total
            case Dot((k,), (), a, b, False) if changes(b, self._changing, self._time):
                is_used_once = any(x.symbols.issuperset(self._kernel.axes) for x in (a, b))
                return self._with_weights(k, b, a) or (as_fold(total) if is_used_once else total)
        return total

    def _with_weights(self, k: Symbol, operand: Scalar, weight: Scalar) -> Dot | None:
        """The `Dot` of the two, if the second is a matrix of fixed sizes that no step changes."""
        units = points(x for x in self._kernel.axes if x in weight.symbols - operand.symbols)
        is_matrix = (
            isinstance(k.high, int) and k in weight.symbols and isinstance(units, int) and units >= NARROW
        )
        is_vector = isinstance(operand, Load) and strides(operand.offset, (k, *self._kernel.axes)) is not None
        is_plain = all(isinstance(x, Load | Number | Apply | Convert) for x in walk([weight]))
        is_float = operand.dtype.is_float and operand.dtype is weight.dtype
        if is_matrix and is_vector and is_plain and is_float and k in operand.symbols:
            return (
                None if changes(weight, self._changing, self._time) else Dot((k,), (), operand, weight, False)
            )
        return None
