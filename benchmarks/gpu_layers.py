"""Races recurrent layers and networks on an NVIDIA GPU against cuDNN and torch."""

import dataclasses
from collections.abc import Callable
from functools import partial

from harness.command import argument_parser, publish, select
from harness.gpu import (
    CUDNN,
    Problem,
    enter_cudnn,
    enter_recurro,
    enter_torch,
    event_time,
    gpu_machine,
    judge,
    race_on_gpu,
)
from harness.page import Machine, Page, markdown_table, mean_speedup, times
from harness.scoreboard import Score, Scores, matching, speedups
from problems.layers import CELLS, LayerProblem
from problems.networks import BASECALLER_BATCH, Network, OtherCell
from recurro.bench.contest import OWN, Contestant, contest

TORCH, PLAIN = "torch", "plain cell"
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
            *(Network(5, 1000, batch, 384, is_basecaller=True) for batch in (256, BASECALLER_BATCH)),
        ],
        (TORCH,),
    ),
}

ROWS = {f"{suite}-{p.name}": (p, peers) for suite, (problems, peers) in SUITES.items() for p in problems}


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


def error_against_cudnn(scores: Scores) -> str:
    """A sentence on the fp16 rows that have a peer's error to compare with, if any were run."""
    errors = [score.result.errors for row, score in scores.items() if not row.startswith(("fp32", "other"))]
    if not (ratios := [row[OWN] / error for row in errors for peer, error in row.items() if peer != OWN]):
        return ""
    return f"In fp16, recurro's largest error in a row is at most {max(ratios):.2f} times cuDNN's."


def basecaller_rate(scores: Scores) -> str:
    """A sentence on the basecaller's time at its best batch, if that was run."""
    best = matching(scores, f"large-basecaller-*x{BASECALLER_BATCH}x*").values()
    rates = (score.seconds(OWN) * 1e9 / BASECALLER_BATCH for score in best)
    return "".join(f"At its best batch it takes {rate:.1f} ns for each row and step." for rate in rates)


def page(machine: Machine, scores: Scores) -> Page:
    def suite(name: str) -> Scores:
        return {row.partition("-")[2]: score for row, score in matching(scores, f"{name}-*").items()}

    def table(name: str) -> str:
        (_, peers), rows = SUITES[name], []
        for row, score in suite(name).items():
            micro = [f"{score.seconds(contestant) * 1e6:.2f}" for contestant in (OWN, *peers)]
            rows.append([row, *micro, *(times(score.speedup(peer)) for peer in peers)])
        return markdown_table(["row", OWN, *peers, *(f"against {peer}" for peer in peers)], rows)

    fp16, fp32 = (speedups(suite(name), CUDNN) for name in ("fp16", "fp32"))
    lines = [
        mean_speedup("fp16 layers", "cuDNN's best algorithm", fp16, is_headline=True),
        mean_speedup("fp32 layers", "cuDNN's best algorithm", fp32, is_headline=True),
        mean_speedup("fp16 layers", TORCH, speedups(suite("fp16"), TORCH)),
        mean_speedup("odd sizes, fp16", TORCH, speedups(suite("odd"))),
        mean_speedup("large layers and networks, fp16", TORCH, speedups(suite("large"))),
        mean_speedup("peepholes and clip, fp16", "recurro's plain LSTM", speedups(suite("other-lstm"))),
        mean_speedup("the classic GRU, fp16", "recurro's plain GRU", speedups(suite("other-gru"))),
    ]
    tables = {name: table(name) for name in ("fp16", "fp32", "odd", "large")}
    sentences = {"error": error_against_cudnn(scores), "basecaller": basecaller_rate(scores)}
    chart = {"fp16: speed-up over cuDNN": fp16, "fp32: speed-up over cuDNN": fp32}
    return Page("gpu-layers", machine, lines, {**sentences, **tables}, chart)


def main() -> None:
    arguments = argument_parser(__doc__, "'fp16-lstm-*' or '*-256x16x256'").parse_args()
    scores = race_on_gpu(
        {f"{suite}-*": peers for suite, (_, peers) in SUITES.items()},
        select(ROWS, arguments.rows),
        lambda row: score(*ROWS[row], arguments.rounds),
        cudnn_extras=["algorithm"],
    )
    if arguments.page:
        publish(page(gpu_machine(), scores), arguments.page)


if __name__ == "__main__":
    main()
