"""Races LSTM and GRU layers on the CPU against ONNX Runtime, OpenVINO and torch."""

from collections.abc import Sequence
from functools import partial

import torch

import recurro
from harness.scoreboard import Score, argument_parser, positive, run_suite, select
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


def main() -> None:
    parser = argument_parser(__doc__, "'lstm-*' or '*-100x1x*'")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--odd", action="store_true", help="run sizes that fill no vector or tile evenly")
    arguments = parser.parse_args()
    shapes = ODD_SHAPES if arguments.odd else SHAPES
    torch.set_num_threads(arguments.threads)
    problems = layer_problems(shapes)
    with torch.inference_mode():
        passed = run_suite(
            f"float32, steps x batch x hidden, {arguments.threads} thread(s): microseconds a call",
            select(problems, arguments.rows),
            lambda row: score(problems[row], arguments.threads, arguments.rounds),
            peers=("onnxruntime", "openvino", "torch"),
            extras=("floor", "reached"),
        )
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
