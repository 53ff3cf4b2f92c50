"""Runs code that Ctrl-C would break where no signal's handler runs: in a thread other than the main one.

An import or a call of llvmlite that is interrupted may keep a lock for good, or free something twice.
"""

import ctypes
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Generic, Self, TypeVar, cast

from recurro.runtime.interrupts import sure_exit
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


class Task(Generic[Result]):
    """Work for a thread of its own."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._turn, self._thread = [work], Turn(None), _REFUSED
        self._results, self._errors = list[Result](), list[BaseException]()

    def start(self) -> None:
        """If the process has all the threads that it may, the caller does the work."""
        _running[self._turn] = run = self._run
        [self._thread] = map(_start, [_MAIN], [run])
        if self._thread == _REFUSED:
            run()

    def wait(self) -> None:
        """Returns once no thread is at the work."""
        if self._thread != _REFUSED:
            self._turn.wait()

    def result(self) -> Result:
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._results[0]

    def _run(self) -> None:
        try:
            self._results.append(self._work.pop()())
        except BaseException as error:  # noqa: BLE001 - `result` raises it
            self._errors.append(error)
        del _running[self._turn]
        self._turn.is_over = self._turn.wakes = True


class Background(Generic[Result]):
    """Does work that releases the GIL while the caller goes on, one piece after another.

    No piece outlives the `with` statement, so a fork or an exit never finds one half done. Those that have
    not begun by its end are dropped.
    """

    def __init__(self) -> None:
        self._tasks: list[Task[Result]] = []
        self._is_open = True

    def add(self, work: Callable[[], Result]) -> None:
        earlier = self._tasks[-1:]

        def in_turn() -> Result:
            for task in earlier:
                task.wait()
            return work() if self._is_open else cast(Result, None)

        self._tasks.append(Task(in_turn))
        self._tasks[-1].start()

    def results(self) -> list[Result]:
        return [task.result() for task in self._tasks]

    def __enter__(self) -> Self:
        return self

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PLE0302
        def leave() -> None:
            self._is_open = False
            for task in self._tasks:
                task.wait()

        return sure_exit(leave)


def uninterrupted(work: Callable[[], Result]) -> Result:
    """What `work` gives. A KeyboardInterrupt is raised once it has finished, or at a second Ctrl-C."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    task = Task(work)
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
