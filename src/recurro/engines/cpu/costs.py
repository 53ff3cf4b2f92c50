"""Estimates what expressions cost, in instructions, to choose the axis that vectors run along."""

import math
from collections.abc import Iterable, Iterator

from recurro.engines.cpu.accesses import SHUFFLED_STRIDE
from recurro.ir.dims import Dim, Symbol, stride_of, symbols_of
from recurro.lower.scalar import Apply, Choose, Fold, Let, Load, Number, Read, Scalar, extent

#: Stands in for a size that is known only when the code runs.
_TYPICAL_SIZE = 60
_FUNCTION_COSTS = {
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(("exp", "expm1", "tanh", "sigmoid", "erf"), 16),
    **dict.fromkeys(("log", "log1p", "atan", "rem"), 28),
    **dict.fromkeys(("sin", "cos", "pow"), 60),
}


def typical(size: Dim) -> int:
    return size if isinstance(size, int) else _TYPICAL_SIZE


def outside_folds(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each distinct expression under `roots`, but for those that are only inside a `Fold`."""
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        yield (scalar := pending.pop())
        if not isinstance(scalar, Fold):
            pending += (fresh := [x for x in dict.fromkeys(scalar.children) if x not in seen])
            seen.update(fresh)


def access_cost(
    offset: Dim, varying: frozenset[Symbol], axis: Symbol | None, lanes: int, store: bool
) -> float:
    moving = symbols_of(offset) & varying
    stride = 0 if not moving else stride_of(offset, axis) if axis is not None and moving == {axis} else None
    if stride is None:
        return 4 * lanes
    if stride in (0, 1):
        return 1
    shuffled = not store and isinstance(stride, int) and abs(stride) <= SHUFFLED_STRIDE
    return 3 * abs(stride) if shuffled and isinstance(stride, int) else 2 * lanes


def vector_cost(roots: Iterable[Scalar], axis: Symbol | None, lanes: int, most: int) -> float:
    """Of one vector of `lanes` points along `axis`, on a target with `most` lanes.

    A fold that does not depend on `axis` is left out, since it is done once for all of it.
    """
    return _cost(list(roots), frozenset([axis] if axis else []), axis, lanes, most)


def fold_axis(fold: Fold, most: int) -> tuple[Symbol | None, float]:
    """The best of its own axes to run vectors along, if any is, and the cost of the whole fold."""
    count = math.prod(typical(extent(axis)) for axis in fold.axes)
    options: list[tuple[Symbol | None, float]] = [
        (None, count * (3 + vector_cost([fold.body], None, 1, most)))
    ]
    for axis in reversed(fold.axes):
        size = typical(extent(axis))
        if size > 1 and not any(axis in symbols_of(other.high) for other in fold.axes):
            each = 1 + vector_cost([fold.body], axis, min(size, most), most)
            options.append(
                (axis, count / size * math.ceil(size / most) * each + 3 * math.log2(min(size, most)))
            )
    return min(options, key=lambda option: option[1])


def _cost(
    roots: list[Scalar], varying: frozenset[Symbol], axis: Symbol | None, lanes: int, most: int
) -> float:
    nodes = list(outside_folds(roots))
    lets = [x for x in nodes if isinstance(x, Let)]
    for _ in lets:
        varying |= {x.symbol for x in lets if x.index.symbols & varying}
    total = 0.0
    for x in nodes:
        match x:
            case Load(_, offset) | Read(_, offset):
                total += access_cost(offset, varying, axis, lanes, store=False)
            case Apply(function):
                total += _FUNCTION_COSTS.get(function, 1)
            case Choose(conditions):
                total += sum(4 if symbols_of(condition) & varying else 1 for condition in conditions)
            case Fold(_, axes, body) if x.symbols & varying:
                if any(symbols_of(own.high) & varying for own in axes):
                    return math.inf
                count = math.prod(typical(extent(own)) for own in axes)
                total += count * (1 + _cost([body], varying, axis, lanes, most))
            case Fold():
                total += 0 if axis else fold_axis(x, most)[1]
            case _:
                total += not isinstance(x, Number)
    return total
