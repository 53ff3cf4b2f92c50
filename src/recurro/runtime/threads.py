"""The process's one team of worker threads."""

import ctypes

from recurro.runtime import abi
from recurro.runtime.loader import Library
from recurro.runtime.os import new_pages, register_at_fork


class Team:
    """The loaded code of the workers, and the record that they share.

    Workers start when a task first wants them, and run until the process ends. A forked child has none.
    """

    def __init__(self, code: bytes) -> None:
        library, size = Library([code], ("spread", "barrier"), imports={}), ctypes.sizeof(abi.TeamRecord)
        record = new_pages(size)
        self.spread, self.barrier = library["spread"], library["barrier"]
        self.address = ctypes.addressof(record)
        # Workers outlive the interpreter, so it must never free what they use.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, record)))
        register_at_fork(after_in_child=lambda: ctypes.memset(self.address, 0, size))
