"""Translates `inverse` by forward substitution: each row of the result is made from the rows above it."""

from recurro.lower.kernels import Loop, Map, Store
from recurro.lower.offsets import Index
from recurro.lower.scalar import Apply, Fold, Scalar, choose, new_axis
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.views import Region, View, number


def inverse(block: Block, a: View) -> View:
    *batch, size, _ = a.shape
    a, result = block.stored(a, range(len(a.shape))), Region.scratch(a.dtype, a.shape)
    one, zero = number(1, a.dtype), number(0, a.dtype)

    def identity(i: Index) -> Scalar:
        return choose([i[-1] - i[-2], i[-2] - i[-1]], one, zero)

    block.fill(result.part([0] * len(a.shape), (*batch, 1, size)), View(a.dtype, (*batch, 1, size), identity))
    counter = block.axis(size - 1, "row")
    row, (*lead, column) = counter.dim + 1, block.index((*batch, size))
    above = new_axis("f0", row)
    term = Apply("mul", (a.at((*lead, row, above.dim)), result.view.at((*lead, above.dim, column))))
    value = Apply("add", (identity((row, column)), Fold("add", (above,), term)))
    kernel = Map(
        axes_of((*lead, column)), (Store(result.buffer, result.offset((*lead, row, column)), value),)
    )
    reason = "it makes each row of an inverse from the rows above it"
    block.steps.append(Loop(counter, None, (kernel,), "substitution", reason, block.sources))
    return result.view
