"""Races recurro on the CPU against itself, in two cases where a user's choice should cost nothing.

The suite `threads` races the default number of threads against threads=1, on the layers and on the models in
$RECURRO_SHARED/models. `pauses` does so with a pause before each call, in which the workers go to sleep.
The suite `loops` races an LSTM written as a Scan or a Loop against the LSTM node.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import recurro
from cpu_layers import SHAPES, layer_problems
from harness.command import argument_parser, optional_models, publish, select
from harness.host import after_pauses, host_machine
from harness.page import NO_LOSSES, Machine, Page, mean_speedup
from harness.scoreboard import Score, Scoreboard, Scores, speedups
from problems.layers import LayerProblem
from problems.looped_cells import FORMS, looped_model
from problems.real_models import float_entries, model_feeds, model_path
from recurro.bench.agreement import Arrays, Tolerance, compare
from recurro.bench.contest import contest
from recurro.bench.contestants import enter_recurro
from recurro.runtime.race import Timer, wall_time

TITLES = {
    "threads": "threads=None against threads=1: microseconds a call",
    "pauses": "The same, with a pause before each call",
    "loops": "An LSTM as plain ops in a loop against the LSTM node, 1 thread: microseconds a call",
}
RIVALS = {"threads": "one thread", "pauses": "one thread", "loops": "LSTM node"}

#: A row compiles, when it is called, the model to judge and its rival, and returns them with their feeds.
Row = Callable[[], tuple[recurro.Model, recurro.Model, Arrays]]


def thread_rows(folder: Path | None) -> dict[str, Row]:
    def both(source: Path | bytes, feeds: Arrays) -> tuple[recurro.Model, recurro.Model, Arrays]:
        return recurro.compile(source), recurro.compile(source, threads=1), feeds

    def layer(problem: LayerProblem) -> Row:
        return lambda: both(problem.onnx_model(), problem.arrays())

    rows = {name: layer(problem) for name, problem in layer_problems(SHAPES).items()}
    if folder:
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


def score(row: Row, rival_name: str, rounds: int, timer: Timer) -> Score:
    own, rival, feeds = row()
    want = rival.run(feeds)
    rivals = {rival_name: partial(enter_recurro, rival, feeds)}
    return Score(
        contest(
            enter_recurro(own, feeds),
            rivals,
            lambda got: compare(got, want, Tolerance()),
            rounds=rounds,
            timer=timer,
        )
    )


def page(machine: Machine, threads: Scores, loops: Scores, pauses: Scores) -> Page:
    comparisons = [
        mean_speedup("the default threads", "recurro with `threads=1`", speedups(threads), is_headline=True),
        mean_speedup("an LSTM as a `Scan` or a `Loop`", "recurro's LSTM node", speedups(loops)),
        mean_speedup("the default threads, after a pause", "recurro with `threads=1`", speedups(pauses)),
    ]
    lines = [x if x.losses == NO_LOSSES else x._replace(losses=f"at worst {x.lowest}") for x in comparisons]
    return Page("cpu-self", machine, lines, {})


def main() -> None:
    parser = argument_parser(__doc__, "'scan-*'")
    parser.add_argument("--suite", choices=TITLES, help="run one suite only")
    arguments = parser.parse_args()
    folder = optional_models(arguments)
    suites = {"threads": thread_rows(folder), "pauses": thread_rows(folder), "loops": loop_rows()}
    rows = {
        name: x for suite in suites if arguments.suite in (None, suite) for name, x in suites[suite].items()
    }
    chosen, board = select(rows, arguments.rows), Scoreboard()

    def run(suite: str) -> Scores:
        names = [name for name in chosen if name in suites[suite] and arguments.suite in (None, suite)]
        rival, timer = RIVALS[suite], after_pauses if suite == "pauses" else wall_time
        return board.run(
            TITLES[suite], names, lambda name: score(rows[name], rival, arguments.rounds, timer), [rival]
        )

    threads, loops, pauses = run("threads"), run("loops"), run("pauses")
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(), threads, loops, pauses), arguments.page)


if __name__ == "__main__":
    main()
