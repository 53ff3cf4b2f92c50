"""Races forward and backward passes on an NVIDIA GPU against torch's cuDNN call, and against looped cells."""

import gc
import math
import statistics
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from harness.gpu import Capture, event_time
from harness.page import write_part
from harness.scoreboard import Score, argument_parser, markdown_table, run_suite, select
from problems.layers import Tensors
from problems.training import EXAMPLES, LAYERS, Step, TrainingProblem
from recurro.bench.contest import OWN, Outcome, WrongAnswerError
from recurro.runtime.race import race

CUDNN, LOOP, PLAIN = "cuDNN", "loop", "recurro's LSTM"
# (steps, batch, hidden)
SHAPES = [(256, 16, 128), (256, 16, 512), (256, 64, 256), (256, 64, 1024), (1000, 256, 384), (1000, 512, 96)]
#: For each prefix of a row's name: the cells, the dtype and the peer.
SUITES = {
    "fp16": (list(LAYERS), "float16", CUDNN),
    "bf16": (list(LAYERS), "bfloat16", CUDNN),
    "cell": (list(EXAMPLES), "bfloat16", LOOP),
    "own": (["peephole"], "bfloat16", PLAIN),
}
ROWS = {
    f"{suite}-{problem.name}": (problem, peer)
    for suite, (cells, dtype, peer) in SUITES.items()
    for problem in (TrainingProblem(cell, *shape, dtype) for cell in cells for shape in SHAPES)
}
#: Of an error's norm, as a share of the right tensor's. Twice torch's passes too, as at a ReLU's kink.
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
#: A layer-norm LSTM is chaotic: over hundreds of steps no two programs agree on it.
CHECKED_STEPS = 16
RUNS, LOOP_ROUNDS = 20, 3

Scores = dict[str, Score]

_SUMMARY = [
    ("LSTM and GRU against cuDNN, fp16 and bf16", "??16-*"),
    ("the same, fp16", "fp16-*"),
    ("the same, bf16", "bf16-*"),
    ("the five example cells against their loops, bf16", "cell-*"),
    ("the peephole cell against recurro's LSTM, bf16", "own-*"),
]
_INTRODUCTION = """\
## Training on the GPU

    python benchmarks/gpu_training.py --page docs/performance.md

{machine}.
A call is the forward pass and the gradients of the input, the states and the parameters, through
[`recurro.torch`](training.md). Every contestant is replayed in a CUDA graph and timed with events. cuDNN is
called by `torch.nn`, and a loop is the same cell called for each step, under autograd. A shape is steps x
batch x hidden size. Times are microseconds a step, and means are geometric.

Each row is first checked against float32, an example cell on its first {steps} steps. It must then give the
same bits on {runs} runs. Memory is the most that torch's allocator holds in a call, as a share of cuDNN's."""


def score(problem: TrainingProblem, peer: str, rounds: int) -> Score:
    errors = _checked(problem if peer == CUDNN else replace(problem, steps=CHECKED_STEPS))
    steps = {
        OWN: problem.own(),
        peer: replace(problem, cell="lstm").own() if peer == PLAIN else problem.peer(),
    }
    extras = {"memory": f"{_peak(steps[OWN]) / _peak(steps[peer]):.2f}"} if peer == CUDNN else {}
    captures = {name: Capture(step) for name, step in steps.items()}
    first = [_bits(x).clone() for x in captures[OWN].answer().values()]
    for _ in range(RUNS):
        if not all(map(torch.equal, first, map(_bits, captures[OWN].answer().values()))):
            raise WrongAnswerError("two runs gave different bits")
    calls = {name: capture.replay for name, capture in captures.items()}
    times = race(calls, rounds=min(rounds, LOOP_ROUNDS) if peer == LOOP else rounds, timer=event_time)
    return Score(Outcome(times, errors, {}), extras, problem.steps)


