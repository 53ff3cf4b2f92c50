"""Rewrites a recurrence so that every product multiplies one whole slot, in order."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.recurrence.rewrite.levels import in_levels
from recurro.engines.cuda.recurrence.schedule.prefetch import unrounded
from recurro.engines.cuda.recurrence.schedule.slots import CHUNK, fills_runs, is_spread, width_of, writes_to
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Recurrence, Stage, Write
from recurro.lower.scalar import Read, Rewriter, Scalar, Slot, choose, extent, new_axis, position
from recurro.lower.views import converted


class _Piece(NamedTuple):
    """A part of a product's operand, which one write gives. It begins at `first` along the depth."""

    product: Product
    first: int
    writer: Stage
    value: Scalar


def with_plain_operands(kernel: Recurrence, half: DType | None, in_chunks: bool) -> Recurrence:
    """The kernel, with a new slot for each operand that is not already one whole slot.

    Operands are multiplied as `half`, if it is given. If they travel `in_chunks`, each write begins a chunk.
    """
    kernel = in_levels(kernel)
    added: defaultdict[Stage, list[Write]] = defaultdict(list)
    copying: defaultdict[Stage, list[Stage]] = defaultdict(list)
    products: defaultdict[Stage, list[Product]] = defaultdict(list)
    for stage in kernel.stages:
        alike: defaultdict[Hashable, list[_Piece]] = defaultdict(list)
        for product in (_from_source(kernel, product, half) for product in stage.products):
            if pieces := _pieces(kernel, product):
                alike[frozenset(product.weights), pieces[0].writer] += pieces
            elif _is_plain(kernel, product, in_chunks):
                products[stage].append(product)
            else:
                (axis,) = product.axes
                slot = Slot(product.operand.dtype, width_of(axis))
                copying[stage].append(Stage(axis, (), (Write(slot, position(axis), product.operand),), ()))
                products[stage].append(replace(product, operand=Read(slot, position(axis))))
        for pieces in alike.values():
            product = pieces[0].product
            if any(x.product is not product for x in pieces) or not _is_plain(kernel, product, in_chunks):
                product, writes = _joined(pieces, CHUNK if in_chunks else 1)
                added[pieces[0].writer] += writes
            products[stage].append(product)
    stages = []
    for stage in kernel.stages:
        writes = [*stage.writes, *added[stage]]
        stages += [*copying[stage], replace(stage, products=tuple(products[stage]), writes=tuple(writes))]
    return in_levels(replace(kernel, stages=tuple(stages)))


def _from_source(kernel: Recurrence, product: Product, half: DType | None) -> Product:
    """The product, reading another slot directly if its operand is only that slot, rounded as `half`."""
    match _pieces(kernel, product):
        case [_Piece(_, 0, writer, value)]:
            value = unrounded(value, half) if half else value
            if isinstance(value, Read) and value.unit == position(writer.unit):
                return replace(product, operand=Read(value.slot, position(product.axes[0])))
    return product


def _pieces(kernel: Recurrence, product: Product) -> list[_Piece]:
    """The whole writes of one stage in this step that make up the product's operand, if there are such."""
    read, (axis,) = product.operand, product.axes
    assert isinstance(read, Read)
    pieces = []
    for stage in filter(is_spread, kernel.stages):
        for write in (write for write in stage.writes if write.slot is read.slot):
            first = write.unit - position(stage.unit) - (read.unit - position(axis))
            if isinstance(first, int) and 0 <= first <= width_of(axis) - width_of(stage.unit):
                pieces.append(_Piece(product, first, stage, converted(write.value, read.slot.dtype)))
    is_whole = sum(width_of(piece.writer.unit) for piece in pieces) == width_of(axis)
    if not is_whole or len({piece.writer for piece in pieces}) != 1:
        return []
    return sorted(pieces, key=lambda piece: piece.first)


def _joined(pieces: Sequence[_Piece], alignment: int) -> tuple[Product, list[Write]]:
    """One product of all the pieces, and the writes that put them side by side."""
    unit = pieces[0].writer.unit
    pitch = -(-width_of(unit) // alignment) * alignment
    slot = Slot(pieces[0].value.dtype, (len(pieces) - 1) * pitch + width_of(unit))
    axis, weights = new_axis("inner", slot.width), {}
    for number, any_weight in pieces[0].product.weights.items():
        within = [position(axis) - n * pitch for n in range(len(pieces))]
        parts = [
            Rewriter({piece.product.axes[0]: piece.first + k})(piece.product.weights[number])
            for piece, k in zip(pieces, within, strict=True)
        ]
        weights[number] = zero(any_weight.dtype)
        for part, k in zip(parts, within, strict=True):
            weights[number] = choose([k, unit.high - k], part, weights[number])
        if len(set(parts)) == 1 and pitch == width_of(unit):
            weights[number] = parts[0]
    writes = [Write(slot, n * pitch + position(unit), piece.value) for n, piece in enumerate(pieces)]
    return Product((axis,), Read(slot, position(axis)), weights), writes


def _is_plain(kernel: Recurrence, product: Product, in_chunks: bool) -> bool:
    read, (axis,) = product.operand, product.axes
    assert isinstance(read, Read)
    if read.unit != position(axis) or read.slot.width != extent(axis):
        return False
    writes = writes_to(kernel, read.slot) if in_chunks else ()
    return all(fills_runs(stage, write, CHUNK) for stage, write in writes if is_spread(stage))
