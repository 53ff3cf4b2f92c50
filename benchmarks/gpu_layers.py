"""Races recurrent layers and networks on an NVIDIA GPU against cuDNN and torch."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from gpu_page import CUDNN, PLAIN, TORCH, Scores, write_page
from harness.gpu import Problem, enter_cudnn, enter_recurro, enter_torch, event_time, judge
from harness.scoreboard import Score, argument_parser, run_suite, select
from problems.layers import CELLS, LayerProblem
from problems.networks import Network, OtherCell
from recurro.bench.contest import Contestant, contest

# (steps, batch, hidden)
SHAPES = [
    *[(256, batch, hidden) for batch in (1, 16) for hidden in (128, 256, 512, 1024)],
    *[(256, 64, hidden) for hidden in (256, 512, 1024)],
    (1000, 256, 384),
    (1000, 512, 96),
]
ODD_SHAPES = [(256, batch, hidden) for batch in (3, 20) for hidden in (100, 333, 650)]
#: For each prefix of a row's name, the problems and their peers.
SUITES: dict[str, tuple[list[Problem], tuple[str, ...]]] = {
    "fp16": ([LayerProblem(c, *shape, "float16") for c in CELLS for shape in SHAPES], (CUDNN, TORCH)),
    "fp32": ([LayerProblem(c, *shape, "float32") for c in CELLS for shape in SHAPES], (CUDNN, TORCH)),
    "other": ([OtherCell(c, *shape, "float16") for c in CELLS for shape in SHAPES], (PLAIN,)),
    "odd": ([LayerProblem(c, *shape, "float16") for c in CELLS for shape in ODD_SHAPES], (TORCH,)),
    "large": (
        [
            LayerProblem("lstm", 1024, 16, 768, "float16"),
            LayerProblem("lstm", 64, 256, 2048, "float16"),
            Network(3, 1000, 16, 256),
            Network(5, 1000, 256, 384, is_basecaller=True),
        ],
        (TORCH,),
    ),
}


def score(problem: Problem, peers: tuple[str, ...], rounds: int) -> Score:
    feeds, extras = problem.feeds("cuda"), {}
    want = problem.expected(feeds)
    entries: dict[str, Callable[[], Contestant]] = {}
    if CUDNN in peers:
        assert isinstance(problem, LayerProblem)
        extras["algorithm"], cudnn = enter_cudnn(problem, feeds)
        entries[CUDNN] = lambda: cudnn
    if TORCH in peers:
        entries[TORCH] = partial(enter_torch, problem, feeds)
    if PLAIN in peers:
        # It computes something else, which the fp16 suite checks. Only its time is wanted here.
        plain = enter_recurro(LayerProblem(*dataclasses.astuple(problem)), feeds)
        entries[PLAIN] = lambda: Contestant(plain.call, lambda: want)
    own, check = enter_recurro(problem, feeds), partial(judge, problem, want)
    return Score(contest(own, entries, check, rounds=rounds, timer=event_time), extras, problem.steps)


def main() -> None:
    parser = argument_parser(__doc__, "'fp16-lstm-*' or '*-256x16x256'")
    parser.add_argument("--page", type=Path, help="write the results of all rows into this Markdown page")
    arguments = parser.parse_args()
    rows = {f"{suite}-{p.name}": (p, peers) for suite, (problems, peers) in SUITES.items() for p in problems}
    chosen = select(rows, arguments.rows)
    if arguments.page and len(chosen) < len(rows):
        parser.error("--page needs all the rows")
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs an NVIDIA GPU and a CUDA build of torch")
    torch.backends.cudnn.allow_tf32 = False  # on by default, and it would not be fp32
    machine = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    print(machine)
    scores: Scores = {}

    def scored(row: str) -> Score:
        scores[row] = score(*rows[row], arguments.rounds)
        return scores[row]

    with torch.cuda.stream(torch.cuda.Stream()):
        passed = [
            run_suite(
                f"{suite}, steps x batch x hidden: microseconds a step",
                [row for row in chosen if row.startswith(f"{suite}-")],
                scored,
                peers,
                extras=["algorithm"] * (CUDNN in peers),
            )
            for suite, (_, peers) in SUITES.items()
        ]
    if not all(passed):
        raise SystemExit(1)
    if arguments.page:
        write_page(arguments.page, machine, scores)


if __name__ == "__main__":
    main()
