"""Times Python's garbage collections around compiling.

Graphs are cyclic and hold weights. The collector counts objects and not bytes, so left alone it walks a large
graph again and again while that grows, and leaves megabytes of dropped ones lying for long.
"""

import gc

from recurro.ir.graph import IRGraph
from recurro.runtime.pages import trim_heap

#: Dropped models hold about this much at most, until a full collection frees them.
_MOST_BYTES = 4 << 20
_NODE_BYTES = 2000
#: Only the youngest generation is collected, so each object is walked once.
_WHILE_COMPILING = (50_000, 1 << 30, 1 << 30)


class Collector:
    """`pause` and `resume` may be repeated. It does nothing where a program has turned the collector off."""

    def __init__(self) -> None:
        self._usual, self._bytes = gc.get_threshold(), 0

    def pause(self) -> None:
        if not _is_paused(thresholds := gc.get_threshold()):
            self._usual = thresholds
            gc.set_threshold(*_WHILE_COMPILING)

    def resume(self) -> None:
        if _is_paused(gc.get_threshold()):
            gc.set_threshold(*self._usual)

    def sweep(self) -> None:
        """Frees what compiling has left. None of that is in the oldest generation, which is not walked."""
        if gc.isenabled() and gc.collect(1):
            trim_heap()

    def make_room(self, graph: IRGraph) -> None:
        if self._bytes > _MOST_BYTES and gc.isenabled():
            self._bytes = 0
            gc.collect()
        self._bytes += sum(
            _NODE_BYTES + getattr(x.attributes.get("value"), "nbytes", 0) for x in graph.walk()
        )


def _is_paused(thresholds: tuple[int, int, int]) -> bool:
    """Some releases of Python 3.14 do not keep the third."""
    return thresholds[:2] == _WHILE_COMPILING[:2]


COLLECTOR = Collector()
