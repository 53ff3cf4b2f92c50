"""Runs trials in child processes with limits, so that a signal or a hang is a finding like any other."""

import multiprocessing
import os
import resource
import signal
import traceback
import warnings
from pathlib import Path

import recurro

MAX_SECONDS, MAX_BYTES = 10, 2 << 30
RAN, REFUSED = "ran", "refused"


class Overtime(BaseException):
    """Raised by a signal's handler, so it also shows that the work could be interrupted."""


def outcomes(trial, seeds, limit_memory=True):
    """Each seed with `RAN`, `REFUSED`, or a finding, which starts with "FAULT"."""
    context, pending = multiprocessing.get_context("fork"), list(seeds)
    while pending:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(trial, pending, writer, limit_memory), daemon=True)
        with warnings.catch_warnings(action="ignore"):
            child.start()
        writer.close()
        try:
            while pending:
                outcome = reader.recv()
                yield pending.pop(0), outcome
        except EOFError:
            child.join()
            cause = signal.Signals(-child.exitcode).name if child.exitcode < 0 else f"exit {child.exitcode}"
            yield pending.pop(0), f"FAULT {cause}"
        finally:
            child.kill()
            child.join()


def faults(trial, seeds):
    return {seed: outcome for seed, outcome in outcomes(trial, seeds) if outcome.startswith("FAULT")}


def _serve(trial, seeds, results, limit_memory):
    def stop(*_):
        raise Overtime

    warnings.simplefilter("ignore")
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    if limit_memory:
        resource.setrlimit(resource.RLIMIT_AS, (taken + MAX_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Both timers count the processor's time, so that a busy machine changes no verdict.
    signal.signal(signal.SIGVTALRM, stop)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS + 10)
        results.send(_judged(trial, seed))


def _judged(trial, seed):
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
            return trial(seed) or RAN
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except recurro.RecurroError:
        return REFUSED
    except (Exception, Overtime) as error:  # noqa: BLE001 - each one is a finding
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "/recurro/" in frame.filename] or frames
        places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in own[:-4:-1])
        return f"FAULT {type(error).__name__} at {places}: {str(error)[:200]!r}"
