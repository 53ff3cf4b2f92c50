"""Locks keep threads apart, and Ctrl-C leaves none of them held."""

import operator
import os
import threading

import pytest

from recurro.runtime.interrupts import Lock
from recurro.runtime.locks import CompileLock
from recurro.runtime.turns import Turn, Turns
from support.interrupting import at_every_place, in_another_thread


def forks():
    if (child := os.fork()) == 0:
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [Lock, CompileLock])
def test_an_interrupt_leaves_no_lock_held(kind):
    lock = kind()

    def nest():
        with lock, lock:
            len("work")

    def enter():
        with lock:
            return True

    for place in at_every_place(lambda: nest):
        assert in_another_thread(enter), place
    assert in_another_thread(forks)


@pytest.mark.parametrize("kind", [Lock, CompileLock])
def test_a_lock_lets_one_thread_in_at_a_time(kind):
    lock, inside, counts = kind(), [], []

    def work():
        for _ in range(100):
            with lock:
                inside.append(1)
                with lock:
                    os.sched_yield()
                os.sched_yield()
                counts.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts == [1] * 400


def test_a_turn_waits_only_for_earlier_ones_that_clash_and_do_not_wait_for_its_own_thread():
    turns = Turns(operator.and_)

    def elsewhere(claim):
        turn = Turn(claim)
        turn.thread = object()
        return turn, turns.join(turn)

    first, _ = elsewhere(0b0001)
    assert turns.join(Turn(0b0110)) == []
    behind, awaited = elsewhere(0b1010)
    assert [turn.claim for turn in awaited] == [0b0110]
    assert turns.join(Turn(0b1111)) == [first]
    first.is_over = behind.is_over = True
    assert [turn.claim for turn in turns.pending()] == [0b0110, 0b1111]
