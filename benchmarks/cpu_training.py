"""Races a forward and a backward pass of recurro.torch's LSTM and GRU against torch.nn's, on the CPU.

Decoders with attention and convolutional cells race their own loops. Other rows call a layer a step at a
time.
"""

import contextlib
from dataclasses import replace
from functools import partial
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
from recurro.bench.contest import OWN, Contestant, Outcome, contest
from recurro.runtime.race import Timer, wall_time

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
LAYERS = layer_problems(SHAPES)
CELL_PROBLEMS: dict[str, DecoderProblem | ConvProblem] = {
    **decoder_problems("cpu"),
    **{x.name.replace("train", "conv"): x for x in CONVOLUTIONAL},
}
ROWS = [*LAYERS, *CELL_PROBLEMS, *STEPWISE]


def enter(problem: LayerProblem, module: Any, feeds: Tensors, autocast: bool = False) -> Contestant:
    """Every output gets a gradient, and every input and weight is given one."""
    module.train().requires_grad_(True)
    like = next(module.parameters())
    inputs = {name: tensor.to(like).requires_grad_() for name, tensor in feeds.items()}
    leaves = inputs | dict(module.named_parameters())

    def forward() -> tuple[Any, ...]:
        with torch.autocast("cpu") if autocast else contextlib.nullcontext():
            return problem.call(module, *inputs.values())

    generator = torch.Generator().manual_seed(2)
    seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in forward()]

    def call() -> tuple[Any, ...]:
        outputs = forward()
        return (*outputs, *torch.autograd.grad(outputs, list(leaves.values()), seeds))

    names = (*problem.output_shapes, *leaves)
    return Contestant(
        call, lambda: {n: x.detach().float().numpy() for n, x in zip(names, call(), strict=True)}
    )


def entries(row: str, autocast: bool) -> tuple[Contestant, Contestant, Contestant]:
    """recurro, torch, and torch in float64."""
    if layer := LAYERS.get(row):
        replaced, feeds = recurro.torch.replace(torch.nn.Sequential(layer.module()))[0], layer.feeds()
        own, peer = (enter(layer, module, feeds, autocast) for module in (replaced, layer.module()))
        return own, peer, enter(layer, layer.module(dtype=torch.float64), feeds)

    def entered(step: Step) -> Contestant:
        return Contestant(step, lambda: {name: x.float().numpy() for name, x in step().items()})

    cell = CELL_PROBLEMS[row]
    if autocast:
        cell = (
            replace(cell, precision="autocast")
            if isinstance(cell, ConvProblem)
            else replace(cell, autocast=True)
        )
    return entered(cell.own()), entered(cell.peer()), entered(cell.peer("float64"))


def outcome(row: str, threads: int, rounds: int, timer: Timer = wall_time, autocast: bool = False) -> Outcome:
    """Races a row in float32, or under `autocast` to bfloat16."""
    if draw := STEPWISE.get(row):
        draw = replace(draw, dtype="bfloat16", autocast=1) if autocast else draw
        return Heat(replace(draw, threads=threads)).score(rounds, timer).result
    torch.set_num_threads(threads)
    own, peer, exact = entries(row, autocast)
    judge = partial(compare, want=exact.answer(), tolerance=Tolerance(precision="bf16" if autocast else None))
    return contest(own, {"torch": lambda: peer}, judge, rounds=rounds, threads=threads, timer=timer)


def score(row: str, threads: int, rounds: int) -> Score:
    result = outcome(row, threads, rounds)
    if row not in LAYERS:
        return Score(result, dict.fromkeys(EXTRAS, ""))
    floor = 3 * flops(LAYERS[row]) / (ceilings.fma_rate() * threads)
    return Score(result, {"floor": f"{floor * 1e6:.0f}", "reached": f"{floor / result.race.median(OWN):.0%}"})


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
    board = Scoreboard()

    def run(threads: int) -> Scores:
        return board.run(
            f"float32, steps x batch x hidden, {threads} thread(s): microseconds for both passes",
            select(ROWS, arguments.rows),
            lambda row: score(row, threads, arguments.rounds),
            ["torch"],
            EXTRAS,
        )

    runs = {threads: run(threads) for threads in thread_counts(arguments)}
    board.exit_if_failed()
    if arguments.page:
        publish(page(host_machine(["torch"], ceilings.fma_rate()), runs), arguments.page)


if __name__ == "__main__":
    main()
