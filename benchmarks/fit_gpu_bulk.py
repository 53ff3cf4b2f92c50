"""Fits the constants of the cost model of bulk products, `BulkCosts`, to timings of forced blockings.

    python benchmarks/fit_gpu_bulk.py time times.json    # needs an sm_90 GPU; adds what the file lacks
    python benchmarks/fit_gpu_bulk.py fit times.json     # needs none; prints a record for bulk/costs.py

A problem's regret is how much slower the blocking that a record chooses is than the quickest that was timed.
"""

import math
import random
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from fit_gpu import Trial, accuracy, least_squares, read_times, run_command, time_trials
from problems.gpu_recurrences import FittedLayer
from recurro.engines.cuda.context import CudaContext
from recurro.engines.cuda.contraction import jobs as contractions
from recurro.engines.cuda.contraction.bulk import jobs as bulk
from recurro.engines.cuda.contraction.bulk.costs import FITTED, BulkCosts, choose_blocking, expected_cycles
from recurro.engines.cuda.contraction.bulk.schedule import BulkBlocking, BulkShape, candidates
from recurro.engines.cuda.jobs import Generated, Job
from recurro.engines.cuda.packing import zero
from recurro.engines.cuda.recurrence import stepwise
from recurro.engines.cuda.recurrence.schedule.launched import LaunchedSteps
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Product, Store
from recurro.lower.offsets import flat, points
from recurro.lower.scalar import Buffer, Load, Sum, new_axis
from recurro.runtime.cuda.commands import GpuTarget, Repetition

#: How often a kernel runs in a trial, and how many blockings are timed: the best, and a sample of the next.
REPEATS, BEST, SAMPLED, NEAR = 12, 3, 4, 20


class Problem(NamedTuple):
    """A step of a layer, or with the cell "product" a float32 product of rows by depth by columns."""

    cell: str
    precision: str
    is_backward: bool
    rows: int
    hidden: int
    columns: int = 0

    @property
    def name(self) -> str:
        return "-".join(map(str, self))

    def jobs(self, target: GpuTarget, blocking: BulkBlocking | None = None) -> tuple[BulkShape, list[Job]]:
        """Its shape, and the jobs that repeat its bulk product alone."""
        shapes: list[BulkShape] = []

        def choose(shape: BulkShape, target: GpuTarget) -> BulkBlocking:
            shapes.append(shape)
            return blocking or choose_blocking(shape, target)

        with (
            mock.patch.object(bulk, "choose_blocking", choose),
            mock.patch.object(LaunchedSteps, "is_bulk", lambda _, x, shape: x.products and not shape.split),
            mock.patch.object(contractions, "suits_bulk", lambda kernel, *_: kernel.products),
        ):
            loop = self._loop(target)
        kept = [x for x in loop.commands if isinstance(x, Generated) and x.note.startswith("bulk")]
        return shapes[0], [replace(loop, commands=kept)]

    def _loop(self, target: GpuTarget) -> Repetition[Job]:
        if self.cell != "product":
            layer = FittedLayer(self.cell, self.precision, self.is_backward, REPEATS, self.rows, self.hidden)
            prepared = layer.recurrence(target)
            jobs = stepwise.stepwise_jobs(prepared.stepwise, prepared.cores, layer.context(target))
            return next(x for x in jobs if isinstance(x, Repetition))
        row, k, unit = map(new_axis, ("row", "k", "unit"), (self.rows, self.hidden, self.columns))
        x, w, y = (Load(Buffer(DType.F32, points(a)), flat(a)) for a in ((row, k), (unit, k), (row, unit)))
        stores = (Store(y.buffer, y.offset, Sum(0, zero(DType.F32))),)
        kernel = Contraction((), (row,), unit, (Product((k,), x, {0: w}),), stores)
        return Repetition(new_axis("again", REPEATS), None, bulk.bulk_jobs(kernel, None, CudaContext(target)))

    def trials(self, target: GpuTarget, known: Container[str]) -> Iterator[Trial]:
        shape, _ = self.jobs(target)
        ranked = sorted(candidates(shape, target), key=lambda x: expected_cycles(shape, x, target))
        near = ranked[BEST:NEAR]
        for blocking in (*ranked[:BEST], *random.Random(0).sample(near, min(SAMPLED, len(near)))):
            if repr(blocking) not in known:
                yield Trial.of(blocking, self.jobs(target, blocking)[1], CudaContext(target), shape.split)


