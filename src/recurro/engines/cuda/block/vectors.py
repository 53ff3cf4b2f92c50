"""Moves light work on a chunk's vectors into the kernels on matrices that use it, which saves barriers.

A thread has few rows of a matrix, so a value that is the same along a row costs it little.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.block.spread import spread_of
from recurro.engines.cuda.block.steps import Copy, is_chunk_loop, loads_in, most_points, rewritten
from recurro.lower.kernels import Kernel, Loop, Map, Step, loaded, stored
from recurro.lower.offsets import dense_order, locate, points
from recurro.lower.rewrite.forward import updates
from recurro.lower.rewrite.fuse import pruned
from recurro.lower.scalar import Buffer, Fold, Load, Rewriter, Scalar, walk
from recurro.lower.views import converted

_MOST_SCALARS = 16


def with_inlined_vectors(steps: Sequence[Step], outer: Collection[Buffer], threads: int) -> Iterator[Step]:
    """Only a loop over chunks waits for its barriers. Elsewhere other blocks run meanwhile."""
    for step in steps:
        if isinstance(step, Loop) and is_chunk_loop(step):
            around = (buffer for x in steps if x is not step for buffer in (*loaded(x), *stored(x)))
            lasting = {*outer, *around}
            inlined = list(_Vectors(lasting, threads).inlined(step.steps))
            yield replace(step, steps=tuple(pruned(inlined, lasting)))
        else:
            yield step


class _Vectors:
    def __init__(self, lasting: Collection[Buffer], threads: int) -> None:
        self._lasting, self._threads = lasting, threads
        #: The tiles that copies fill, and the maps whose results need nothing but those, by their buffers.
        self._tiles, self._maps = set[Buffer](), dict[Buffer, Map]()

    def inlined(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Copy):
                self._tiles.update(x for x in stored(step) if x not in self._lasting)
            elif updates(step):
                self._maps.clear()
            elif isinstance(step, Kernel) and (sides := spread_of(step, self._threads).sides):
                loads = (
                    x for x in loads_in(x.value for x in step.stores) if x.symbols.isdisjoint(sides[1].axes)
                )
                given = {x: value for x in loads if (value := self._value(x)) and self._is_light(value)}
                step = rewritten(step, Rewriter(given=dict[Scalar, Scalar](given.items())))
            elif isinstance(step, Map) and most_points(step.axes) <= self._threads:
                self._maps |= {x.buffer: step for x in step.stores if x.buffer not in self._lasting}
            yield step

    def _value(self, load: Scalar) -> Scalar | None:
        """What a load gives, in terms of the loads of the maps before it."""
        if not isinstance(load, Load) or (kernel := self._maps.get(load.buffer)) is None:
            return None
        store, *others = (x for x in kernel.stores if x.buffer is load.buffer)
        order = dense_order(store.offset, kernel.axes)
        if others or store.indices or order is None or points(order) != load.buffer.size:
            return None
        value = Rewriter(locate(load.offset, order), lambda x: self._value(x) or x)(store.value)
        return converted(value, load.buffer.dtype)

    def _is_light(self, value: Scalar) -> bool:
        scalars = walk([value])
        return len(scalars) <= _MOST_SCALARS and not any(
            isinstance(x, Fold)
            or (isinstance(x, Load) and x.buffer not in self._tiles and x.buffer.data is None)
            for x in scalars
        )
