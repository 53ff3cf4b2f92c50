"""Runs code that Ctrl-C would break where no signal's handler runs: in a thread other than the main one.

An import or a call of llvmlite that is interrupted may keep a lock for good, or free something twice.
"""

import ctypes
import importlib
import sys
import threading
from _queue import SimpleQueue
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from recurro.runtime.interrupts import sure_exit
from recurro.runtime.os import available_threads
from recurro.runtime.turns import Turn

Result = TypeVar("Result")

_Main = ctypes.CFUNCTYPE(None, ctypes.py_object)
_MAIN = _Main(lambda task: task())
#: This starts a thread of the system's even where gevent has patched `threading`.
_start = ctypes.PYFUNCTYPE(ctypes.c_long, _Main, ctypes.py_object)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_REFUSED = -1
#: A new thread does not own its argument.
_running: dict[Turn, Callable[[], None]] = {}


class _Task(Generic[Result]):
    """Work for a thread of its own. If the process has all the threads that it may, `result` does it."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._turn, self._thread = [work], Turn(None), _REFUSED
        self._results, self._errors = list[Result](), list[BaseException]()

    def start(self) -> None:
        _running[self._turn] = run = self._run
        [self._thread] = map(_start, [_MAIN], [run])

    def wait(self) -> None:
        """Returns once no thread is at the work."""
        if self._thread != _REFUSED:
            self._turn.wait()
        _running.pop(self._turn, None)

    def result(self) -> Result:
        self.wait()
        if self._work:
            self._run()
        if self._errors:
            raise self._errors.pop()
        return self._results[0]

    def _run(self) -> None:
        try:
            self._results.append(self._work.pop()())
        except BaseException as error:  # noqa: BLE001 - `result` raises it
            self._errors.append(error)
        self._turn.is_over = self._turn.wakes = True


class Background(Generic[Result]):
    """A thread that does work which releases the GIL, one piece after another, while the caller goes on.

    It never outlives the `with` statement, so a fork or an exit finds no piece half done. Pieces that have
    not begun by the statement's end are dropped. With one processor they all wait for `results`, since
    threads that took turns would only spoil each other's caches.
    """

    def __init__(self) -> None:
        pieces, is_left = SimpleQueue[Callable[[], Result] | None](), list[bool]()
        self._pieces, self._is_left, self._is_empty, self._is_started = pieces, is_left, True, False
        self._task = _Task(lambda: [work() for work in iter(pieces.get, None) if not is_left])

    def add(self, work: Callable[[], Result]) -> None:
        self._pieces.put(work)
        if self._is_empty:
            self._is_empty, self._is_started = False, available_threads() > 1
            if self._is_started:
                self._task.start()

    def results(self) -> list[Result]:
        """Waits for all the pieces, after which no more may be added."""
        self._pieces.put(None)
        if not (self._is_empty or self._is_started):
            self._task.start()
        return self._task.result()

    def __enter__(self) -> Self:
        return self

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PLE0302
        def leave() -> None:
            self._is_left.append(True)
            self._pieces.put(None)
            self._task.wait()

        return sure_exit(leave)


def uninterrupted(work: Callable[[], Result]) -> Result:
    """What `work` gives. A KeyboardInterrupt is raised once it has finished, or at a second Ctrl-C."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    task = _Task(work)
    try:
        task.start()
        task.wait()
    except BaseException:
        task.wait()
        raise
    return task.result()


def import_whole(module: str) -> None:
    """Imports a module that is first needed in the middle of a call."""
    if module not in sys.modules:
        uninterrupted(lambda: importlib.import_module(module))
