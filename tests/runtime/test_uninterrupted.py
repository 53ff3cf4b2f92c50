"""Work that Ctrl-C would break is finished before the interrupt is raised."""

import signal
import threading

import pytest

from recurro.runtime.uninterrupted import uninterrupted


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
