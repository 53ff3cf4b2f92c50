"""Fusion: joins maps, so that a value goes in registers from the map that computes it to those that use it.

A producer is rewritten in its consumer's axes by inverting its store. When the consumer loads several slices
of a product, it gets one `Dot` for each, with the slice pushed into the weights: this is how gates are found.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, Symbol, provably_nonnegative, substitute, total
from recurro.lower.kernels import Map, Step, Store, loaded, stored, sums_of, with_stores
from recurro.lower.offsets import calls_on, covers_once, dense_order, locate, nominal, points, step_along
from recurro.lower.rewrite.axes import indices_of, without_divisions
from recurro.lower.rewrite.sums import contraction, roles_of
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Check,
    Convert,
    Dot,
    Fold,
    Load,
    Rewriter,
    Scalar,
    extent,
    walk,
)

# These bound the time that one kernel takes to compile.
_MAX_DEPTH = 100
_MAX_SCALARS = 600
_MAX_DOTS = 16
_MAX_DIVISIONS = 24
#: The narrowest vector that a choice is weighed for.
_LANES = 8


def fused(
    steps: Sequence[Step], kept: Collection[Buffer], *, eagerly: bool = False, one_sum: bool = False
) -> list[Step]:
    """Fuses the steps that are needed to fill `kept`. With `eagerly`, it also does where that leaves vector
    lanes idle. With `one_sum`, products share a kernel only if they are added up, and so keep large tiles.
    """
    fusion = _Fusion(pruned(steps, kept), kept, eagerly, one_sum)
    # Pointwise work first: a product can only be split into gates once their consumer is one kernel.
    for with_dots in (False, True):
        waiting = [step for step in fusion.steps if isinstance(step, Map)]
        while waiting:
            producer = waiting.pop()
            if producer in fusion.facts and (with_dots or not fusion.facts[producer].dots):
                waiting += fusion.inline(producer) or fusion.merge(producer)
    return fusion.steps


def pruned(steps: Sequence[Step], kept: Iterable[Buffer]) -> list[Step]:
    """Removes the stores and steps that `kept` does not need."""
    needed, result = set(kept), []
    for step in reversed(steps):
        if not needed.isdisjoint(stored(step)):
            result.append(with_stores(step, lambda store: store.buffer in needed))
            needed.update(loaded(result[-1]))
    return result[::-1]


@dataclass(frozen=True)
class _Facts:
    """What fusion needs to know of one step.

    `open` are the loads that a value can replace: those made once at each point, whatever the data.
    """

    loads: frozenset[Buffer]
    stores: frozenset[Buffer]
    open: tuple[Load, ...]
    closed: frozenset[Buffer]
    dots: int
    folds: bool

    @staticmethod
    def of(step: Step) -> "_Facts":
        loads, stores = frozenset(loaded(step)), frozenset(stored(step))
        if not isinstance(step, Map) or step.ordered:
            # It may update a buffer that an earlier step filled, and must stay behind that step.
            return _Facts(loads | stores, stores, (), loads | stores, 0, False)
        scalars = walk(step.scalars)
        binders = (x for x in scalars if x.children and not isinstance(x, Apply | Convert | Check))
        closed = frozenset(x.buffer for x in walk(binders) if isinstance(x, Load))
        opened = tuple(x for x in scalars if isinstance(x, Load) and x.buffer not in closed)
        dots = sum(isinstance(x, Dot) for x in scalars)
        return _Facts(loads, stores, opened, closed, dots, any(isinstance(x, Fold) for x in scalars))


class _Fusion:
    """The steps of one block while they are being fused.

    Every step that stores to a buffer comes before all that load it, unless it does both. Steps are ordered
    by their ranks, so that to move or replace one costs nothing for the others.
    """

    def __init__(self, steps: list[Step], kept: Collection[Buffer], eagerly: bool, one_sum: bool) -> None:
        self._ranks: dict[Step, tuple[int, ...]] = {}
        self._moves = itertools.count()
        self.facts: dict[Step, _Facts] = {}
        self._kept, self._eagerly, self._one_sum = frozenset(kept), eagerly, one_sum
        self._readers: defaultdict[Buffer, dict[Step, None]] = defaultdict(dict)
        self._writers: defaultdict[Buffer, dict[Step, None]] = defaultdict(dict)
        for n, step in enumerate(steps):
            self._enter(step, (n,))

    @property
    def steps(self) -> list[Step]:
        return sorted(self._ranks, key=self._ranks.__getitem__)

    def inline(self, producer: Map) -> list[Map]:
        """Moves a producer into all its consumers, if together they load no more than it stores."""
        buffer = producer.stores[0].buffer
        if len(producer.stores) > 1 or buffer in self._kept:
            return []
        consumers = [step for step in self._readers[buffer] if isinstance(step, Map)]
        if len(consumers) < len(self._readers[buffer]):
            return []
        demand = total(len(self._open_loads(producer, c)) * points(c.axes) for c in consumers)
        if not provably_nonnegative(points(producer.axes) - demand):
            return []
        if not all(loads := [self._loads_from(producer, consumer) for consumer in consumers]):
            return []
        joined = []
        for consumer, found in zip(consumers, loads, strict=True):
            if (kernel := self._join(producer, consumer, found, [])) is None:
                return []
            joined.append(kernel)
        for consumer, kernel in zip(consumers, joined, strict=True):
            self._enter(kernel, self._ranks[consumer])
            self._leave(consumer)
        self._leave(producer)
        return joined

    def merge(self, producer: Map) -> list[Map]:
        """Moves a producer, stores and all, into a consumer that loads each of its points once."""
        readers = {reader for buffer in self.facts[producer].stores for reader in self._readers[buffer]}
        for consumer in sorted(readers, key=self._ranks.__getitem__):
            if not isinstance(consumer, Map) or not self._may_cover(producer, consumer):
                continue
            if not (loads := self._loads_from(producer, consumer)):
                continue
            first = next(store for store in producer.stores if store.buffer is next(iter(loads)).buffer)
            offsets = list(dict.fromkeys(substitute(first.offset, point) for point in loads.values()))
            if not covers_once(offsets, consumer.axes, points(producer.axes)):
                continue
            if (following := self._following(producer, consumer)) is None:
                continue
            wanted = [
                s
                for s in producer.stores
                if s.buffer in self._kept or self._readers[s.buffer].keys() - {consumer}
            ]
            if (kernel := self._join(producer, consumer, loads, wanted)) is not None:
                rank, move = self._ranks[consumer], next(self._moves)
                self._enter(kernel, rank)
                # Right behind the kernel, and so ahead of those that earlier moves put there.
                self._ranks |= {step: (*rank, -move, n) for n, step in enumerate(following)}
                self._leave(producer)
                self._leave(consumer)
                return [kernel]
        return []

    def _open_loads(self, producer: Map, consumer: Map) -> list[Load]:
        stores = self.facts[producer].stores
        return [load for load in self.facts[consumer].open if load.buffer in stores]

    def _may_cover(self, producer: Map, consumer: Map) -> bool:
        """Whether the counts of their points allow a merge. That is much quicker than locating the loads."""
        ours, theirs = points(producer.axes), points(consumer.axes)
        return any(theirs * n == ours for n in range(1, len(self._open_loads(producer, consumer)) + 1))

    def _loads_from(self, producer: Map, consumer: Map) -> dict[Load, dict[Symbol, Dim]]:
        """Finds the point of the producer that each load of the consumer reads, or nothing if a load cannot
        be replaced.
        """
        ours, theirs = self.facts[producer], self.facts[consumer]
        loads = self._open_loads(producer, consumer)
        if (
            producer.ordered
            or (ours.dots and len(loads) > _MAX_DOTS)
            or ours.stores & theirs.closed
            or (ours.folds and theirs.dots)
            or (ours.dots and theirs.folds)
        ):
            return {}
        found = {}
        for load in loads:
            store, *others = (store for store in producer.stores if store.buffer is load.buffer)
            if others or len(self._writers[load.buffer]) > 1:
                return {}
            if (order := dense_order(store.offset, producer.axes)) is None:
                return {}
            found[load] = locate(load.offset, order)
        return found

    def _following(self, producer: Map, consumer: Map) -> list[Step] | None:
        """Finds the steps between the two that need the producer. It gives None if the consumer needs one of
        them.
        """
        ranks, found, waiting = self._ranks, set[Step](), list[Step]([producer])
        while waiting:
            step = waiting.pop()
            for reader in (x for buffer in self.facts[step].stores for x in self._readers[buffer]):
                if reader not in found and ranks[step] < ranks[reader] < ranks[consumer]:
                    if not self.facts[reader].stores.isdisjoint(self.facts[consumer].loads):
                        return None
                    found.add(reader)
                    waiting.append(reader)
        return sorted(found, key=ranks.__getitem__)

    def _join(
        self, producer: Map, consumer: Map, loads: dict[Load, dict[Symbol, Dim]], wanted: Sequence[Store]
    ) -> Map | None:
        inner = calls_on((dim for point in loads.values() for dim in point.values()), consumer.axes)
        if len(inner) * _divisions(producer) > _MAX_DIVISIONS * len(loads):
            return None
        rewriters = {tuple(point.items()): Rewriter(point) for point in loads.values()}
        values = {store.buffer: store.value for store in producer.stores}
        given: dict[Scalar, Scalar] = {
            load: rewriters[tuple(at.items())](values[load.buffer]) for load, at in loads.items()
        }
        rewrite = Rewriter(given=given)
        stores = [store.rewritten(rewrite) for store in consumer.stores]
        stores += dict.fromkeys(
            store.rewritten(rewriter) for rewriter in rewriters.values() for store in wanted
        )
        kernel = without_divisions(Map(consumer.axes, tuple(stores), producer.sources | consumer.sources))
        return kernel if self._is_gain(producer, consumer, kernel) else None

    def _is_gain(self, producer: Map, consumer: Map, kernel: Map) -> bool:
        scalars = walk(kernel.scalars)
        dots = [x for x in scalars if isinstance(x, Dot)]
        if (
            len(scalars) > _MAX_SCALARS
            or max(x.depth for x in kernel.scalars) > _MAX_DEPTH
            or len(dots) > _MAX_DOTS
        ):
            return False
        if _divisions(kernel) > _divisions(producer) + _divisions(consumer):
            return False
        if self.facts[producer].folds and not _keeps_direction(producer, kernel):
            return False
        if not dots:
            return True
        if calls_on((x.operand.offset for x in dots if isinstance(x.operand, Load)), kernel.axes):
            return False
        if self._one_sum and sums_of(contraction(kernel).scalars)[1:]:
            return False
        busy, rows = _tile_of(kernel)
        parts = [_tile_of(part) for part in (producer, consumer) if self.facts[part].dots]
        return all(
            rows >= min(had_rows, 8) and (self._eagerly or busy >= 0.7 * was_busy)
            for was_busy, had_rows in parts
        )

    def _enter(self, step: Step, rank: tuple[int, ...]) -> None:
        self._ranks[step] = rank
        facts = self.facts[step] = _Facts.of(step)
        for table, buffers in ((self._readers, facts.loads), (self._writers, facts.stores)):
            for buffer in buffers:
                table[buffer][step] = None

    def _leave(self, step: Step) -> None:
        del self._ranks[step]
        facts = self.facts.pop(step)
        for table, buffers in ((self._readers, facts.loads), (self._writers, facts.stores)):
            for buffer in buffers:
                del table[buffer][step]


def _divisions(kernel: Map) -> int:
    return len(calls_on(indices_of(kernel), kernel.axes))


def _keeps_direction(producer: Map, kernel: Map) -> bool:
    """Whether folds that were contiguous along the producer's finest axis still are along the kernel's."""

    def contiguous(part: Map) -> bool:
        folds = [x for x in walk(part.scalars) if isinstance(x, Fold)]
        finest = min(part.axes, key=lambda axis: abs(step_along(part.stores[0].offset, axis)), default=None)
        steps = {step_along(x.offset, finest) for x in walk(folds) if isinstance(x, Load) and finest}
        return steps <= {0, 1}

    return contiguous(kernel) or not contiguous(producer)


def _tile_of(kernel: Map) -> tuple[float, int]:
    """Gives the share of vector lanes that a kernel's products would keep busy, and how many rows share a
    weight.
    """
    roles = roles_of(kernel)
    width = nominal(extent(roles.unit))
    return width / (-(-width // _LANES) * _LANES), nominal(points(roles.rows))
