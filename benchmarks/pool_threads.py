"""Races a pool on all the machine's threads against the same pool on one.

The models are the stream models in $RECURRO_SHARED/models.
"""

import functools
import os
from pathlib import Path

import numpy as np

import recurro
from harness.page import write_part
from harness.scoreboard import argument_parser, markdown_table, microseconds, select
from problems.streams import StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare
from recurro.engines.cpu.machine.target import host_target
from recurro.runtime.race import race
from recurro.runtime.threads import available_threads

COUNTS = (64, 256, 2048)
METHOD = "Microseconds a frame on {threads} threads of a {cpu}, with the speed-up over one thread."


def row(problem: StreamProblem, rounds: int) -> list[str]:
    models = {name: recurro.compile(problem.path, threads=n) for name, n in (("one", 1), ("all", None))}
    cells = []
    for count in COUNTS:
        frames, calls = {problem.input: problem.frames(count)}, {}
        for name, model in models.items():
            pool = model.pool(count, problem.pairs)
            ids = np.array([pool.open() for _ in range(count)])
            calls[name] = functools.partial(pool.push, ids, frames, problem.fixed)
        for difference in compare(calls["all"](), calls["one"](), Tolerance()):
            if not difference.ok:
                raise SystemExit(f"{problem.path}: {difference}")
        times = race(calls, rounds=rounds)
        cells.append(f"{microseconds(times.median('all') / count)}, {times.speedup('all', over='one'):.1f}x")
    return cells


def main() -> None:
    parser = argument_parser(__doc__, "'silero*'")
    parser.add_argument("--page", type=Path, help="the performance page to write")
    arguments = parser.parse_args()
    if not os.environ.get("RECURRO_SHARED"):
        parser.error("set RECURRO_SHARED")
    problems, rows = stream_problems(Path(os.environ["RECURRO_SHARED"], "models")), []
    print(method := METHOD.format(threads=available_threads(), cpu=host_target().cpu), flush=True)
    for name in select(problems, arguments.rows):
        rows.append([name, *row(problems[name], arguments.rounds)])
        print(*rows[-1], sep="  ", flush=True)
    print(table := markdown_table(["model", *(f"{count:,} streams" for count in COUNTS)], rows))
    if arguments.page:
        command = "    python benchmarks/pool_threads.py --page docs/performance.md"
        write_part(arguments.page, "pool-threads", ["## A pool on many threads", command, method, table])


if __name__ == "__main__":
    main()
