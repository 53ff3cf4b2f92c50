"""Races a pool on all the machine's threads against the same pool on one.

The models are the stream models in $RECURRO_SHARED/models.
"""

import functools
from collections.abc import Mapping

import numpy as np

import recurro
from harness.command import argument_parser, models_folder, publish, select
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds
from harness.scoreboard import Score, Scoreboard, Scores, speedups
from problems.streams import StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, contest
from recurro.runtime.os import available_threads

COUNTS = (64, 256, 2048)
ONE_THREAD = "one thread"


def score(problem: StreamProblem, count: int, models: Mapping[str, recurro.Model], rounds: int) -> Score:
    def enter(name: str) -> Contestant:
        pool = models[name].pool(count, problem.pairs)
        ids = np.array([pool.open() for _ in range(count)])
        push = functools.partial(pool.push, ids, {problem.input: problem.frames(count)}, problem.fixed)
        return Contestant(push, push)

    want = enter(ONE_THREAD).answer()
    rivals = {ONE_THREAD: functools.partial(enter, ONE_THREAD)}
    result = contest(enter(OWN), rivals, lambda got: compare(got, want, Tolerance()), rounds=rounds)
    return Score(result, steps=count)


def page(machine: Machine, pools: Mapping[int, Scores]) -> Page:
    peer = "recurro with `threads=1`"
    rows = [
        [name, *(f"{microseconds(x[name].seconds())}, {x[name].speedup():.1f}x" for x in pools.values())]
        for name in pools[COUNTS[0]]
    ]
    sizes = {count: f"{count:,} streams" for count in pools}
    lines = [mean_speedup(sizes[n], peer, speedups(x), is_headline=n == COUNTS[-1]) for n, x in pools.items()]
    return Page("pool-threads", machine, lines, {"rows": markdown_table(["model", *sizes.values()], rows)})


def main() -> None:
    arguments = argument_parser(__doc__, "'silero*'").parse_args()
    problems, board = stream_problems(models_folder()), Scoreboard()
    models = {
        name: {
            OWN: recurro.compile(problems[name].path),
            ONE_THREAD: recurro.compile(problems[name].path, threads=1),
        }
        for name in select(problems, arguments.rows)
    }

    def run(count: int) -> Scores:
        return board.run(
            f"A pool of {count:,} streams on {available_threads()} threads: microseconds a frame",
            list(models),
            lambda name: score(problems[name], count, models[name], arguments.rounds),
            [ONE_THREAD],
        )

    pools = {count: run(count) for count in COUNTS}
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(), pools), arguments.page)


if __name__ == "__main__":
    main()
