"""Races scripted loops that pick their live rows, or read their own lists, against ONNX Runtime."""

from functools import partial

import recurro
from harness.command import argument_parser, select
from harness.scoreboard import Score, Scoreboard
from problems.scripted_loops import LOOPS, exported
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import contest
from recurro.bench.contestants import enter_onnxruntime, enter_recurro

PEER = "onnxruntime"


def score(name: str, threads: int, rounds: int) -> Score:
    source, feeds = exported(name)
    own = enter_recurro(recurro.compile(source, threads=threads, fallback=False), feeds)
    peers = {PEER: partial(enter_onnxruntime, source, feeds, threads)}
    want = peers[PEER]().answer()
    return Score(
        contest(own, peers, lambda got: compare(got, want, Tolerance()), rounds=rounds, threads=threads)
    )


def main() -> None:
    parser = argument_parser(__doc__, "'list-*'", threads=True)
    arguments, board = parser.parse_args(), Scoreboard()
    if arguments.page:
        parser.error("this suite has no page")
    row = partial(score, threads=arguments.threads, rounds=arguments.rounds)
    board.run("Scripted loops: microseconds a call", select(LOOPS, arguments.rows), row, [PEER])
    board.exit_if_failed()


if __name__ == "__main__":
    main()
