"""A lock, a call and an end of a `with` statement that Ctrl-C cannot leave half done.

CPython runs a signal's handler, and so raises KeyboardInterrupt, at three kinds of place: where a Python
function starts, where a loop jumps back, and where a call of a C function returns. So an `__exit__` in Python
may never get to its first line, and since 3.14 an `__enter__` in C may take a lock that nothing releases.
Assignments, unpacking, subscripts and the return from one Python function to another are never interrupted.
The last does not hold under a frame-evaluation hook, such as Dynamo's, where every call goes through C.
"""

import _thread
import functools
import weakref
from collections.abc import Callable
from typing import Any


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock for `with`, which is entered in Python and left in C."""

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise


class Unchecked:
    """Calls a C function as `unchecked[argument]`, after which no signal's handler runs."""

    __slots__ = ("__getitem__",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.__getitem__ = function


def sure_exit(leave: Callable[[], None]) -> Callable[..., None]:
    """Makes the value of an `__exit__` property, which sees to it that `leave` runs to its end.

    The `with` statement has the only reference to the result, and drops it however it ends. Unless `leave`
    has finished by then, it is called again. So it must be safe to repeat, and after a failed `__enter__`.
    """

    def finish(*_: object) -> None:
        leave()
        watchers.clear()

    method = functools.partial(finish)
    watchers = [weakref.ref(method, finish)]
    return method
