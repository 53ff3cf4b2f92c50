"""Races one token of LinearAttention on one thread, through `Model.run`, a stream and a pool.

The floor is NumPy's time for one read and one write of the state: in place for a stream or a pool, and into
a second array for `run`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

import recurro
from harness.command import argument_parser, select
from harness.scoreboard import Score, Scoreboard
from problems.linear_attention import AttentionProblem
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, contest
from recurro.bench.contestants import enter_onnxruntime, enter_recurro
from recurro.runtime.race import race

#: (batch, heads, head size)
SHAPES = [(1, 4, 64), (3, 6, 48), (1, 3, 100), (1, 16, 128), (2, 32, 128), (16, 32, 128)]
RULES = [("gated", "channel"), ("gated_delta", "head")]
PAIRS = {"present_state": "past_state"}


def enter_stream(model: recurro.Model, problem: AttentionProblem) -> Contestant:
    frame = dict(problem.feeds())
    stream = model.stream(PAIRS, initial={"past_state": frame.pop("past_state")})
    first = stream.push(frame) | {"present_state": stream.state["past_state"]}
    return Contestant(partial(stream.push, frame), lambda: first)


def enter_pool(model: recurro.Model, problem: AttentionProblem) -> Contestant:
    feeds, pool = dict(problem.feeds()), model.pool(1, PAIRS)
    ids = [pool.open({"past_state": feeds.pop("past_state")})]
    push = partial(pool.push, ids, {name: x[None] for name, x in feeds.items()})
    first = {"output": push()["output"][0], "present_state": pool.state(ids[0])["past_state"]}
    return Contestant(push, lambda: first)


WAYS: dict[str, Callable[[recurro.Model, AttentionProblem], Contestant]] = {
    "run": lambda model, problem: enter_recurro(model, problem.feeds()),
    "stream": enter_stream,
    "pool": enter_pool,
}


def score(way: str, problem: AttentionProblem, rounds: int) -> Score:
    own, feeds = WAYS[way](recurro.compile(problem.source(""), threads=1), problem), problem.feeds()
    peers = {"onnxruntime": partial(enter_onnxruntime, problem.source("com.microsoft"), feeds, 1)}
    outcome = contest(
        own, peers, partial(compare, want=problem.answer(), tolerance=Tolerance()), rounds=rounds
    )
    state = feeds["past_state"].copy()
    one_pass = partial(np.negative, state, out=state.copy() if way == "run" else state)
    floor = race({"floor": one_pass}, rounds=rounds).median("floor")
    return Score(
        outcome, {"floor": f"{floor * 1e6:.1f}", "reached": f"{floor / outcome.race.median(OWN):.0%}"}
    )


def main() -> None:
    parser = argument_parser(__doc__, "'stream-*'")
    arguments, board = parser.parse_args(), Scoreboard()
    if arguments.page:
        parser.error("this suite has no page")
    problems = [AttentionProblem(*rule, b, 1, heads, size) for b, heads, size in SHAPES for rule in RULES]
    rows = {f"{way}-{x.name}": (way, x) for x in problems for way in WAYS}
    board.run(
        "batch x 1 x heads x head size: microseconds a token",
        select(rows, arguments.rows),
        lambda row: score(*rows[row], arguments.rounds),
        ["onnxruntime"],
        ["floor", "reached"],
    )
    board.exit_if_failed()


if __name__ == "__main__":
    main()
