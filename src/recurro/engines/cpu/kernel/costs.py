"""Estimates what expressions cost, in instructions, to choose the axis that vectors run along."""

import math
from collections.abc import Iterable, Iterator, Sequence, Set

from recurro.engines.cpu.kernel.accesses import SHUFFLED_STRIDE
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.offsets import nominal, points
from recurro.lower.scalar import Apply, Choose, Fold, Let, Load, Number, Scalar, extent, walk

#: About how many instructions each function is written with. That depends on our code, not on the machine.
_FUNCTION_COSTS = {
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(("exp", "expm1", "tanh", "sigmoid", "erf"), 16),
    **dict.fromkeys(("log", "log1p", "atan", "rem"), 28),
    **dict.fromkeys(("sin", "cos", "pow", "erfc"), 60),
}


def outside_folds(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each distinct expression under `roots`, but for those that are only inside a `Fold`."""
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        yield (scalar := pending.pop())
        if not isinstance(scalar, Fold):
            pending += (fresh := [x for x in dict.fromkeys(scalar.children) if x not in seen])
            seen.update(fresh)


def function_cost(function: str) -> int:
    return _FUNCTION_COSTS.get(function, 1)


def weight(roots: Iterable[Scalar]) -> int:
    """The weight of some expressions is about how many instructions it takes to write them once."""
    nodes = [x for x in walk(roots) if not isinstance(x, Number)]
    return sum(function_cost(x.function) if isinstance(x, Apply) else 1 for x in nodes)


class VectorCosts:
    """The costs of evaluating some expressions on a target, with vectors along one axis or another."""

    def __init__(self, roots: Iterable[Scalar], target: Target) -> None:
        self.machine, floats = target.costs, {x.dtype for x in walk(roots) if x.dtype.is_float}
        #: The lanes of a whole vector. Narrower types would fit more, but their indexes and masks would not.
        self.most = target.lanes(DType.F64 if floats == {DType.F64} else DType.F32)

    def access(self, offset: Dim, axis: Symbol | None, lanes: int, indirect: Set[Symbol], store: bool) -> int:
        """The cost of a load or a store. The `indirect` symbols come from data, and differ between lanes."""
        stride = 0 if axis is None else stride_of(offset, axis)
        if stride is None or not indirect.isdisjoint(symbols_of(offset)):
            return self.machine.gathered_lane * lanes
        if stride in (0, 1):
            return 1
        if not store and isinstance(stride, int) and abs(stride) <= SHUFFLED_STRIDE:
            return self.machine.shuffled_load * abs(stride)
        return self.machine.strided_lane * lanes

    def vector(
        self, roots: Sequence[Scalar], axis: Symbol | None, lanes: int, indirect: Set[Symbol] = frozenset()
    ) -> float:
        """The cost of one vector of `lanes` points along `axis`.

        A fold that does not depend on `axis` is left out, since it is done once for all of it.
        """
        nodes = list(outside_folds(roots))
        lets = [x for x in nodes if isinstance(x, Let)]
        for _ in lets:
            indirect |= {x.symbol for x in lets if axis in x.index.symbols or x.index.symbols & indirect}
        varying = indirect | {axis}
        total = 0.0
        for x in nodes:
            match x:
                case Load(_, offset):
                    total += self.access(offset, axis, lanes, indirect, store=False)
                case Apply(function):
                    total += function_cost(function)
                case Choose(conditions):
                    total += sum(4 if symbols_of(condition) & varying else 1 for condition in conditions)
                case Fold(_, axes, body) if x.symbols & varying:
                    if any(symbols_of(own.high) & varying for own in axes):
                        return math.inf
                    total += nominal(points(axes)) * (1 + self.vector([body], axis, lanes, indirect))
                case Fold():
                    total += 0 if axis else self.fold_axis(x)[1]
                case _:
                    total += not isinstance(x, Number)
        return total

    def fold_axis(self, fold: Fold) -> tuple[Symbol | None, float]:
        """The best of a fold's own axes to run vectors along, if any is, and the cost of the whole fold."""
        count = nominal(points(fold.axes))
        # A lone accumulator waits for each addition.
        costs: dict[Symbol | None, float] = {None: count * (3 + self.vector([fold.body], None, 1))}
        for axis in reversed(fold.axes):
            size = nominal(extent(axis))
            if size > 1 and not any(axis in symbols_of(other.high) for other in fold.axes):
                lanes, vectors = min(size, self.most), count / size * math.ceil(size / self.most)
                combining = self.machine.halving * math.log2(lanes)
                costs[axis] = vectors * (1 + self.vector([fold.body], axis, lanes)) + combining
        return min(costs.items(), key=lambda option: option[1])
