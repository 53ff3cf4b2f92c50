"""Races LSTM and GRU layers on an NVIDIA GPU against cuDNN and torch, all replayed in CUDA graphs."""

import math
from collections.abc import Callable
from functools import partial

import torch

import recurro
from cudnn_layer import ALGORITHMS, CudnnLayer
from layer_problem import CELLS, LayerProblem, Tensors
from recurro.bench.agreement import Difference, Tolerance
from recurro.bench.contest import Contestant, Outputs, contest
from recurro.bench.race import Call
from scoreboard import Score, argument_parser, run_suite, select

# (steps, batch, hidden)
SHAPES = [
    *[(256, batch, hidden) for batch in (1, 16) for hidden in (128, 256, 512, 1024)],
    *[(256, 64, hidden) for hidden in (256, 512, 1024)],
    (1000, 256, 384),
    (1000, 512, 96),
]
DTYPES = {"fp16": "float16", "fp32": "float32"}
PEERS = [*(f"cudnn {algorithm}" for algorithm in ALGORITHMS), "torch"]


def event_time(call: Call, count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


class Capture:
    """A call captured in a CUDA graph."""

    def __init__(self, forward: Callable[[], Tensors]) -> None:
        self._forward = forward  # it owns the weights and scratch that the graph points into
        forward()  # whatever is set up on first use cannot be captured
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = forward()

    def replay(self) -> None:
        self._graph.replay()

    def answer(self) -> Outputs:
        for output in self._outputs.values():
            output.fill_(math.nan)  # so that the replay is judged, and not the call before it
        self.replay()
        return self._outputs


def captured(forward: Callable[[], Tensors]) -> Contestant:
    capture = Capture(forward)
    return Contestant(capture.replay, capture.answer)


def enter_recurro(problem: LayerProblem, feeds: Tensors) -> Contestant:
    model = recurro.compile(problem.onnx_model(), device="cuda", fallback=False)
    out = {name: feeds["X"].new_empty(shape) for name, shape in problem.output_shapes.items()}

    def forward() -> Tensors:
        model.run(feeds, out=out, stream=torch.cuda.current_stream())
        return out

    return captured(forward)


def enter_cudnn(problem: LayerProblem, algorithm: str, feeds: Tensors) -> Contestant:
    return captured(CudnnLayer(problem, algorithm, feeds).forward)


def enter_torch(problem: LayerProblem, feeds: Tensors) -> Contestant:
    module = problem.module("cuda")
    return captured(lambda: problem.named(problem.call(module, *feeds.values())))


def judge(problem: LayerProblem, want: Tensors, got: Outputs) -> list[Difference]:
    """Compares on the GPU, since the largest outputs hold a hundred million values. A NaN fails."""
    return [
        Difference(
            name,
            error=(got[name] - right).abs().max().item(),
            limit=Tolerance().limit(problem.dtype, right.abs().max().item()),
        )
        for name, right in want.items()
    ]


def score(problem: LayerProblem, rounds: int) -> Score:
    feeds = problem.feeds("cuda")
    peers = {f"cudnn {name}": partial(enter_cudnn, problem, name, feeds) for name in ALGORITHMS}
    peers["torch"] = partial(enter_torch, problem, feeds)
    check = partial(judge, problem, problem.expected(feeds))
    result = contest(enter_recurro(problem, feeds), peers, check, rounds=rounds, timer=event_time)
    return Score(result, steps=problem.steps)


def main() -> None:
    arguments = argument_parser(__doc__, "'fp16-lstm-*' or '*-256x16x256'").parse_args()
    problems = {
        f"{precision}-{problem.name}": problem
        for precision, dtype in DTYPES.items()
        for problem in (LayerProblem(cell, *shape, dtype) for cell in CELLS for shape in SHAPES)
    }
    rows = select(problems, arguments.rows)
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs an NVIDIA GPU and a CUDA build of torch")
    torch.backends.cudnn.allow_tf32 = False  # on by default, and it would not be fp32
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        passed = [
            run_suite(
                f"{precision} {cell.upper()}, steps x batch x hidden: microseconds a step",
                [row for row in rows if row.startswith(f"{precision}-{cell}-")],
                lambda row: score(problems[row], arguments.rounds),
                PEERS,
                extras=(),
            )
            for precision in DTYPES
            for cell in CELLS
        ]
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
