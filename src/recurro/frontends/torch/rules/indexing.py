"""Rules for the ops that read or write the places that a tensor of indices names."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recurro.errors import UnsupportedError
from recurro.frontends.torch.rules.pointwise import scaled, select
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.rules.values import positions
from recurro.frontends.torch.sketch import Operand, Size, Term, concat, is_fixed, where
from recurro.ir.dtype import DType

MASKED = "a mask picks a number of elements that depends on the data; use torch.where"
_COMBINERS = {None: "none", "add": "add", "multiply": "mul", "sum": "add", "prod": "mul"} | {
    "amax": "max",
    "amin": "min",
}
_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}


@rule("embedding")
def embedding(
    call: OpCall,
    weight: Term,
    indices: Term,
    padding: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Term:
    if by_frequency or sparse:
        raise UnsupportedError("scale_grad_by_freq and sparse gradients are not supported")
    rows = weight.apply("gather", indices, axis=0)
    return rows if padding < 0 else where(indices.equals(padding).unsqueezed(-1), rows.detached(), rows)


@rule("index_select")
def index_select(call: OpCall, x: Term, dim: int, index: Term) -> Term:
    return x.apply("gather", index if index.rank else index.unsqueezed(0), axis=dim)


@rule("gather")
def gather(call: OpCall, x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    if not _picks_one(call, x, dim, index):
        return x.apply("gather_elements", index, axis=dim)
    return where(_marks(call, x, dim, index), x.wide(), 0).reduced("sum", [dim])


def _picks_one(call: OpCall, x: Term, dim: int, index: Term) -> bool:
    """Whether a step names one float in each line along `dim`. A mask then serves, which fuses."""
    if call.exports or not (x.depth and x.dtype.is_float and x.rank and x.rank == index.rank):
        return False
    wanted = [1 if axis == dim % x.rank else size for axis, size in enumerate(x.shape)]
    return all(statically_known_true(a == b) for a, b in zip(index.shape, wanted, strict=True))


def _marks(call: OpCall, x: Term, dim: int, index: Term) -> Term:
    """True at the places that `index` names. The gather checks that."""
    places = positions(call, x.shape[dim])
    along = places.unsqueezed(*range(1, x.rank - dim % x.rank))
    return places.apply("gather", index, axis=0).equals(along)


@rule("scatter")
def scatter(call: OpCall, x: Term, dim: int, index: Term, source: Operand, reduce: str | None = None) -> Term:
    if reduce not in _COMBINERS:
        raise UnsupportedError(f"the reduction {reduce!r} is not supported")
    updates = call.promoted(source)
    if isinstance(source, Term) and source.rank:
        for axis, size in enumerate(index.shape):
            updates = updates.sliced(axis, 0, size)
    else:
        updates = updates.expanded(index.shape)
    if reduce in (None, "add") and _picks_one(call, replace(x, depth=max(x.depth, index.depth)), dim, index):
        return where(_marks(call, x, dim, index), updates + x.wide() if reduce else updates, x.wide())
    return x.wide().apply("scatter_elements", index, updates, axis=dim, reduction=_COMBINERS[reduce])


rule("scatter_add")(lambda call, x, dim, index, source: scatter(call, x, dim, index, source, "add"))


@rule("scatter_reduce")
def scatter_reduce(
    call: OpCall, x: Term, dim: int, index: Term, source: Term, reduce: str, *, include_self: bool = True
) -> Term:
    if include_self and reduce != "mean":
        return scatter(call, x, dim, index, source, reduce)
    if not x.dtype.is_float:
        raise UnsupportedError("a mean and include_self=False are supported only for floats")

    def filled(value: float) -> Term:
        return replace(call.promoted(value).expanded(x.shape), like=x.like)

    counts = scatter(call, filled(include_self), dim, index, 1, "add")
    start = x if include_self else filled(_IDENTITIES[reduce])
    y = scatter(call, start, dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        y = y / where(counts > 0, counts, 1)
    elif reduce in ("amax", "amin"):
        # An element that was left out gets no gradient, but in torch it takes its share of a tie.
        y = scatter(
            call, replace(where(y.equals(x), y.detached(), start), like=x.like), dim, index, source, reduce
        )
    return where(counts > 0, y, x.wide())


@rule("index_add")
def index_add(call: OpCall, x: Term, dim: int, index: Term, source: Term, alpha: Any = 1) -> Term:
    places = index.reshaped([-1, *[1] * (x.rank - 1 - dim % x.rank)]).expanded(source.shape)
    return x.wide().apply("scatter_elements", places, scaled(source.wide(), alpha), axis=dim, reduction="add")


def refuse_masks(indices: Sequence[torch.Tensor | None]) -> None:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise UnsupportedError(MASKED)


def lone_mask(indices: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """The mask, if there is no other index."""
    *before, mask = indices
    return mask if mask is not None and mask.dtype is torch.bool and all(x is None for x in before) else None


class _Places:
    """NumPy's advanced indexing, as ONNX has it: the indexed axes come first, and the indices are tuples."""

    def __init__(self, x: Term, indices: Sequence[Term | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        refuse_masks([index.like for index in given.values()])
        axes, shape = list(given), torch.broadcast_shapes(*(index.shape for index in given.values()))
        rest = [axis for axis in range(x.rank) if axis not in given]
        self.order = [*axes, *rest]
        self.tuples = concat([n.to(DType.I64).expanded(shape).unsqueezed(-1) for n in given.values()], -1)
        self.shape: list[Size] = [*shape, *(x.shape[axis] for axis in rest)]
        # Indexed axes that lie side by side keep their place in the result.
        lead, count = axes[0] if axes[-1] - axes[0] < len(axes) else 0, len(shape)
        self.result_order = [
            *range(count, count + lead),
            *range(count),
            *range(count + lead, len(self.shape)),
        ]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _is_grid(given: Sequence[tuple[int, Term]]) -> bool:
    """Whether each of the indices of neighbouring axes runs along its own, as those of `interpolate` do."""
    return all(
        axis == given[0][0] + n
        and line.rank == len(given) - n
        and all(is_fixed(size) and size == 1 for size in line.shape[1:])
        for n, (axis, line) in enumerate(given)
    )


@rule("index", "_unsafe_index")
def index(call: OpCall, x: Term, indices: Sequence[Term | None]) -> Term:
    given = [(axis, n) for axis, n in enumerate(indices) if n is not None]
    places = _Places(x, indices)
    if len(given) == 1:
        return x.apply("gather", given[0][1], axis=given[0][0])
    if _is_grid(given):
        for axis, line in given:
            x = x.apply("gather", line.reshaped([-1]), axis=axis)
        return x
    return x.transposed(places.order).apply("gather_nd", places.tuples).transposed(places.result_order)


@rule("index_put", "_unsafe_index_put")
def index_put(
    call: OpCall, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool = False
) -> Term:
    *before, mask = indices
    if mask is not None and lone_mask([n and n.like for n in indices]) is not None:
        # All that the mask picks must get the same values.
        leading = max(values.rank - (trailing := x.rank - len(before) - mask.rank), 0)
        if all(is_fixed(size) and size == 1 for size in values.shape[:leading]):
            value, mask = values.squeezed(*range(leading)), mask.unsqueezed(*range(-trailing, 0))
            return select(call, mask, x.wide() + value if accumulate else value, x)
    places = _Places(x, indices)
    updates = call.promoted(values).expanded([places.shape[axis] for axis in places.result_order])
    written = (
        x.wide()
        .transposed(places.order)
        .apply(
            "scatter_nd",
            places.tuples,
            updates.transposed(_inverse(places.result_order)),
            reduction="add" if accumulate else "none",
        )
    )
    return written.transposed(_inverse(places.order))


@rule("diag_embed")
def diag_embed(call: OpCall, x: Term, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    if (offset, dim1 % (x.rank + 1), dim2 % (x.rank + 1)) != (0, x.rank - 1, x.rank):
        return NotImplemented
    places = positions(call, x.shape[-1])
    return where(places.unsqueezed(1).equals(places), x.unsqueezed(-1), 0)
