"""Races forward and backward passes on an NVIDIA GPU against torch's cuDNN call, and against looped cells."""

import statistics
from dataclasses import replace
from typing import Any

import torch

from harness.command import argument_parser, publish, select
from harness.gpu import CUDNN, Capture, event_time, gpu_machine, peak_memory, race_on_gpu, relative_errors
from harness.page import Comparison, Machine, Page, markdown_table, mean_speedup, relative_cost
from harness.scoreboard import Score, Scores, matching, speedups
from problems.attention import DecoderProblem, decoder_problems
from problems.training import EXAMPLES, LAYERS, Step, TrainingProblem
from recurro.bench.contest import OWN, Outcome, WrongAnswerError
from recurro.runtime.race import race

LOOP, PLAIN = "loop", "recurro's LSTM"
# (steps, batch, hidden)
SHAPES = [(256, 16, 128), (256, 16, 512), (256, 64, 256), (256, 64, 1024), (1000, 256, 384), (1000, 512, 96)]
#: For each prefix of a row's name: the cells, the dtype and the peer.
SUITES = {
    "fp16": (list(LAYERS), "float16", CUDNN),
    "bf16": (list(LAYERS), "bfloat16", CUDNN),
    "cell": (list(EXAMPLES), "bfloat16", LOOP),
    "own": (["peephole"], "bfloat16", PLAIN),
}
ROWS: dict[str, tuple[TrainingProblem | DecoderProblem, str]] = {
    f"{suite}-{problem.name}": (problem, peer)
    for suite, (cells, dtype, peer) in SUITES.items()
    for problem in (TrainingProblem(cell, *shape, dtype) for cell in cells for shape in SHAPES)
}
ROWS |= {row: (problem, LOOP) for row, problem in decoder_problems("cuda").items()}
#: The norm that an error may have, as a share of the right tensor's. An error of up to twice torch's passes
#: too, since both are large at a ReLU's kink.
TOLERANCES = {"float32": 1e-4, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 2e-2}
#: A layer-norm LSTM is chaotic: over hundreds of steps no two programs agree on it.
CHECKED_STEPS = 16
RUNS, LOOP_ROUNDS = 20, 3


def score(problem: TrainingProblem | DecoderProblem, peer: str, rounds: int) -> Score:
    short = problem if peer == CUDNN else replace(problem, steps=CHECKED_STEPS)
    errors = checked_errors(short.own(), short.peer(), short.peer("float32"), problem.dtype)
    if peer == PLAIN and isinstance(problem, TrainingProblem):
        steps = {OWN: problem.own(), peer: replace(problem, cell="lstm").own()}
    else:
        steps = {OWN: problem.own(), peer: problem.peer()}
    extras = {"memory": f"{peak_memory(steps[OWN]) / peak_memory(steps[peer]):.2f}"} if peer == CUDNN else {}
    captures = {name: Capture(step) for name, step in steps.items()}
    first = [_bits(x).clone() for x in captures[OWN].answer().values()]
    for _ in range(RUNS):
        if not all(map(torch.equal, first, map(_bits, captures[OWN].answer().values()))):
            raise WrongAnswerError("two runs gave different bits")
    calls = {name: capture.replay for name, capture in captures.items()}
    times = race(calls, rounds=min(rounds, LOOP_ROUNDS) if peer == LOOP else rounds, timer=event_time)
    return Score(Outcome(times, errors, {}), extras, problem.steps)


def checked_errors(ours: Step, torchs: Step, exact: Step, precision: str) -> dict[str, float]:
    want = exact()
    own, peer = (max(relative_errors(step(), want).values()) for step in (ours, torchs))
    if not own <= max(TOLERANCES[precision], 2 * peer):
        raise WrongAnswerError(f"its error is {own:.1e}, where torch's is {peer:.1e}")
    return {OWN: own, "torch": peer}


def _bits(tensor: Any) -> Any:
    return tensor.view(torch.int16)


def page(machine: Machine, scores: Scores) -> Page:
    def compared(measure: str, peer: str, pattern: str, is_headline: bool = False) -> Comparison:
        return mean_speedup(measure, peer, speedups(matching(scores, pattern)), is_headline=is_headline)

    def table(pattern: str, *extras: str) -> str:
        rows = [
            [row, f"{x.seconds() * 1e6:.2f}", f"{x.speedup():.1f}x", *(x.extras[name] for name in extras)]
            for row, x in matching(scores, pattern).items()
        ]
        return markdown_table(["row", OWN, "speed-up", *extras], rows)

    shares = {row: float(x.extras["memory"]) for row, x in matching(scores, "??16-*").items()}
    memory = relative_cost("peak memory", CUDNN, "the memory", shares)
    if shares:
        mean = statistics.geometric_mean(shares.values())
        memory = memory._replace(result=f"{memory.result}, with a mean of {mean:.2f}")
    lines = [
        compared("LSTM and GRU, fp16 and bf16", CUDNN, "??16-*", is_headline=True),
        compared("LSTM and GRU, fp16", CUDNN, "fp16-*"),
        compared("LSTM and GRU, bf16", CUDNN, "bf16-*"),
        compared("custom cells, bf16", "the cell in a torch loop", "cell-*", is_headline=True),
        compared("decoders with attention, float32", "the cell in a torch loop", "attention-*"),
        compared("the peephole cell, bf16", PLAIN, "own-*"),
    ]
    tables = {"layers": table("??16-*", "memory"), "cells": table("cell-*"), "decoders": table("attention-*")}
    return Page("gpu-training", machine, [*lines, memory], {"steps": CHECKED_STEPS, "runs": RUNS, **tables})


def main() -> None:
    arguments = argument_parser(__doc__, "'fp16-lstm-*' or 'cell-*-256x16x128'").parse_args()
    scores = race_on_gpu(
        {f"{suite}-*": [peer] for suite, (_, _, peer) in SUITES.items()} | {"attention-*": [LOOP]},
        select(ROWS, arguments.rows),
        lambda row: score(*ROWS[row], arguments.rounds),
        cudnn_extras=["memory"],
    )
    if arguments.page:
        publish(page(gpu_machine(), scores), arguments.page)


if __name__ == "__main__":
    main()
