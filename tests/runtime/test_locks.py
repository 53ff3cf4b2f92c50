"""Locks keep threads apart, and Ctrl-C leaves none of them held."""

import gc
import operator
import os
import sys
import threading

import pytest

from recurro.runtime.interrupts import Lock
from recurro.runtime.locks import CompileLock
from recurro.runtime.turns import Turn, Turns
from support.interrupting import at_every_place, in_another_thread

pytestmark = pytest.mark.plain_compiling


def forks():
    if (child := os.fork()) == 0:
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [Lock, CompileLock])
def test_an_interrupt_leaves_no_lock_held(kind):
    lock, settings = kind(), (gc.get_threshold(), sys.getswitchinterval())

    def nest():
        with lock, lock:
            len("work")

    def enter():
        with lock:
            return True

    for place in at_every_place(lambda: nest):
        assert (gc.get_threshold(), sys.getswitchinterval()) == settings, place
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


def test_full_collections_wait_until_the_last_thread_has_compiled():
    def compile_briefly():
        with CompileLock():
            return True

    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(5, 1, 1)
        with CompileLock():
            assert in_another_thread(compile_briefly)
            full = gc.get_stats()[2]["collections"]
            made = [[] for _ in range(200_000)]
            assert gc.get_stats()[2]["collections"] == full
            del made
        assert gc.get_threshold()[:2] == (5, 1)
        with CompileLock():
            gc.set_threshold(900, 9)
        assert gc.get_threshold()[:2] == (900, 9)
    finally:
        gc.set_threshold(*thresholds)


@pytest.mark.parametrize("microseconds", [7, 1001, 20_000])
def test_the_gil_changes_hands_sooner_only_while_a_thread_compiles(microseconds):
    usual = sys.getswitchinterval()
    try:
        sys.setswitchinterval((microseconds + 0.5) / 1e6)
        own = sys.getswitchinterval()
        with CompileLock():
            assert sys.getswitchinterval() <= min(own, 1e-3)
        assert sys.getswitchinterval() == own
        with CompileLock():
            sys.setswitchinterval(0.25)
        assert sys.getswitchinterval() == 0.25
    finally:
        sys.setswitchinterval(usual)


def test_only_locks_of_one_subject_keep_threads_apart():
    def is_free(subject):
        def enter():
            with CompileLock(subject):
                entered.append(subject)

        threads.append(thread := threading.Thread(target=enter))
        thread.start()
        thread.join(0.05 if subject == ("a", 1) else None)
        return subject in entered

    entered, threads = [], []
    with CompileLock(("a", 1)):
        assert [is_free(("b", 1)), is_free(("a", 1))] == [True, False]
    threads[-1].join()
    assert ("a", 1) in entered
