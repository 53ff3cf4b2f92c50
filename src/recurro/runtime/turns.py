"""A queue in which a call waits for the earlier calls that want the same things.

It has no lock of its own, and a turn ends by a plain assignment, which Ctrl-C cannot come before: see
`interrupts`.
"""

from _queue import SimpleQueue  # gevent puts one in Python into `queue`.
from collections.abc import Callable
from threading import get_ident
from typing import Any, Generic, TypeVar

Claim = TypeVar("Claim")
Result = TypeVar("Result")


class Turn(SimpleQueue[bool]):
    """One call's place in the queue. `turn.is_over = turn.wakes = True` ends it, and may be repeated."""

    __slots__ = ("claim", "is_over", "thread")
    #: Setting it wakes the threads that wait, with no call in Python.
    wakes: Any = property(fset=SimpleQueue.put)

    def __init__(self, claim: Any) -> None:
        self.claim, self.thread, self.is_over = claim, get_ident(), False

    def wait(self) -> None:
        """Returns once the turn is over. One call takes the token, and puts it back for the next thread."""
        next(map(self.put, iter(self.get, None)))


class Turns(Generic[Claim]):
    """The queue. `clash` says whether calls with two claims must not run at the same time."""

    def __init__(self, clash: Callable[[Claim, Claim], bool]) -> None:
        self._clash = clash
        self._queue: dict[Turn, None] = {}
        #: A turn that no other call has seen. Taking it again is several times as quick as making one.
        self._unused: list[Turn] = []

    def run(self, claim: Claim, work: Callable[[], Result]) -> Result:
        """Calls `work` when its turn has come. Nothing is interrupted between its return and this one's."""
        queue = self._queue
        try:
            turn = self._unused.pop()
            turn.claim, turn.thread = claim, get_ident()
        except IndexError:
            turn = Turn(claim)
        try:
            queue[turn] = None
            if len(queue) > 1:
                for earlier in self.join(turn):
                    earlier.wait()
            result = work()
            del queue[turn]
            if queue:
                turn.is_over = turn.wakes = True
            else:
                self._unused[:] = (turn,)  # Whoever had seen it would be in the queue.
            return result
        except BaseException:
            turn.is_over = turn.wakes = True
            raise

    def join(self, turn: Turn) -> list[Turn]:
        """Puts a turn last, and gives those that it has to wait for.

        A call may be nested in another, as a signal's handler is. It then waits neither for that one, nor for
        those that wait for that one.
        """
        self._queue[turn] = None
        awaited: list[Turn] = []
        stalled: list[Turn] = []
        for other in self.pending() if len(self._queue) > 1 else ():
            if other is turn:
                break
            is_stalled = stalled and any(self._clash(other.claim, x.claim) for x in stalled)
            if is_stalled or other.thread == turn.thread:
                stalled.append(other)
            elif self._clash(other.claim, turn.claim):
                awaited.append(other)
        return awaited

    def pending(self) -> list[Turn]:
        """The turns that are not over, oldest first. It forgets the others."""
        turns = []
        for turn in self._queue.copy():
            if turn.is_over:
                self._queue.pop(turn, None)
            else:
                turns.append(turn)
        return turns
