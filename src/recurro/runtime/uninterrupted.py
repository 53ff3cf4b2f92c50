"""Runs code that Ctrl-C would break where no signal's handler runs: in a thread other than the main one.

An import or a call of llvmlite that is interrupted may keep a lock for good, or free something twice.
"""

import ctypes
import importlib
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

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
_tasks: dict[Turn, Callable[[], None]] = {}


def uninterrupted(work: Callable[[], Result]) -> Result:
    """What `work` gives. A KeyboardInterrupt is raised once it has finished, or at a second Ctrl-C."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    turn, results, errors = Turn(None), list[Result](), list[BaseException]()

    def task() -> None:
        try:
            results.append(work())
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            errors.append(error)
        del _tasks[turn]
        turn.is_over = turn.wakes = True

    thread, starting = _REFUSED, map(_start, [_MAIN], [task])
    try:
        _tasks[turn] = task
        [thread] = starting
        if thread != _REFUSED:
            turn.wait()
    except BaseException:
        if thread != _REFUSED:
            turn.wait()
        raise
    if thread == _REFUSED:  # The process has all the threads that it may.
        task()
    if errors:
        raise errors.pop()
    return results[0]


def import_whole(module: str) -> None:
    """Imports a module that is first needed in the middle of a call."""
    if module not in sys.modules:
        uninterrupted(lambda: importlib.import_module(module))
