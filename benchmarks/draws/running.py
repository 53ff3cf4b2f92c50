"""Takes draws through their races, one after another, and prints each result as it comes."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from draws.draw import Draw
from draws.racing import Heat, NoPeerError
from harness.page import microseconds, times
from harness.scoreboard import REASON_WIDTH, Score
from recurro.bench.contest import failure_reason
from recurro.runtime.race import Timer

T = TypeVar("T")
#: In place of a score: that recurro failed the draw or answered wrongly, or that the peer cannot run it.
FAILED, NO_PEER = "FAILED", "no peer"
Results = dict[Draw, Score | str]


@dataclass(frozen=True)
class Timing:
    """How draws are timed. None is started after the `deadline`, on the monotonic clock."""

    rounds: int
    timer: Timer
    deadline: float

    def in_time(self, draws: Iterable[Draw]) -> Iterable[Draw]:
        return itertools.takewhile(lambda _: time.monotonic() < self.deadline, draws)


def run(draws: Iterable[Draw], timing: Timing) -> Results:
    return {draw: _raced(draw, _attempt(draw, partial(Heat, draw)), timing) for draw in timing.in_time(draws)}


def run_in_processes(draws: Sequence[Draw], timing: Timing, count: int) -> Results:
    """The processes compile and check all the draws side by side. Then they time them in turn."""
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        waiting = manager.Queue()
        for draw in (*draws, *[None] * count):
            waiting.put(draw)
        work = partial(_work, waiting, manager.Barrier(count), manager.Lock(), timing)
        return {
            draw: x
            for share in [pool.submit(work) for _ in range(count)]
            for draw, x in share.result().items()
        }


def _work(
    waiting: Any, all_ready: Any, turn: contextlib.AbstractContextManager[Any], timing: Timing
) -> Results:
    heats = {draw: _attempt(draw, partial(Heat, draw)) for draw in timing.in_time(iter(waiting.get, None))}
    all_ready.wait()
    with turn:
        return {draw: _raced(draw, heats.pop(draw), timing) for draw in timing.in_time(list(heats))}


def _raced(draw: Draw, heat: Heat | str, timing: Timing) -> Score | str:
    score = (
        heat if isinstance(heat, str) else _attempt(draw, partial(heat.score, timing.rounds, timing.timer))
    )
    if isinstance(score, Score):
        own, peer = (microseconds(score.seconds(name)) for name in score.result.race.samples)
        print(f"{times(score.speedup()):>8} {own:>7} us against {peer:>7}  {draw}", flush=True)
    return score


def _attempt(draw: Draw, work: Callable[[], T]) -> T | str:
    try:
        return work()
    except Exception as failure:  # noqa: BLE001 - whatever is raised, the other draws go on
        verdict = NO_PEER if isinstance(failure, NoPeerError) else FAILED
        print(f"{verdict:>8}  {draw}: {failure_reason(failure)[:REASON_WIDTH]}", flush=True)
        return verdict
