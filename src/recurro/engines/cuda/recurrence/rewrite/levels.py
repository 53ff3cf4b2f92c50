"""Joins the stages between which no exchange is needed, so that a step has as few as it can."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cuda.contraction.jobs import needed
from recurro.engines.cuda.recurrence.rewrite.gates import copies
from recurro.engines.cuda.recurrence.schedule.slots import own_axis
from recurro.ir.dims import Dim
from recurro.lower.kernels import Product, Recurrence, Stage, Store, Write
from recurro.lower.scalar import Read, Rewriter, Scalar, Slot, extent, new_axis, position, walk
from recurro.lower.views import converted

#: Stages are joined only while their expressions stay shallow enough to be walked.
_DEEPEST = 150

_Kind = tuple[type[Stage], Dim, bool]


def in_levels(kernel: Recurrence) -> Recurrence:
    """The kernel with its stages of one width and level joined. No two may share a sum's number.

    A stage's level is how many exchanges it waits for.
    """
    levels: defaultdict[tuple[int, _Kind], list[Stage]] = defaultdict(list)
    #: The level by which all of a slot is written; and for each write, its level and the depth of its value.
    whole: dict[Slot, int] = {}
    own: dict[tuple[Slot, Dim, _Kind], tuple[int, int]] = {}
    for stage in kernel.stages:
        unit = own_axis(extent(stage.unit))
        (stage,) = copies(stage, unit, [position(unit)])
        # A single unit with no product may be one that every block computes, and so is a kind of its own.
        kind = (type(stage), extent(unit), extent(unit) == 1 and not stage.products)
        operands = [p.operand for p in stage.products if isinstance(p.operand, Read)]
        awaited = [(whole[x.slot] + 1, 0) for x in operands if x.slot in whole]
        for x in walk(replace(stage, products=()).scalars):
            if isinstance(x, Read) and x.slot in whole:
                awaited.append(own.get((x.slot, x.unit, kind), (whole[x.slot] + 1, 0)))
        level, below = max(awaited, default=(0, 0))
        depth = max((x.depth for x in stage.scalars), default=0)
        level, depth = (level, below + depth) if below + depth <= _DEEPEST else (level + 1, depth)
        levels[level, kind].append(stage)
        for write in stage.writes:
            whole[write.slot] = max(whole.get(write.slot, 0), level)
            own[write.slot, write.unit, kind] = (level, depth)
    stages = [_joined(levels[key]) for key in sorted(levels, key=lambda key: key[0])]
    return replace(kernel, stages=_without_unread(stages, {carry.following for carry in kernel.carries}))


def over_common_axis(product: Product) -> Product:
    """The product over the one axis that all of its depth use, so that equal operands compare equal."""
    (own,) = product.axes
    common = new_axis("inner", extent(own))
    return replace(product.rewritten(Rewriter({own: position(common)})), axes=(common,))


def _joined(stages: Sequence[Stage]) -> Stage:
    values: dict[Scalar, Scalar] = {}
    products: list[Product] = []
    writes: list[Write] = []
    stores: list[Store] = []
    for stage in stages:
        rewritten = replace(stage, products=()).rewritten(Rewriter(given=dict(values)))
        values |= {Read(w.slot, w.unit): converted(w.value, w.slot.dtype) for w in rewritten.writes}
        writes += rewritten.writes
        stores += rewritten.stores
        for product in map(over_common_axis, stage.products):
            for n, other in enumerate(products):
                if other.operand is product.operand and other.weights.keys().isdisjoint(product.weights):
                    products[n] = replace(other, weights={**other.weights, **product.weights})
                    break
            else:
                products.append(product)
    return type(stages[0])(stages[0].unit, tuple(products), tuple(writes), tuple(stores))


def _without_unread(stages: Sequence[Stage], read: set[Slot]) -> tuple[Stage, ...]:
    kept = []
    for stage in reversed(stages):
        bare = replace(stage, products=(), writes=tuple(w for w in stage.writes if w.slot in read))
        if bare.scalars:
            kept.append(replace(bare, products=needed(stage.products, bare.scalars)))
            read = read | {x.slot for x in walk(kept[-1].scalars) if isinstance(x, Read)}
    return tuple(reversed(kept))
