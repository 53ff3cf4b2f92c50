"""The lock around compiling, for which the rest of the process makes way.

`fork` waits for it. A child has only the thread that forked. Had another been compiling, the child would
inherit its locks, LLVM's and the importer's among them, with nobody left to release them.

The garbage collector looks only at the youngest objects. Compiling makes enough of them to set off several
full collections, each of which would stop every thread while it walks all that the program holds.

The GIL changes hands sooner. Compiling never gives it up by itself, so any other thread would wait 5 ms each
time that it wants it. So would those that run LLVM and write the cache, which want it after every call.
"""

import gc
import operator
import sys
import threading
from collections.abc import Callable, Hashable

from recurro.runtime.interrupts import sure_exit
from recurro.runtime.os import register_at_fork, trim_heap
from recurro.runtime.turns import Claim, Turn, Turns

#: The collector's thresholds while any thread compiles. The first is one that no program chooses.
_THRESHOLDS = (1_009, 1 << 30, 1 << 30)
#: How long a thread then waits for the GIL before it asks for it. No program chooses that either.
_SWITCH_MICROSECONDS = 251
#: Those of the program.
_usual_thresholds, _usual_interval = list(gc.get_threshold()), [round(sys.getswitchinterval() * 1e6)]
#: Each claim is the subject of a lock.
_holders = Turns[Hashable](operator.eq)
#: A claim is true for a fork, and false for a thread that holds or awaits a lock.
_gate = Turns[bool](operator.or_)


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Its turns in the two queues, outermost first. Only the outermost lock has one at the gate.
        self.turns: list[Turn] = []


_thread = _Thread()


class CompileLock:
    """A reentrant lock that Ctrl-C never leaves held.

    Locks that are given an equal `subject` are one lock. When a thread leaves its outermost one, the memory
    that compiling has freed goes back to the system.
    """

    def __init__(self, subject: Hashable = None) -> None:
        self._subject = object() if subject is None else subject

    def __enter__(self) -> None:
        if not _thread.turns:
            _wait(_take(_gate, False))
            _make_way()
        _wait(_take(_holders, self._subject))

    @property
    def __exit__(self) -> Callable[..., None]:  # noqa: PLE0302
        """A `with` statement gets it before entering. It ends the turns that the thread has taken since."""
        depth = len(_thread.turns)

        def leave() -> None:
            _unwind(depth)
            if not depth:
                _restore_settings()
                trim_heap()

        return sure_exit(leave)


def _take(queue: Turns[Claim], claim: Claim) -> list[Turn]:
    """Joins a queue, and gives the turns to wait for."""
    _thread.turns.append(turn := Turn(claim))
    return queue.join(turn)


def _wait(turns: list[Turn]) -> None:
    for turn in turns:
        turn.wait()


def _unwind(depth: int) -> None:
    turns = _thread.turns
    while len(turns) > depth:
        turns[-1].is_over = turns[-1].wakes = True
        del turns[-1]


def _make_way() -> None:
    """A first threshold of 0 means that the program has turned the collector off."""
    if (thresholds := gc.get_threshold())[0] not in (0, _THRESHOLDS[0]):
        _usual_thresholds[:] = thresholds
        gc.set_threshold(*_THRESHOLDS)
    if (interval := _switch_microseconds()) > _SWITCH_MICROSECONDS:
        _usual_interval[:] = [interval]
        _set_switch_microseconds(_SWITCH_MICROSECONDS)


def _restore_settings() -> None:
    """Those that the program has set meanwhile stay."""
    if all(turn.claim for turn in _gate.pending()):
        if gc.get_threshold()[0] == _THRESHOLDS[0]:
            gc.set_threshold(*_usual_thresholds)
        if _switch_microseconds() == _SWITCH_MICROSECONDS:
            _set_switch_microseconds(*_usual_interval)


def _switch_microseconds() -> int:
    return round(sys.getswitchinterval() * 1e6)


def _set_switch_microseconds(count: int) -> None:
    """Python rounds the interval down to whole microseconds."""
    sys.setswitchinterval((count + 0.5) / 1e6)


def _close_gate() -> None:
    """It leaves the queue while it waits, since a thread that compiles may need one that has yet to start."""
    while compiling := _take(_gate, True):
        _open_gate()
        _wait(compiling)


def _open_gate() -> None:
    if _thread.turns and _thread.turns[-1].claim is True:
        _unwind(len(_thread.turns) - 1)


def _open_gate_in_child() -> None:
    """The threads that came to the gate during the fork are not there."""
    _open_gate()
    for turn in _gate.pending():
        turn.is_over = turn not in _thread.turns
    _restore_settings()


register_at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_open_gate_in_child)