def _checked(problem: TrainingProblem) -> dict[str, float]:
    want = problem.peer("float32")()
    own, peer = (_error(step(), want) for step in (problem.own(), problem.peer()))
    if not own <= max(TOLERANCES[problem.dtype], 2 * peer):
        raise WrongAnswerError(f"its error is {own:.1e}, where torch's is {peer:.1e}")
    return {OWN: own, "torch": peer}


def _error(got: Tensors, want: Tensors) -> float:
    errors = (((got[name] - right).norm() / right.norm()).item() for name, right in want.items())
    return float(max(math.inf if math.isnan(error) else error for error in errors))


def _bits(tensor: Any) -> Any:
    return tensor.view(torch.int16)


def _peak(step: Step) -> int:
    gc.collect()  # or an earlier row's tensors may be freed during the step
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return int(torch.cuda.max_memory_allocated() - before)


def write_page(page: Path, machine: str, scores: Scores) -> None:
    def matching(pattern: str) -> list[Score]:
        return [score for row, score in scores.items() if fnmatchcase(row, pattern)]

    def spread(figures: list[float]) -> list[str]:
        return [f"{summary(figures):.2f}x" for summary in (statistics.geometric_mean, min, max)]

    summary = [[title, *spread([x.result.speedup or 0 for x in matching(rows)])] for title, rows in _SUMMARY]
    memory = [float(x.extras["memory"]) for x in matching(_SUMMARY[0][1])]
    layers = [
        [name, *(text for suite in ("fp16", "bf16") for text in _figures(scores[f"{suite}-{name}"]))]
        for name in (row.removeprefix("fp16-") for row in ROWS if row.startswith("fp16-"))
    ]
    shapes = ["x".join(map(str, shape)) for shape in SHAPES]
    cells = [
        [shape, *("{} ({})".format(*_figures(scores[f"cell-{cell}-{shape}"])) for cell in EXAMPLES)]
        for shape in shapes
    ]
    parts = [
        _INTRODUCTION.format(machine=machine, steps=CHECKED_STEPS, runs=RUNS),
        markdown_table(["", "mean", "lowest", "highest"], [*summary, ["peak memory", *spread(memory)]]),
        markdown_table(["row", "fp16", "speed-up", "memory", "bf16", "speed-up", "memory"], layers),
        "The example cells, each with its speed-up over the loop:",
        markdown_table(["shape", *EXAMPLES], cells),
    ]
    write_part(page, "gpu-training", parts)


def _figures(score: Score) -> list[str]:
    microseconds = score.result.race.median(OWN) / score.steps * 1e6
    return [f"{microseconds:.2f}", f"{score.result.speedup:.1f}x", *score.extras.values()]


def machine_name() -> str:
    return (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )


def main() -> None:
    parser = argument_parser(__doc__, "'fp16-lstm-*' or 'cell-*-256x16x128'")
    parser.add_argument("--page", type=Path, help="write the results of all rows into this Markdown page")
    arguments = parser.parse_args()
    chosen = select(ROWS, arguments.rows)
    if arguments.page and len(chosen) < len(ROWS):
        parser.error("--page needs all the rows")
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs an NVIDIA GPU and a CUDA build of torch")
    torch.backends.cudnn.allow_tf32 = False  # on by default, and the right answers are computed in float32
    print(machine_name())
    scores: Scores = {}

    def scored(row: str) -> Score:
        scores[row] = score(*ROWS[row], arguments.rounds)
        return scores[row]

    with torch.cuda.stream(torch.cuda.Stream()):
        passed = [
            run_suite(
                f"{suite}, steps x batch x hidden: microseconds a step, forward and backward",
                [row for row in chosen if row.startswith(f"{suite}-")],
                scored,
                [peer],
                extras=["memory"] * (peer == CUDNN),
            )
            for suite, (_, _, peer) in SUITES.items()
        ]
    if not all(passed):
        raise SystemExit(1)
    if arguments.page:
        write_page(arguments.page, machine_name(), scores)


if __name__ == "__main__":
    main()
