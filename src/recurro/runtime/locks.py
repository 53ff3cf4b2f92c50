"""The lock around compiling, for which the rest of the process makes way.

`fork` waits for it. A child has only the thread that forked. Had another been compiling, the child would
inherit its locks, LLVM's and the importer's among them, with nobody left to release them.

Collections of older garbage wait too.
"""

import operator
import os
import threading
from collections.abc import Callable

from recurro.runtime.garbage import COLLECTOR
from recurro.runtime.interrupts import sure_exit
from recurro.runtime.turns import Turn, Turns

#: Each claim is the identity of a lock.
_holders = Turns[int](operator.eq)
#: A claim is true for a fork, and false for a thread that holds or awaits a lock.
_gate = Turns[bool](operator.or_)


class CompileLock:
    """It is reentrant, and Ctrl-C never leaves it held."""

    def __enter__(self) -> None:
        for fork in _gate.join(Turn(False)):
            fork.wait()
        COLLECTOR.pause()
        for holder in _holders.join(Turn(id(self))):
            holder.wait()

    @property
    def __exit__(self) -> Callable[..., None]:
        """A `with` statement gets it before entering. It ends the turns that the thread has taken since."""
        holding, inside = len(_own(_holders.pending())), len(_own(_gate.pending()))

        def leave() -> None:
            _end(_own(_holders.pending())[holding:])
            if not inside:
                COLLECTOR.sweep()
            _end(_own(_gate.pending())[inside:])
            if all(turn.claim for turn in _gate.pending()):
                COLLECTOR.resume()

        return sure_exit(leave)


def _own(turns: list[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.thread == threading.get_ident()]


def _end(turns: list[Turn]) -> None:
    for turn in turns:
        turn.is_over = turn.wakes = True


def _close_gate() -> None:
    """It leaves the queue while it waits, since a thread that compiles may need one that has yet to start."""
    while compiling := _gate.join(Turn(True)):
        _open_gate()
        for turn in compiling:
            turn.wait()


def _open_gate() -> None:
    _end([turn for turn in _own(_gate.pending()) if turn.claim])


def _forget_other_threads() -> None:
    _end([turn for turn in _gate.pending() if turn.claim or turn.thread != threading.get_ident()])


os.register_at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_forget_other_threads)
