"""Races a forward and a backward pass of recurro.torch's LSTM and GRU against torch.nn's, on the CPU.

Decoders with attention and convolutional cells race their own loops. Other rows call a layer a step at a
time.
"""

from dataclasses import replace
from typing import Any

import torch

import recurro.torch
from cpu_layers import EXTRAS, flops, layer_problems
from draws.draw import Draw
from draws.racing import Heat
from harness.command import argument_parser, publish, select, thread_counts
from harness.host import host_machine
from harness.page import Machine, Page, markdown_table, times
from harness.scoreboard import Runs, Score, Scoreboard, Scores, against_cpu_peers, matching
from problems.attention import DecoderProblem, decoder_problems
from problems.conv_cells import ConvProblem
from problems.layers import CELLS, LayerProblem, Tensors
from problems.training import Step
from recurro.bench import ceilings
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, contest
from recurro.runtime.race import wall_time

SHAPES = [(100, 8, 128), (100, 32, 256), (50, 64, 512)]
STEPWISE = {
    f"stepwise-{cell}-32x{batch}x{hidden}": Draw(
        cell=cell, steps=32, batch=batch, inputs=64, hidden=hidden, use="stepwise", training=1
    )
    for cell in CELLS
    for batch, hidden in ((8, 512), (1, 64))
}
CONVOLUTIONAL = [
    ConvProblem("gru", True, "float32", 4, 32, 32, (32, 32), device="cpu"),
    ConvProblem("lstm", True, "float32", 2, 128, 128, (8, 8), device="cpu"),
    ConvProblem("lstm", True, "float32", 8, 5, 24, (100,), taps=5, device="cpu"),
]


def enter(problem: LayerProblem, module: Any, feeds: Tensors) -> Contestant:
    """Every output gets a gradient, and every input and weight is given one."""
    module.train().requires_grad_(True)
    like = next(module.parameters())
    inputs = {name: tensor.to(like).requires_grad_() for name, tensor in feeds.items()}
    leaves = inputs | dict(module.named_parameters())
    generator = torch.Generator().manual_seed(2)
    seeds = [
        torch.randn(y.shape, generator=generator).to(like) for y in problem.call(module, *inputs.values())
    ]

    def call() -> tuple[Any, ...]:
        outputs = problem.call(module, *inputs.values())
        return (*outputs, *torch.autograd.grad(outputs, list(leaves.values()), seeds))

    names = (*problem.output_shapes, *leaves)
    return Contestant(
        call, lambda: {n: x.detach().float().numpy() for n, x in zip(names, call(), strict=True)}
    )


def score(problem: LayerProblem, threads: int, rounds: int) -> Score:
    torch.set_num_threads(threads)
    feeds = problem.feeds()
    want = enter(problem, problem.module(dtype=torch.float64), feeds).answer()
    result = contest(
        enter(problem, recurro.torch.replace(torch.nn.Sequential(problem.module()))[0], feeds),
        {"torch": lambda: enter(problem, problem.module(), feeds)},
        lambda got: compare(got, want, Tolerance()),
        rounds=rounds,
        threads=threads,
    )
    floor = 3 * flops(problem) / (ceilings.fma_rate() * threads)
    return Score(result, {"floor": f"{floor * 1e6:.0f}", "reached": f"{floor / result.race.median(OWN):.0%}"})


def score_cell(problem: DecoderProblem | ConvProblem, threads: int, rounds: int) -> Score:
    def entered(step: Step) -> Contestant:
        return Contestant(step, lambda: {name: x.float().numpy() for name, x in step().items()})

    torch.set_num_threads(threads)
    want = entered(problem.peer("float64")).answer()
    result = contest(
        entered(problem.own()),
        {"torch": lambda: entered(problem.peer())},
        lambda got: compare(got, want, Tolerance()),
        rounds=rounds,
        threads=threads,
    )
    return Score(result, dict.fromkeys(EXTRAS, ""))


def page(machine: Machine, runs: Runs) -> Page:
    more = [threads for threads in runs if threads > 1]
    columns = ["row", OWN, "torch.nn", "speed-up", "of the peak", *(f"speed-up, {n} threads" for n in more)]
    rows, lines = [], []
    for row, score in runs[1].items():
        own, peer = (f"{score.seconds(name) * 1e3:.1f}" for name in (OWN, "torch"))
        alone, *together = (times(scores[row].speedup()) for scores in runs.values())
        rows.append([row, own, peer, alone, score.extras["reached"], *together])
    for cell in CELLS:
        lines += against_cpu_peers(
            cell.upper(), {n: matching(scores, f"{cell}-*") for n, scores in runs.items()}
        )
    decoders = {n: matching(scores, "attention-*") for n, scores in runs.items()}
    lines += against_cpu_peers("decoders with attention", decoders)
    convolutional = {n: matching(scores, "conv-*") for n, scores in runs.items()}
    lines += against_cpu_peers("convolutional cells", convolutional)
    stepwise = {n: matching(scores, "stepwise-*") for n, scores in runs.items()}
    lines += against_cpu_peers("a step a call", stepwise)
    return Page("cpu-training", machine, lines, {"rows": markdown_table(columns, rows)})


def main() -> None:
    arguments = argument_parser(__doc__, "'lstm-*'", threads=True).parse_args()
    problems, board = layer_problems(SHAPES), Scoreboard()
    cells: dict[str, DecoderProblem | ConvProblem] = {**decoder_problems("cpu")}
    cells |= {x.name.replace("train", "conv"): x for x in CONVOLUTIONAL}

    def score_row(row: str, threads: int) -> Score:
        if row in cells:
            return score_cell(cells[row], threads, arguments.rounds)
        if row in STEPWISE:
            found = Heat(replace(STEPWISE[row], threads=threads)).score(arguments.rounds, wall_time)
            return Score(found.result, dict.fromkeys(EXTRAS, ""))
        return score(problems[row], threads, arguments.rounds)

    def run(threads: int) -> Scores:
        return board.run(
            f"float32, steps x batch x hidden, {threads} thread(s): microseconds for both passes",
            select({**problems, **cells, **STEPWISE}, arguments.rows),
            lambda row: score_row(row, threads),
            ["torch"],
            EXTRAS,
        )

    runs = {threads: run(threads) for threads in thread_counts(arguments)}
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(["torch"], ceilings.fma_rate()), runs), arguments.page)


if __name__ == "__main__":
    main()
