"""recurro, cuDNN and torch as contestants on an NVIDIA GPU, each replayed in a CUDA graph."""

import contextlib
import math
from collections.abc import Callable

import torch

import recurro
from harness.cudnn import ALGORITHMS, CudnnError, CudnnLayer
from problems.layers import LayerProblem, Tensors
from problems.networks import Network
from recurro.bench.agreement import Difference, Tolerance
from recurro.bench.contest import Contestant, Outputs
from recurro.runtime.race import Call, race

Problem = LayerProblem | Network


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


def enter_recurro(problem: Problem, feeds: Tensors) -> Contestant:
    return enter_model(recurro.compile(problem.onnx_model(), device="cuda", fallback=False), problem, feeds)


def enter_model(model: recurro.Model, problem: Problem, feeds: Tensors) -> Contestant:
    out = {name: feeds["X"].new_empty(shape) for name, shape in problem.output_shapes.items()}

    def forward() -> Tensors:
        model.run(feeds, out=out, stream=torch.cuda.current_stream())
        return out

    return captured(forward)


def enter_cudnn(problem: LayerProblem, feeds: Tensors) -> tuple[str, Contestant]:
    """The quickest of the algorithms that take the problem. Some are too slow to race."""
    entered = {}
    for algorithm in ALGORITHMS:
        with contextlib.suppress(CudnnError):
            entered[algorithm] = captured(CudnnLayer(problem, algorithm, feeds).forward)
    first = {name: event_time(x.call, 1) for name, x in entered.items()}
    close = {name: entered[name].call for name in entered if first[name] < 3 * min(first.values())}
    best = race(close, rounds=3, timer=event_time).fastest(close) if len(close) > 1 else next(iter(close))
    assert best is not None
    return best, entered[best]


def enter_torch(problem: Problem, feeds: Tensors) -> Contestant:
    module = problem.module("cuda")
    return captured(lambda: problem.named(problem.call(module, *feeds.values())))


def judge(problem: Problem, want: Tensors, got: Outputs) -> list[Difference]:
    """Compares on the GPU, since the largest outputs hold a hundred million values. A NaN fails."""
    return [
        Difference(
            name,
            error=(got[name] - right).abs().max().item(),
            limit=Tolerance().limit(problem.dtype, right.abs().max().item()),
        )
        for name, right in want.items()
    ]
