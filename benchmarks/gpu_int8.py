"""Races int8 layers and a basecaller against fp16 on an NVIDIA GPU. In int8 they take and give float32."""

import math
from dataclasses import replace
from functools import partial

import recurro
from harness.command import argument_parser, publish, select
from harness.gpu import Problem, enter_model, enter_recurro, event_time, gpu_machine, race_on_gpu
from harness.page import Machine, Page, markdown_table, mean_speedup, times
from harness.scoreboard import Score, Scores, speedups
from problems.layers import CELLS, LayerProblem
from problems.networks import BASECALLER_BATCH, Network
from recurro.bench.agreement import Difference
from recurro.bench.contest import OWN, Outputs, contest

# (steps, batch, hidden)
SHAPES = [(256, 1, 256), (256, 1, 1024), (256, 16, 512), (256, 64, 1024), (1000, 1088, 384)]
#: The relative RMS error allowed, against float64.
BOUND = 0.03


def score(problem: Problem, rounds: int) -> Score:
    feeds, halves = problem.feeds("cuda"), replace(problem, dtype="float16")
    want = problem.expected(feeds)["Y"]
    short = replace(problem, steps=32, batch=1)
    sample = {name: x.numpy() for name, x in short.feeds("cpu").items()}
    small = recurro.quantize(short.onnx_model(), [sample], max_error=math.inf, verbose=False)
    for declared in small.graph.input:
        declared.type.tensor_type.ClearField("shape")

    def judge(got: Outputs) -> list[Difference]:
        return [Difference("Y", ((got["Y"] - want).norm() / want.norm()).item(), BOUND)]

    own = enter_model(recurro.compile(small, device="cuda", fallback=False), problem, feeds)
    rival = partial(enter_recurro, halves, {name: x.half() for name, x in feeds.items()})
    return Score(contest(own, {"fp16": rival}, judge, rounds=rounds, timer=event_time), steps=problem.steps)


def page(machine: Machine, scores: Scores) -> Page:
    rows = [
        [row, *(f"{score.seconds(name) * 1e6:.2f}" for name in ("fp16", OWN)), times(score.speedup())]
        for row, score in scores.items()
    ]
    line = mean_speedup("int8 layers", "recurro in fp16", speedups(scores), is_headline=True)
    table = markdown_table(["row", "fp16", "int8", "speed-up"], rows)
    return Page("gpu-int8", machine, [line], {"bound": BOUND, "rows": table})


def main() -> None:
    arguments = argument_parser(__doc__, "'lstm-*'").parse_args()
    layers: list[Problem] = [LayerProblem(cell, *shape) for cell in CELLS for shape in SHAPES]
    basecaller = Network(5, 1000, BASECALLER_BATCH, 384, is_basecaller=True, dtype="float32")
    problems = {problem.name: problem for problem in [*layers, basecaller]}
    chosen = select(problems, arguments.rows)
    scores = race_on_gpu({"*": ["fp16"]}, chosen, lambda row: score(problems[row], arguments.rounds))
    if arguments.page:
        publish(page(gpu_machine(), scores), arguments.page)


if __name__ == "__main__":
    main()
