"""Races a forward and a backward pass of recurro.torch's LSTM and GRU against torch.nn's, on the CPU."""

import statistics
from pathlib import Path
from typing import Any

import torch

import recurro.torch
from cpu_layers import flops, layer_problems
from harness.page import host_vectors, machine, write_part
from harness.scoreboard import Score, argument_parser, markdown_table, positive, run_suite, select, speedup
from problems.layers import CELLS, LayerProblem, Tensors
from recurro.bench import ceilings
from recurro.bench.agreement import Tolerance, compare
from recurro.bench.contest import OWN, Contestant, contest
from recurro.runtime.threads import available_threads

SHAPES = [(100, 8, 128), (100, 32, 256), (50, 64, 512)]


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


def write_page(page: Path, rounds: int) -> None:
    cores, (vectors, key) = available_threads(), host_vectors()
    rows, ratios = [], {cell: list[list[float]]() for cell in CELLS}
    for name, problem in layer_problems(SHAPES).items():
        alone, together = (score(problem, threads, rounds) for threads in (1, cores))
        times = [f"{alone.result.race.median(x) * 1e3:.1f}" for x in (OWN, "torch")]
        ratios[problem.cell].append(pair := [speedup(alone), speedup(together)])
        rows.append([name, *times, f"{pair[0]:.2f}x", alone.extras["reached"], f"{pair[1]:.2f}x"])
    means = [
        [cell.upper(), *(f"{statistics.geometric_mean(x):.2f}x" for x in zip(*pairs, strict=True))]
        for cell, pairs in ratios.items()
    ]
    columns = ["row", OWN, "torch.nn", "speed-up", "of the peak", f"speed-up, {cores} threads each"]
    parts = [
        f"## Training on the CPU, with {vectors}",
        f"{machine(ceilings.fma_rate(), ['torch'])} Each row had {rounds} rounds.",
        "Times are milliseconds for a forward and a backward pass through `recurro.torch`, on one thread.\n"
        "torch's LSTM is a fused kernel too, and both are near the peak on wide layers.\n"
        "The command is `python benchmarks/cpu_training.py --page docs/performance.md`.",
        markdown_table(["mean against torch.nn", "one thread", f"{cores} threads each"], means),
        markdown_table(columns, rows),
    ]
    write_part(page, f"training-{key}", parts)


def main() -> None:
    parser = argument_parser(__doc__, "'lstm-*'")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--page", type=Path, help="write every row to this performance page")
    arguments = parser.parse_args()
    if arguments.page:
        return write_page(arguments.page, arguments.rounds)
    problems = layer_problems(SHAPES)
    passed = run_suite(
        f"float32, steps x batch x hidden, {arguments.threads} thread(s): microseconds for both passes",
        select(problems, arguments.rows),
        lambda row: score(problems[row], arguments.threads, arguments.rounds),
        peers=("torch",),
        extras=("floor", "reached"),
    )
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
