"""Races unedited loops, each in a process of its own, so that rows trace and compile side by side."""

import contextlib
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from harness.gpu import host_time
from problems.loop_steps import LoopStep, differences
from problems.rewritten_loops import REWRITES
from problems.unedited_loops import PROBLEMS, Size
from recurro.bench.contest import OWN, Outcome, WrongAnswerError, failure_reason
from recurro.runtime.race import race, wall_time

EAGER, REWRITTEN = "torch", "Recurrent"
_DRAWS = 6
_BURST_SECONDS = 0.02


@dataclass(frozen=True)
class Setting:
    device: str
    threads: int
    rounds: int
    #: In place of each row's own size.
    size: Size | None = None


class Result(NamedTuple):
    outcome: Outcome
    #: The seconds of the first call through recurro's back end, and through Dynamo alone.
    first: float
    first_eager: float


class _Heat:
    """A row's contestants. It is made once in a process, since making it times a first call."""

    current: "_Heat"

    def __init__(self, row: str, setting: Setting, backend: str) -> None:
        torch.set_num_threads(setting.threads)
        torch.backends.cudnn.allow_tf32 = False  # It is on by default, and is less exact than float32.
        problem = PROBLEMS[row]
        self._row, self._setting = row, setting
        self._step = partial(LoopStep, problem, setting.size or problem.size, setting.device)
        self._timer = host_time if setting.device == "cuda" else wall_time
        self._steps = {OWN: self._step(partial(torch.compile, backend=backend))}
        self._errors: dict[str, float] = {}
        self._left_out: dict[str, str] = {}
        self.first = self._timer(self._steps[OWN], 1)

    def check(self) -> None:
        self._steps[EAGER] = self._step()
        self._errors[OWN] = self._error(self._steps[OWN])
        try:
            self._errors[REWRITTEN] = self._error(rewritten := self._step(REWRITES[self._row]))
            self._steps[REWRITTEN] = rewritten
        except Exception as failure:  # noqa: BLE001 - a peer that fails in any way is left out
            self._left_out[REWRITTEN] = failure_reason(failure)

    def race(self) -> Outcome:
        gc.collect()
        gc.freeze()  # or every contestant would pay for scanning what Dynamo has left
        rounds, settle = self._setting.rounds, self._setting.threads > 1
        raced = race(self._steps, rounds=rounds, burst=_BURST_SECONDS, timer=self._timer, settle=settle)
        return Outcome(raced, self._errors, self._left_out)

    def _error(self, step: LoopStep) -> float:
        """The largest relative error, which a model that draws does not have."""
        found = differences(step, self._steps[EAGER], _DRAWS)
        if wrong := [difference for difference in found if not difference.ok]:
            raise WrongAnswerError(str(wrong[0]))
        return float("nan") if step.problem.draws else max(difference.error for difference in found)


def _enter(row: str, setting: Setting, backend: str, cache: str) -> float:
    os.environ["RECURRO_CACHE"] = cache
    _Heat.current = _Heat(row, setting, backend)
    if backend == OWN:
        _Heat.current.check()
    return _Heat.current.first


def _race() -> Outcome:
    return _Heat.current.race()


def _reported(work: Callable[..., Any], *arguments: Any) -> Any:
    """Dynamo's errors do not all survive pickling, so only their text leaves the process."""
    try:
        return work(*arguments)
    except Exception as failure:
        raise WrongAnswerError(f"{type(failure).__name__}: {failure_reason(failure)}") from failure


class Heats:
    """Gives the rows' results in order. It prepares a group of rows side by side when the first of them is
    asked for, and times each while nothing else runs."""

    def __init__(self, rows: Sequence[str], setting: Setting, processes: int) -> None:
        self._rows, self._setting, self._processes = list(rows), setting, processes
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "recurro.torch"])
        self._ready: dict[str, Callable[[], Result]] = {}
        self._stack = contextlib.ExitStack()

    def result(self, row: str) -> Result:
        if row not in self._ready:
            self.close()
            self._ready = dict(self._prepared(self._rows[self._rows.index(row) :][: 2 * self._processes]))
        try:
            return self._ready.pop(row)()
        except RuntimeError as failure:  # The process has died.
            raise WrongAnswerError(failure_reason(failure)) from failure

    def close(self) -> None:
        self._stack.close()

    def _prepared(self, rows: Sequence[str]) -> Iterator[tuple[str, Callable[[], Result]]]:
        homes = {row: self._stack.enter_context(self._process()) for row in rows}
        caches = self._stack.enter_context(tempfile.TemporaryDirectory())

        def enter(home: ProcessPoolExecutor, row: str, backend: str) -> float:
            cache = tempfile.mkdtemp(dir=caches)
            return float(home.submit(_reported, _enter, row, self._setting, backend, cache).result())

        def enter_eager(row: str) -> float:
            with self._process() as home:
                return enter(home, row, "eager")

        def finish(row: str) -> Result:
            firsts = own[row].result(), eager[row].result()
            return Result(homes[row].submit(_reported, _race).result(), *firsts)

        own, eager = {}, {}
        with ThreadPoolExecutor(self._processes) as pool:
            # The two first calls of a row start together, and so meet a machine that is equally busy.
            for row in rows:
                own[row], eager[row] = pool.submit(enter, homes[row], row, OWN), pool.submit(enter_eager, row)
        return ((row, partial(finish, row)) for row in rows)

    def _process(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, self._context)
