"""Turns work that recurs into CUDA graphs, each of which costs the host one launch."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from recurro.runtime.cuda.device import Device
from recurro.runtime.interrupts import Lock

_REMEMBERED = 32


class Graphs:
    """The graphs of one executable's recent calls. Threads may share it."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, Lock()
        self._recent: OrderedDict[Hashable, Callable[[int], None] | None] = OrderedDict()

    def enqueue(self, key: Hashable, work: Callable[[int], None], stream: int) -> None:
        """`key` stands for all that `work` puts on a stream. It is recorded when it comes a second time."""
        with self._lock:
            recurs, launch = key in self._recent, self._recent.pop(key, None)
            if recurs:
                launch = launch or self._device.record(work)
                launch(stream)
            self._recent[key] = launch
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        if not recurs:
            work(stream)
