"""Races convolutional cells on an NVIDIA GPU against the same cells in a torch loop, both in CUDA graphs."""

import torch

from gpu_training import LOOP, checked_errors
from harness.command import argument_parser, publish, select
from harness.gpu import Capture, event_time, gpu_machine
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds, times
from harness.scoreboard import Score, Scoreboard, Scores, matching, speedups
from problems.conv_cells import ConvProblem
from recurro.bench.contest import OWN, Outcome
from recurro.runtime.race import race

PROBLEMS = [
    ConvProblem("gru", False, "float16", 4, 64, 64, (64, 64)),
    ConvProblem("gru", False, "float16", 1, 256, 128, (46, 62)),
    ConvProblem("gru", False, "bfloat16", 8, 13, 50, (30, 30), taps=5),
    ConvProblem("gru", False, "tf32", 16, 32, 32, (200,), taps=7, dilation=2),
    ConvProblem("lstm", False, "float16", 1, 3, 16, (256, 256)),
    ConvProblem("lstm", False, "tf32", 2, 512, 512, (7, 7)),
    ConvProblem("lstm", True, "tf32", 4, 64, 64, (64, 64)),
    ConvProblem("lstm", True, "autocast", 4, 64, 64, (64, 64)),
    ConvProblem("lstm", True, "tf32", 8, 32, 32, (16, 16)),
    ConvProblem("lstm", True, "tf32", 8, 1, 64, (64, 64), taps=5),
    ConvProblem("lstm", True, "tf32", 8, 256, 256, (32, 32)),
    ConvProblem("lstm", True, "autocast", 16, 128, 128, (32, 32), taps=5),
    ConvProblem("lstm", True, "autocast", 8, 3, 35, (45, 45)),
    ConvProblem("gru", True, "tf32", 8, 64, 64, (32, 32), taps=1),
    ConvProblem("gru", True, "autocast", 8, 64, 64, (32, 32), groups=4),
    ConvProblem("gru", True, "tf32", 4, 32, 32, (32, 32), taps=7, groups=32),
]
ROWS = {problem.name: problem for problem in PROBLEMS}


def score(problem: ConvProblem, rounds: int) -> Score:
    steps = {OWN: problem.own(), LOOP: problem.peer()}
    precision = "float16" if problem.precision == "autocast" else problem.precision
    errors = checked_errors(steps[OWN], steps[LOOP], problem.peer("float64"), precision)
    calls = {name: Capture(step).replay for name, step in steps.items()}
    return Score(Outcome(race(calls, rounds=rounds, timer=event_time), errors, {}), {}, problem.steps)


def page(machine: Machine, scores: Scores) -> Page:
    rows = [
        [row, microseconds(x.seconds()), microseconds(x.seconds(LOOP)), times(x.speedup())]
        for row, x in scores.items()
    ]
    lines = [
        mean_speedup(
            f"convolutional cells, {what}",
            "the cell in a torch loop",
            speedups(matching(scores, pattern)),
            is_headline=True,
        )
        for what, pattern in (("inference", "run-*"), ("training", "train-*"))
    ]
    return Page(
        "gpu-convolutions", machine, lines, {"rows": markdown_table(["row", OWN, LOOP, "speed-up"], rows)}
    )


def main() -> None:
    arguments = argument_parser(__doc__, "'train-lstm-*'").parse_args()
    machine, board = gpu_machine(), Scoreboard()
    with torch.cuda.stream(torch.cuda.Stream()):
        scores = board.run(
            "batch x inputs x hidden x image, and the taps: microseconds a step",
            select(ROWS, arguments.rows),
            lambda row: score(ROWS[row], arguments.rounds),
            [LOOP],
        )
    board.exit_if_failed()
    if arguments.page:
        publish(page(machine, scores), arguments.page)


if __name__ == "__main__":
    main()
