"""Translates `inverse`: small blocks on the diagonal by substitution, and then ever larger ones by products.

If two neighbouring blocks have the inverses X and Y, and A has the block B below X, the block of the inverse
that lies there is Y B X.
"""

from recurro.ir.graph import TensorType
from recurro.lower.kernels import Map, Store
from recurro.lower.offsets import Index
from recurro.lower.scalar import Apply, Scalar, added, choose
from recurro.lower.translate.block import Block, axes_of
from recurro.lower.translate.products.matmul import matmul
from recurro.lower.views import Region, View, derived, filled, number

#: Substitution is written out for blocks of up to this many rows.
_SMALL = 16


def inverse(block: Block, a: View) -> View:
    *batch, size, _ = a.shape
    assert isinstance(size, int)
    count = 1 << ((size - 1) // _SMALL).bit_length()
    whole, given, zero = -(-size // count) * count, block.settled(a), number(0, a.dtype)

    def padded(i: Index) -> Scalar:
        return choose([size - 1 - i[-2], size - 1 - i[-1]], given.at(i), zero)

    a = block.strided(derived(a.dtype, (*batch, whole, whole), padded, [given], computes=False))
    blocks = _substituted(block, a, count, whole // count)
    while blocks.shape[-3] != 1:
        blocks = _merged(block, a, blocks)
    return blocks.moved((*batch, size, size), lambda i: (*i[:-2], 0, *i[-2:]))


def _substituted(block: Block, a: View, count: int, side: int) -> View:
    """[..., count, side, side]: each point of the map makes one column of a block, from the top down."""
    *batch, _, _ = a.shape
    result = Region.scratch(a.dtype, (*batch, count, side, side))
    *lead, which, column = index = block.index((*batch, count, side))
    first, rows = which * side, list[Scalar]()
    for row in range(side):
        own = choose([column - row, row - column], number(1, a.dtype), number(0, a.dtype))
        terms = (Apply("mul", (a.at((*lead, first + row, first + n)), x)) for n, x in enumerate(rows))
        rows.append(added([own, *terms]))
    stores = (Store(result.buffer, result.offset((*lead, which, n, column)), x) for n, x in enumerate(rows))
    block.steps.append(Map(axes_of(index), tuple(stores), block.sources))
    return result.view


def _merged(block: Block, a: View, blocks: View) -> View:
    """Half as many blocks, of twice the side."""
    *batch, count, side, _ = blocks.shape
    part = TensorType(a.dtype, (*batch, count // 2, side, side))
    upper = blocks.moved(part.shape, lambda i: (*i[:-3], 2 * i[-3], *i[-2:]))
    lower = blocks.moved(part.shape, lambda i: (*i[:-3], 2 * i[-3] + 1, *i[-2:]))
    below = a.moved(part.shape, lambda i: (*i[:-3], (2 * i[-3] + 1) * side + i[-2], 2 * i[-3] * side + i[-1]))
    corner = matmul(block, [lower], matmul(block, [below], upper, part), part)
    result = Region.scratch(a.dtype, (*batch, count // 2, 2 * side, 2 * side))
    for n, view in enumerate((upper, filled(part.shape, 0, a.dtype), corner, lower)):
        block.fill(result.part((*(0 for _ in batch), 0, n // 2 * side, n % 2 * side), part.shape), view)
    return result.view
