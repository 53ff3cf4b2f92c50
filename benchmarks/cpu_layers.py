"""Races LSTM and GRU layers on the CPU against ONNX Runtime, OpenVINO and torch."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch

import recurro
from harness.command import argument_parser, publish, select, thread_counts
from harness.host import host_machine
from harness.page import Machine, Page
from harness.scoreboard import (
    CPU_PEERS,
    Runs,
    Score,
    Scoreboard,
    Scores,
    against_cpu_peers,
    cpu_table,
    raced_peers,
    speedups,
)
from problems.layers import CELLS, LayerProblem
from recurro.bench import ceilings, floors
from recurro.bench.agreement import Arrays, Tolerance, compare
from recurro.bench.contest import OWN, Contestant, contest
from recurro.bench.contestants import enter_recurro, onnx_peers
from recurro.engines.engine import Work

# (steps, batch, hidden)
SHAPES = [
    *[(1, 1, 64), (1, 1, 128), (1, 1, 256), (1, 33, 16)],
    *[(100, 1, hidden) for hidden in (32, 64, 128, 256, 512)],
    *[(100, 8, 128), (100, 8, 256), (100, 32, 256), (50, 64, 512)],
]
ODD_SHAPES = [(100, batch, hidden) for batch in (1, 3, 7) for hidden in (100, 250, 333)]
EXTRAS = ("floor", "reached")


def layer_problems(shapes: Sequence[tuple[int, int, int]]) -> dict[str, LayerProblem]:
    return {p.name: p for p in (LayerProblem(cell, *shape) for cell in CELLS for shape in shapes)}


def enter_torch(problem: LayerProblem, feeds: Arrays) -> Contestant:
    module = problem.module()

    def call() -> list[object]:
        return [output.numpy() for output in problem.call(module, *map(torch.from_numpy, feeds.values()))]

    return Contestant(call, lambda: problem.named(call()))


def flops(problem: LayerProblem) -> int:
    return 2 * 2 * problem.gates * problem.hidden**2 * problem.steps * problem.batch


def floor_seconds(problem: LayerProblem, threads: int) -> float:
    """Over several steps the input's weights can be read once, so only the state's count for each step."""
    matrix = 4 * problem.gates * problem.hidden**2
    work = Work(flops(problem), 2 * matrix, matrix, problem.steps)
    return floors.floor(work, ceilings.fma_rate() * threads, threads).seconds


def score(problem: LayerProblem, threads: int, rounds: int) -> Score:
    tensors, source = problem.feeds(), problem.onnx_model()
    feeds = {name: tensor.numpy() for name, tensor in tensors.items()}
    want = {name: tensor.float().numpy() for name, tensor in problem.expected(tensors).items()}
    result = contest(
        enter_recurro(recurro.compile(source, threads=threads, fallback=False), feeds),
        onnx_peers(source, feeds, threads) | {"torch": partial(enter_torch, problem, feeds)},
        lambda got: compare(got, want, Tolerance()),
        rounds=rounds,
        threads=threads,
    )
    floor = floor_seconds(problem, threads)
    return Score(result, {"floor": f"{floor * 1e6:.1f}", "reached": f"{floor / result.race.median(OWN):.0%}"})


def share_of_peak(scores: Scores, peak: float) -> str:
    """A sentence on the rows that arithmetic bounds, if any were run."""
    bound = [p for p in layer_problems(SHAPES).values() if p.steps > 1 and p.batch >= 8 and p.name in scores]
    if not bound:
        return ""
    share = statistics.geometric_mean(flops(p) / peak / scores[p.name].seconds() for p in bound)
    return f"Layers with a batch of 8 or more, over many steps, run at {share:.0%} of the core's peak rate."


def page(machine: Machine, runs: Runs, odd: Scores, peak: float) -> Page:
    lines = [*against_cpu_peers("layers", runs), *against_cpu_peers("odd sizes", {1: odd}, is_headline=False)]
    fields = {"rows": cpu_table(runs, EXTRAS), "share_of_peak": share_of_peak(runs[1], peak)}
    chart = {"speed-up over the fastest peer, on one thread": speedups(runs[1])}
    return Page("cpu-layers", machine, lines, fields, chart)


def main() -> None:
    parser = argument_parser(__doc__, "'lstm-*' or '*-100x1x*'", threads=True)
    parser.add_argument("--odd", action="store_true", help="run sizes that fill no vector or tile evenly")
    arguments = parser.parse_args()
    if arguments.odd and arguments.page:
        parser.error("--page runs the odd sizes too, so leave out --odd")
    usual = {} if arguments.odd else layer_problems(SHAPES)
    odd = layer_problems(ODD_SHAPES) if arguments.odd or arguments.page else {}
    chosen, board = select(usual | odd, arguments.rows), Scoreboard()

    def run(problems: dict[str, LayerProblem], threads: int) -> Scores:
        torch.set_num_threads(threads)
        return board.run(
            f"float32, steps x batch x hidden, {threads} thread(s): microseconds a call",
            [row for row in chosen if row in problems],
            lambda row: score(problems[row], threads, arguments.rounds),
            list(CPU_PEERS),
            EXTRAS,
        )

    counts, peak = thread_counts(arguments), ceilings.fma_rate()
    with torch.inference_mode():
        odd_scores = run(odd, counts[0])
        runs = {threads: run(usual, threads) for threads in counts}
    board.exit_if_failed()
    if arguments.page:
        peak = max(peak, ceilings.fma_rate())
        machine = host_machine(raced_peers(runs[1], odd_scores), peak)
        publish(page(machine, runs, odd_scores, peak), arguments.page)


if __name__ == "__main__":
    main()
