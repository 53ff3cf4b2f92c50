"""Races int8 layers against fp16 ones on an NVIDIA GPU. The int8 ones have float32 inputs and outputs."""

import math
from dataclasses import replace
from functools import partial

import torch

import recurro
from harness.gpu import enter_model, enter_recurro, event_time
from harness.scoreboard import Score, argument_parser, run_suite, select
from problems.layers import CELLS, LayerProblem
from recurro.bench.agreement import Difference
from recurro.bench.contest import Outputs, contest

# (steps, batch, hidden)
SHAPES = [(256, 1, 256), (256, 1, 1024), (256, 16, 512), (256, 64, 1024)]
#: The relative RMS error allowed, against float64.
BOUND = 0.03


def score(problem: LayerProblem, rounds: int) -> Score:
    feeds, halves = problem.feeds("cuda"), replace(problem, dtype="float16")
    want = problem.expected(feeds)["Y"]
    sample = {name: x[:16, :1].cpu().numpy() for name, x in feeds.items()}
    source = replace(problem, steps=16, batch=1).onnx_model()
    small = recurro.quantize(source, [sample], max_error=math.inf, verbose=False)
    for declared in small.graph.input:
        declared.type.tensor_type.ClearField("shape")

    def judge(got: Outputs) -> list[Difference]:
        return [Difference("Y", ((got["Y"] - want).norm() / want.norm()).item(), BOUND)]

    own = enter_model(recurro.compile(small, device="cuda", fallback=False), problem, feeds)
    rival = partial(enter_recurro, halves, {name: x.half() for name, x in feeds.items()})
    return Score(contest(own, {"fp16": rival}, judge, rounds=rounds, timer=event_time), steps=problem.steps)


def main() -> None:
    arguments = argument_parser(__doc__, "'lstm-*'").parse_args()
    problems = {p.name: p for p in (LayerProblem(cell, *shape) for cell in CELLS for shape in SHAPES)}
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs an NVIDIA GPU and a CUDA build of torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        passed = run_suite(
            f"int8 on {torch.cuda.get_device_name()}, steps x batch x hidden: microseconds a step",
            select(problems, arguments.rows),
            lambda row: score(problems[row], arguments.rounds),
            peers=("fp16",),
            extras=(),
        )
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