def spread_of_problems(count: int) -> list[Problem]:
    """A fixed sample of steps and products. A larger one begins with a smaller one."""
    draw, problems = random.Random(0), list[Problem]()

    def size(least: int, most: int) -> int:
        exact = least * (most / least) ** draw.random()
        return int(draw.choice([2 ** round(math.log2(exact)), exact // 64 * 64 or 8, exact // 4 * 4]))

    while len(problems) < count:
        cell, precision = draw.choice(["lstm", "gru"]), draw.choice(["fp16", "fp16", "tf32", "fp32"])
        problem = Problem(cell, precision, draw.random() < 0.5, size(16, 2048), size(384, 3072))
        work = 4 * problem.rows * problem.hidden**2
        if len(problems) % 4 == 3:
            problem = Problem("product", "fp32", False, size(256, 32768), size(96, 2048), size(256, 4096))
            work = problem.rows * problem.hidden * problem.columns
        problems += [problem] * (1 << 28 <= work <= 1 << 33)
    return problems


class TimedProblem(NamedTuple):
    shape: BulkShape
    target: GpuTarget
    cycles: dict[BulkBlocking, float]

    def errors(self, costs: BulkCosts) -> list[float]:
        return [
            math.log(expected_cycles(self.shape, x, self.target, costs) / n) for x, n in self.cycles.items()
        ]

    def regret(self, costs: BulkCosts) -> float:
        chosen = min(self.cycles, key=lambda x: expected_cycles(self.shape, x, self.target, costs))
        return self.cycles[chosen] / min(self.cycles.values())


def fit(problems: Sequence[TimedProblem]) -> BulkCosts:
    def errors(costs: BulkCosts) -> list[float]:
        return [x for problem in problems for x in problem.errors(costs)]

    return least_squares(FITTED, [field.name for field in fields(BulkCosts)], errors)


def report(problems: Sequence[TimedProblem]) -> Iterator[str]:
    """In the row "held out", each problem has constants that were fitted to the other half of them."""
    after, halves = fit(problems), [fit(problems[n::2]) for n in (1, 0)]
    yield f"{sum(len(x.cycles) for x in problems)} blockings of {len(problems)} problems\n"
    yield f"{'':10}{'error':>8}{'regret':>8}{'worst':>8}"
    for name, records in {"before": [FITTED] * 2, "after": [after] * 2, "held out": halves}.items():
        errors = np.concatenate([x.errors(records[n % 2]) for n, x in enumerate(problems)])
        regrets = np.array([x.regret(records[n % 2]) for n, x in enumerate(problems)])
        yield f"{name:10}{accuracy(errors, regrets)}"
    yield "\nBulkCosts("
    yield from (f"    {name}={x}," for name, x in asdict(after).items())
    yield ")"


def timed_problems(path: Path, count: int) -> Iterator[TimedProblem]:
    target, times = read_times(path)
    for problem in (x for x in spread_of_problems(count) if times.get(x.name)):
        shape, own = problem.jobs(target)[0], times[problem.name]
        timed = (x for x in candidates(shape, target) if repr(x) in own)
        yield TimedProblem(shape, target, {x: own[repr(x)] / REPEATS for x in timed})


def time_problems(path: Path, count: int) -> None:
    time_trials(path, {x.name: x.trials for x in spread_of_problems(count)})


def fit_problems(path: Path, count: int) -> None:
    if len(problems := list(timed_problems(path, count))) < 2:
        raise SystemExit(f"{path} has timings of fewer than two problems")
    print(*report(problems), sep="\n")


if __name__ == "__main__":
    run_command(__doc__, time_problems, fit_problems)
