"""Races cells with heads and matrix states on an NVIDIA GPU against flash-linear-attention, and a loop."""

from dataclasses import replace

import torch

from gpu_training import LOOP, LOOP_ROUNDS, TOLERANCES
from harness.command import argument_parser, publish, select
from harness.gpu import Capture, event_time, gpu_machine, peak_memory, relative_errors
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds, relative_cost, times
from harness.scoreboard import Score, Scoreboard, Scores, matching, speedups
from problems.training import Step
from problems.wide_cells import WideProblem
from recurro.bench.contest import OWN, Outcome, WrongAnswerError, failure_reason
from recurro.runtime.race import race

LIBRARY, FORWARD = "flash-linear-attention", "recurro's forward pass"
# (batch, steps, heads, head size)
SHAPES = {"scan": [(8, 4096, 16, 64), (1, 32768, 4, 64)]} | {
    cell: [(8, 2048, 8, 64), (4, 2048, 8, 128)] for cell in ("gla", "mamba2", "deltanet", "gated-deltanet")
}
PROBLEMS = [
    *(
        (WideProblem(cell, *x, trains), LIBRARY)
        for cell in SHAPES
        for x in SHAPES[cell]
        for trains in (False, True)
    ),
    (WideProblem("lstm", 16, 1024, 24, 32, trains=True), FORWARD),
    (WideProblem("mamba", 8, 256, 512, 16, trains=True), LOOP),
]
ROWS = {problem.name: (problem, peer) for problem, peer in PROBLEMS}


def score(problem: WideProblem, peer: str, rounds: int) -> Score:
    steps, left_out = {OWN: problem.own()}, {}
    if peer == LIBRARY:
        try:
            steps[peer] = _fastest(problem.peers())
        except RuntimeError as refusal:  # With some releases of Triton, it refuses some backward passes.
            left_out[peer] = failure_reason(refusal)
    elif peer == LOOP:
        steps[peer] = problem.loop()
    errors, extras = _checked_errors(problem, steps), {}
    if peer in steps:
        extras["peer's error"] = f"{errors[peer]:.0e}"
        extras["memory"] = f"{peak_memory(steps[OWN]) / peak_memory(steps[peer]):.2f}"
    if peer == FORWARD:
        steps[peer] = replace(problem, trains=False).own()
    calls = {name: Capture(step).replay for name, step in steps.items()}
    raced = race(calls, rounds=min(rounds, LOOP_ROUNDS) if peer == LOOP else rounds, timer=event_time)
    return Score(Outcome(raced, errors, left_out), extras, in_mean=peer == LIBRARY)


def _fastest(steps: dict[str, Step]) -> Step:
    calls = {name: Capture(step).replay for name, step in steps.items()}
    return steps[str(race(calls, rounds=3, timer=event_time).fastest(calls))]


def _checked_errors(problem: WideProblem, steps: dict[str, Step]) -> dict[str, float]:
    """Each contestant's largest error. Each of recurro's results may have twice the library's error."""
    want = problem.loop("float64")()
    errors = {name: relative_errors(step(), want) for name, step in steps.items()}
    for result, error in errors[OWN].items():
        limit = 2 * errors[LIBRARY][result] if LIBRARY in errors else TOLERANCES[problem.dtype]
        if not error <= limit:
            raise WrongAnswerError(f"{result} has an error of {error:.1e}, where the limit is {limit:.1e}")
    return {name: max(found.values()) for name, found in errors.items()}


def page(machine: Machine, scores: Scores) -> Page:
    def against(peer: str) -> Scores:
        return {row: x for row, x in scores.items() if ROWS[row][1] == peer and x.result.speedup}

    def cells(row: str, x: Score) -> list[str]:
        peer = [microseconds(x.seconds(ROWS[row][1])), times(x.speedup())] if x.result.speedup else ["-", "-"]
        return [row, microseconds(x.seconds()), *peer, x.extras.get("memory", "-")]

    def table(*peers: str) -> str:
        rows = [cells(row, x) for row, x in scores.items() if ROWS[row][1] in peers]
        return markdown_table(["row", OWN, "peer", "speed-up", "memory"], rows)

    shares = {row: float(x.extras["memory"]) for row, x in matching(against(LIBRARY), "*-training").items()}
    passes = {row: 1 / ratio for row, ratio in speedups(against(FORWARD)).items()}
    lines = [
        mean_speedup("linear recurrences, bf16", LIBRARY, speedups(against(LIBRARY)), is_headline=True),
        relative_cost("peak memory in training", LIBRARY, "the memory", shares),
        relative_cost("both passes of an LSTM in heads", FORWARD, "as long", passes)._replace(losses=""),
        mean_speedup("Mamba's selective scan, training", "the cell in a torch loop", speedups(against(LOOP))),
    ]
    return Page("gpu-linear", machine, lines, {"linear": table(LIBRARY), "others": table(FORWARD, LOOP)})


def main() -> None:
    arguments = argument_parser(__doc__, "'scan-*' or '*-training'").parse_args()
    machine, board = gpu_machine(), Scoreboard()
    with torch.cuda.stream(torch.cuda.Stream()):
        scores = board.run(
            "Rows of batch x steps x heads x head size: microseconds",
            select(ROWS, arguments.rows),
            lambda row: score(*ROWS[row], arguments.rounds),
            [LIBRARY, FORWARD, LOOP],
            ["memory", "peer's error"],
        )
    board.exit_if_failed()
    if arguments.page:
        publish(page(machine, scores), arguments.page)


if __name__ == "__main__":
    main()
