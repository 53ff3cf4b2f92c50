"""Turns work that recurs into CUDA graphs, each of which costs the host one launch."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from recurro.runtime.cuda.driver.device import Device
from recurro.runtime.interrupts import Lock

_REMEMBERED = 32
#: Recording costs about as much as this many launches of the graph save.
_PAYING_LAUNCHES = 8


@dataclass(slots=True)
class _Seen:
    calls: int = 0
    launch: Callable[[int], None] | None = None


class Graphs:
    """The graphs of one executable's recent calls. Threads may share it.

    Work is recorded when it comes a second time. But calls of varied lengths recur by chance, and then not
    again. So each graph that is dropped before it has paid makes the next wait for one more call.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, Lock()
        self._recent: OrderedDict[Hashable, _Seen] = OrderedDict()
        self._patience = 1

    def launch(self, key: Hashable, work: Callable[[int], None], stream: int) -> bool:
        """Launches the graph of `work`, for which `key` stands, if it is to have one, and says whether so."""
        with self._lock:
            if (seen := self._recent.get(key)) is None:
                seen = self._recent[key] = _Seen()
                if len(self._recent) > _REMEMBERED:
                    _, oldest = self._recent.popitem(last=False)
                    if oldest.launch and oldest.calls < _PAYING_LAUNCHES:
                        self._patience = min(self._patience + 1, _PAYING_LAUNCHES)
            self._recent.move_to_end(key)
            seen.calls += 1
            if seen.launch is None:
                if seen.calls <= self._patience:
                    return False
                seen.launch = self._device.record(work)
            seen.launch(stream)
            return True
