"""Work that Ctrl-C would break is finished before the interrupt is raised."""

import signal
import threading
import time

import pytest

from recurro.runtime.uninterrupted import Background, uninterrupted
from support.interrupting import at_every_place


def test_the_result_and_the_error_reach_the_caller():
    assert uninterrupted(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        uninterrupted(lambda: 1 / 0)


def test_an_interrupt_waits_for_the_work():
    handled, steps = threading.Event(), []

    def interrupt(*_):
        handled.set()
        raise KeyboardInterrupt

    def work():
        while not handled.wait(0.05):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        steps.append("finished")

    usual = signal.signal(signal.SIGUSR1, lambda *_: handled.is_set() or interrupt())
    try:
        with pytest.raises(KeyboardInterrupt):
            uninterrupted(work)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert steps == ["finished"]


def test_background_work_runs_in_order_beside_the_caller():
    added, steps = threading.Event(), []
    with Background() as background:
        background.add(lambda: added.wait(60) and steps.append(0))
        for n in (1, 2):
            background.add(lambda n=n: steps.append(n) or n)
        added.set()
        assert background.results() == [None, 1, 2]
    assert steps == [0, 1, 2]
    with pytest.raises(ZeroDivisionError), Background() as background:
        background.add(lambda: 1 / 0)
        background.results()


def test_with_one_processor_the_work_waits_for_the_caller_and_still_has_its_own_thread(monkeypatch):
    monkeypatch.setattr("recurro.runtime.uninterrupted.available_threads", lambda: 1)
    with Background() as background:
        background.add(lambda: (has_asked, threading.get_ident() == threading.main_thread().ident))
        time.sleep(0.01)
        has_asked = True
        assert background.results() == [(True, False)]


def test_a_process_that_may_start_no_thread_does_the_work_itself(monkeypatch):
    monkeypatch.setattr("recurro.runtime.uninterrupted._start", lambda *_: -1)
    with Background() as background:
        background.add(threading.get_ident)
        background.add(lambda: 2)
        assert background.results() == [uninterrupted(threading.get_ident), 2] == [threading.get_ident(), 2]


def test_no_background_work_outlives_an_interrupt():
    def attempt():
        def work():
            steps.append("begun")
            time.sleep(1e-3)
            steps.append("ended")

        def add_twice():
            with Background() as background:
                background.add(work)
                background.add(work)
                background.results()

        steps.clear()
        return add_twice

    steps = []
    for place in at_every_place(attempt):
        seen = list(steps)
        time.sleep(2e-3)
        assert steps == seen == ["begun", "ended"] * (len(seen) // 2), place
