"""The lock around compiling, for which the rest of the process makes way.

`fork` waits for it. A child has only the thread that forked. Had another been compiling, the child would
inherit its locks, LLVM's and the importer's among them, with nobody left to release them.

Collections of older garbage wait too.
"""

import os
import threading

from recurro.runtime.garbage import COLLECTOR

_gate = threading.Condition()
#: Each thread that holds or awaits a lock, once for each lock.
_threads: list[int] = []


class CompileLock:
    """It is reentrant."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with _gate:
            if not _threads:
                COLLECTOR.pause()
            _threads.append(threading.get_ident())
        try:
            self._lock.acquire()
        except BaseException:
            _leave()
            raise

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        _leave()


def _leave() -> None:
    try:
        if _threads.count(threading.get_ident()) == 1:
            COLLECTOR.sweep()
    finally:
        with _gate:
            _threads.remove(threading.get_ident())
            if not _threads:
                COLLECTOR.resume()
            _gate.notify_all()


def _close_gate() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: set(_threads) <= {threading.get_ident()})


os.register_at_fork(before=_close_gate, after_in_parent=_gate.release, after_in_child=_gate.release)
