"""Races eager training steps of a replaced nn.LSTM against torch's own on a GPU, at torch's defaults."""

import copy
from typing import Any, NamedTuple

import torch

import recurro.torch
from gpu_training import checked_errors
from harness.command import argument_parser, publish, select
from harness.gpu import CUDNN, gpu_machine, host_time
from harness.page import Machine, Page, markdown_table, mean_speedup, microseconds, times
from harness.scoreboard import Score, Scoreboard, Scores, speedups
from problems.layers import Tensors
from problems.training import Step
from recurro.bench.contest import OWN, Outcome
from recurro.runtime.race import race


class EagerProblem(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int
    directions: int

    def module(self) -> Any:
        torch.manual_seed(0)
        return torch.nn.LSTM(self.inputs, self.hidden, self.layers, bidirectional=self.directions == 2)

    def step(self, layer: Any) -> Step:
        """Moves the layer to the GPU. A step gives y, and from y's gradient those of x and the parameters."""
        like, generator = next(layer.cuda().parameters()), torch.Generator("cuda").manual_seed(1)
        x, seed = (
            torch.randn(self.steps, self.batch, width, generator=generator, device="cuda").to(like)
            for width in (self.inputs, self.directions * self.hidden)
        )
        leaves = {"x": x.requires_grad_(), **dict(layer.named_parameters())}

        def step() -> Tensors:
            for leaf in leaves.values():
                leaf.grad = None
            y, _ = layer(x)
            y.backward(seed)
            return {"y": y, **{name: leaf.grad for name, leaf in leaves.items()}}

        return step


SHAPES = [
    (1, 64, 128, 128, 1, 1),
    (48, 32, 8, 64, 2, 1),
    (40, 32, 300, 256, 2, 2),
    (35, 20, 650, 650, 2, 1),
    (100, 1000, 64, 128, 1, 2),
    (365, 256, 32, 256, 1, 1),
    (500, 32, 512, 1024, 3, 2),
]
ROWS = {"x".join(map(str, shape)): EagerProblem(*shape) for shape in SHAPES}
BURST_SECONDS = 0.02


def score(problem: EagerProblem, rounds: int) -> Score:
    module = problem.module()
    steps = {OWN: problem.step(recurro.torch.replace(copy.deepcopy(module)))}
    steps[CUDNN] = problem.step(copy.deepcopy(module))
    errors = checked_errors(steps[OWN], steps[CUDNN], problem.step(module.double()), "tf32")
    return Score(Outcome(race(steps, rounds=rounds, burst=BURST_SECONDS, timer=host_time), errors, {}))


def page(machine: Machine, scores: Scores) -> Page:
    rows = [
        [row, microseconds(x.seconds()), microseconds(x.seconds(CUDNN)), times(x.speedup())]
        for row, x in scores.items()
    ]
    line = mean_speedup("LSTM, float32, eager", CUDNN, speedups(scores), is_headline=True)
    return Page("gpu-eager", machine, [line], {"rows": markdown_table(["row", OWN, CUDNN, "speed-up"], rows)})


def main() -> None:
    arguments = argument_parser(__doc__, "'1x*'").parse_args()
    machine, board = gpu_machine(), Scoreboard()
    scores = board.run(
        "steps x batch x inputs x hidden x layers x directions: microseconds for both passes",
        select(ROWS, arguments.rows),
        lambda row: score(ROWS[row], arguments.rounds),
        [CUDNN],
    )
    board.exit_if_failed()
    if arguments.page:
        publish(page(machine, scores), arguments.page)


if __name__ == "__main__":
    main()
