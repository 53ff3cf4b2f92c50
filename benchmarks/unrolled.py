"""Races LSTMs that an exporter has unrolled against the same LSTM nodes, and against ONNX Runtime.

It also times how long each file takes to open and to give its first result.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import recurro
from harness.command import argument_parser, publish, select
from harness.host import host_machine
from harness.page import Comparison, Machine, Page, markdown_table, mean_speedup, microseconds, span, times
from harness.scoreboard import Score, Scoreboard, Scores, raced_peers, speedups
from problems.unrolled_cells import PROBLEMS, UnrolledProblem
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import Contestant, contest
from recurro.bench.contestants import enter_onnxruntime, enter_recurro

NODE, PEER = "LSTM node", "onnxruntime"
FIRST_CALL, PEER_FIRST_CALL = "first call, s", "ONNX Runtime's, s"


def started(enter: Callable[[], Contestant]) -> tuple[Contestant, str]:
    """The contestant after its first call, and the seconds that it took to get there."""
    start = time.perf_counter()
    (contestant := enter()).call()
    return contestant, f"{time.perf_counter() - start:.2f}"


def score(problem: UnrolledProblem, threads: int, rounds: int) -> Score:
    feeds = problem.feeds()

    def enter(source: Path | bytes) -> Contestant:
        return enter_recurro(recurro.compile(source, threads=threads, fallback=False), feeds)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["RECURRO_CACHE"] = str(Path(folder, "cache"))
        (path := Path(folder, "unrolled.onnx")).write_bytes(problem.unrolled())
        own, first_call = started(partial(enter, path))
        peer, peer_first_call = started(partial(enter_onnxruntime, path, feeds, threads))
    want, peers = peer.answer(), {NODE: lambda: enter(problem.rolled()), PEER: lambda: peer}
    result = contest(own, peers, lambda got: compare(got, want, Tolerance()), rounds=rounds, threads=threads)
    return Score(result, {FIRST_CALL: first_call, PEER_FIRST_CALL: peer_first_call})


def page(machine: Machine, scores: Scores) -> Page:
    first_calls = span(float(x.extras[FIRST_CALL]) for x in scores.values())
    lines = [
        mean_speedup("unrolled LSTMs", "ONNX Runtime", speedups(scores, PEER), is_headline=True),
        mean_speedup("unrolled LSTMs", "recurro's LSTM node", speedups(scores, NODE), is_headline=True),
        Comparison("opening and the first call", "nothing", len(scores), f"{first_calls} s"),
    ]
    rows = [
        [row, microseconds(x.seconds()), times(x.speedup(NODE)), times(x.speedup(PEER)), *x.extras.values()]
        for row, x in scores.items()
    ]
    columns = ["row", "recurro", "against the node", "against ONNX Runtime", FIRST_CALL, PEER_FIRST_CALL]
    return Page("unrolled", machine, lines, {"rows": markdown_table(columns, rows)})


def main() -> None:
    arguments, board = argument_parser(__doc__, "'cell-*'", threads=True).parse_args(), Scoreboard()
    scores = board.run(
        f"Unrolled LSTMs, {arguments.threads} thread(s): microseconds a call",
        select(PROBLEMS, arguments.rows),
        lambda name: score(PROBLEMS[name], arguments.threads, arguments.rounds),
        [NODE, PEER],
        [FIRST_CALL, PEER_FIRST_CALL],
    )
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(raced_peers(scores)), scores), arguments.page)


if __name__ == "__main__":
    main()
