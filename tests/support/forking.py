"""Forks at the moment when another thread is inside the compiler."""

import multiprocessing
import threading
import time

from recurro.compiler import pipeline


def exit_code_of_fork_while_compiling(monkeypatch, compiles, in_child):
    """Runs `compiles` on a thread, and `in_child` in a process that is forked during its first pass."""
    started, specialise = threading.Event(), pipeline.specialise

    def slowly(*arguments):
        started.set()
        time.sleep(0.2)
        return specialise(*arguments)

    monkeypatch.setattr(pipeline, "specialise", slowly)
    compiling = threading.Thread(target=compiles)
    compiling.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    compiling.join()
    return child.exitcode
