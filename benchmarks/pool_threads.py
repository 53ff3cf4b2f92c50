"""Races a pool on all the machine's threads against the same pool on one.

Pushes come back to back, and then each after a pause.
The models are the stream models in $RECURRO_SHARED/models.
"""

import functools
from collections.abc import Mapping

import numpy as np

import recurro
from harness.command import argument_parser, models_folder, publish, select
from harness.host import after_pauses, host_machine
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds
from harness.scoreboard import Score, Scoreboard, Scores, speedups
from problems.streams import StreamProblem, stream_problems
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, contest
from recurro.runtime.os import available_threads
from recurro.runtime.race import Timer, wall_time

COUNTS, PAUSED_COUNTS = (4, 16, 64, 256, 2048), (1, 4, 16, 64)
ONE_THREAD = "one thread"


def score(
    problem: StreamProblem, count: int, models: Mapping[str, recurro.Model], rounds: int, timer: Timer
) -> Score:
    def enter(name: str) -> Contestant:
        pool = models[name].pool(count, problem.pairs)
        ids = np.array([pool.open() for _ in range(count)])
        push = functools.partial(pool.push, ids, {problem.input: problem.frames(count)}, problem.fixed)
        return Contestant(push, push)

    want = enter(ONE_THREAD).answer()
    rivals = {ONE_THREAD: functools.partial(enter, ONE_THREAD)}
    result = contest(
        enter(OWN),
        rivals,
        lambda got: compare(got, want, Tolerance()),
        rounds=rounds,
        threads=available_threads(),
        timer=timer,
    )
    return Score(result, steps=count)


def table(pools: Mapping[int, Scores]) -> str:
    rows = [
        [name, *(f"{microseconds(x[name].seconds())}, {x[name].speedup():.1f}x" for x in pools.values())]
        for name in next(iter(pools.values()))
    ]
    return markdown_table(["model", *map(streams, pools)], rows)


def streams(count: int) -> str:
    return f"{count:,} stream{'s' * (count > 1)}"


def page(machine: Machine, pools: Mapping[int, Scores], paused: Mapping[int, Scores]) -> Page:
    peer = "recurro with `threads=1`"
    lines = [
        mean_speedup(streams(n), peer, speedups(x), is_headline=n == COUNTS[-1]) for n, x in pools.items()
    ]
    lines += (mean_speedup(f"{streams(n)}, after a pause", peer, speedups(x)) for n, x in paused.items())
    return Page("pool-threads", machine, lines, {"rows": table(pools), "paused": table(paused)})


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

    def run(count: int, timer: Timer, how: str) -> Scores:
        return board.run(
            f"A pool of {streams(count)} on {available_threads()} threads, {how}: microseconds a frame",
            list(models),
            lambda name: score(problems[name], count, models[name], arguments.rounds, timer),
            [ONE_THREAD],
        )

    pools = {count: run(count, wall_time, "back to back") for count in COUNTS}
    paused = {count: run(count, after_pauses, "after a pause") for count in PAUSED_COUNTS}
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(), pools, paused), arguments.page)


if __name__ == "__main__":
    main()
