"""Enters recurro, cuDNN and torch in a race on an NVIDIA GPU, where each is replayed in a CUDA graph."""

import contextlib
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

import recurro
from harness.cudnn import ALGORITHMS, CudnnError, CudnnLayer
from harness.page import Machine
from harness.scoreboard import Score, Scoreboard, Scores
from problems.layers import LayerProblem, Tensors
from problems.networks import Network
from recurro.bench.agreement import Difference, Tolerance
from recurro.bench.contest import Contestant, Outputs
from recurro.runtime.race import Call, race, wall_time

Problem = LayerProblem | Network

CUDNN = "cuDNN"


def gpu_machine() -> Machine:
    """Describes the GPU in use, or exits if there is none."""
    if not torch.cuda.is_available():
        raise SystemExit("this suite needs an NVIDIA GPU and a CUDA build of torch")
    software = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return Machine(torch.cuda.get_device_name(), software)


def race_on_gpu(
    tables: Mapping[str, Sequence[str]],
    rows: Sequence[str],
    score: Callable[[str], Score],
    cudnn_extras: Sequence[str] = (),
) -> Scores:
    """Scores `rows`, and prints a table for each pattern in `tables`, which also gives that table's peers.

    A table that has cuDNN as a peer gets the columns `cudnn_extras` too. Exits if recurro failed a row.
    """
    machine, board, scores = gpu_machine(), Scoreboard(), Scores()
    print(f"{machine.hardware}, {machine.software}")
    torch.backends.cudnn.allow_tf32 = False  # It is on by default, and is less exact than float32.
    with torch.cuda.stream(torch.cuda.Stream()):
        for pattern, peers in tables.items():
            title = f"Rows {pattern}, steps x batch x hidden: microseconds a step"
            chosen = [row for row in rows if fnmatchcase(row, pattern)]
            scores |= board.run(title, chosen, score, peers, cudnn_extras if CUDNN in peers else ())
    board.exit_if_failed()
    return scores


def event_time(call: Call, count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def host_time(call: Call, count: int) -> float:
    """The seconds by the host's clock until the GPU has done the calls, as an eager user waits for them."""
    torch.cuda.synchronize()
    return wall_time(call, count) + wall_time(torch.cuda.synchronize, 1)


def peak_memory(step: Callable[[], Tensors]) -> int:
    """The most bytes that torch's allocator holds during a call, beyond those that it held before."""
    gc.collect()  # or an earlier row's tensors may be freed during the step
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return int(torch.cuda.max_memory_allocated() - before)


def relative_errors(got: Tensors, want: Tensors) -> dict[str, float]:
    """The norm of each tensor's error, as a share of the right one's norm. A NaN makes it infinite."""
    errors = {name: ((got[name] - x).norm() / x.norm().clamp(1e-30)).item() for name, x in want.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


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
