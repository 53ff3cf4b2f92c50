"""Times Python's garbage collections around compiling.

Graphs are cyclic and hold weights. The collector counts objects and not bytes, so left alone it walks a large
graph again and again while that grows, and leaves megabytes of dropped ones lying for long.
"""

import gc

from recurro.ir.graph import Graph
from recurro.runtime.pages import trim_heap

#: Dropped models hold about this much at most, until a full collection frees them.
_MOST_BYTES = 4 << 20
_NODE_BYTES = 2000


class Collector:
    """`pause` and `resume` come in pairs. It does nothing in a program that has turned the collector off."""

    def __init__(self) -> None:
        self._is_paused, self._bytes = False, 0

    def pause(self) -> None:
        self._is_paused = gc.isenabled()
        gc.disable()

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            gc.enable()

    def sweep(self) -> None:
        """Frees what compiling has left. All of that is still young, so no older object is walked."""
        if self._is_paused and gc.collect(0):
            trim_heap()

    def make_room(self, graph: Graph) -> None:
        if self._bytes > _MOST_BYTES and (self._is_paused or gc.isenabled()):
            self._bytes = 0
            gc.collect()
        self._bytes += sum(
            _NODE_BYTES + getattr(x.attributes.get("value"), "nbytes", 0) for x in graph.walk()
        )


COLLECTOR = Collector()
