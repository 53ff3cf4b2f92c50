"""Races recurro on the CPU against itself, where a choice of the user's should cost nothing.

threads: the default against threads=1, on the layer suite, and on the models in $RECURRO_SHARED/models.
loops: an LSTM written as a Scan or a Loop, against the LSTM node.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import recurro
from cpu_layers import SHAPES, layer_problems
from harness.scoreboard import Score, argument_parser, run_suite, select
from problems.layers import LayerProblem
from problems.looped_cells import FORMS, looped_model
from problems.real_models import float_entries, model_feeds, model_path
from recurro.bench.agreement import Arrays, Tolerance, compare
from recurro.bench.contest import contest
from recurro.bench.contestants import enter_recurro

TITLES = {
    "threads": "threads=None against threads=1: microseconds a call",
    "loops": "An LSTM as plain ops in a loop against the LSTM node, 1 thread: microseconds a call",
}
RIVALS = {"threads": "one thread", "loops": "LSTM node"}

#: Gives the contender, its rival and their feeds.
Row = Callable[[], tuple[recurro.Model, recurro.Model, Arrays]]


def thread_rows() -> dict[str, Row]:
    def both(source: Path | bytes, feeds: Arrays) -> tuple[recurro.Model, recurro.Model, Arrays]:
        return recurro.compile(source), recurro.compile(source, threads=1), feeds

    def layer(problem: LayerProblem) -> Row:
        return lambda: both(problem.onnx_model(), problem.arrays())

    rows = {name: layer(problem) for name, problem in layer_problems(SHAPES).items()}
    if shared := os.environ.get("RECURRO_SHARED"):
        folder = Path(shared, "models")
        for entry in float_entries(folder):
            rows[entry["name"]] = partial(both, model_path(folder, entry), model_feeds(folder, entry))
    return rows


def loop_rows() -> dict[str, Row]:
    def both(problem: LayerProblem, form: str) -> tuple[recurro.Model, recurro.Model, Arrays]:
        looped, node = (
            recurro.compile(x, threads=1) for x in (looped_model(problem, form), problem.onnx_model())
        )
        return looped, node, problem.arrays()

    problems = [LayerProblem("lstm", *shape) for shape in SHAPES]
    return {p.name.replace("lstm", form): partial(both, p, form) for form in FORMS for p in problems}


def score(row: Row, rival_name: str, rounds: int) -> Score:
    own, rival, feeds = row()
    want = rival.run(feeds)
    rivals = {rival_name: partial(enter_recurro, rival, feeds)}
    return Score(
        contest(enter_recurro(own, feeds), rivals, lambda got: compare(got, want, Tolerance()), rounds=rounds)
    )


def main() -> None:
    parser = argument_parser(__doc__, "'scan-*'")
    parser.add_argument("--suite", choices=TITLES, required=True)
    arguments = parser.parse_args()
    rows, rival = thread_rows() if arguments.suite == "threads" else loop_rows(), RIVALS[arguments.suite]
    passed = run_suite(
        TITLES[arguments.suite],
        select(rows, arguments.rows),
        lambda name: score(rows[name], rival, arguments.rounds),
        peers=(rival,),
        extras=(),
    )
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
