"""Runs a draw's ONNX file: in ONNX Runtime, and through each of recurro's interfaces that takes one."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import recurro
from draws.onnx_file import state_names
from draws.problem import Entrant, Problem, State, as_tensor, inferred, joined


def enter_session(problem: Problem, path: Path, runtime: Any = recurro) -> Entrant:
    """`runtime` is the module onnxruntime, or recurro in its place."""
    options = runtime.SessionOptions()
    options.intra_op_num_threads = problem.draw.threads
    run = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"]).run
    return _enter_feeds(problem, lambda feeds: run(None, feeds))


def enter_model(problem: Problem, path: Path) -> Entrant:
    run = _model(problem, path).run
    return _enter_feeds(problem, lambda feeds: run(feeds).values())


def enter_stream(problem: Problem, path: Path) -> Entrant:
    first = dict(zip(state_names(problem), (x.numpy() for x in problem.state), strict=True))
    stream = _model(problem, path).stream(_pairs(problem), initial=first)
    if problem.draw.use == "whole":
        frames = {"x": problem.native(torch.stack(problem.xs))}
        return Entrant(lambda: stream.push_many(frames), lambda got: [as_tensor(got["y"])[:, 0]])
    feeds = [{"x": problem.native(x)} for x in problem.xs]
    return Entrant(lambda: [stream.push(frame)["y"] for frame in feeds], lambda ys: [joined(ys)])


def enter_pool(problem: Problem, path: Path) -> Entrant:
    """Each row of the batch is a stream. The peer runs them as one batch."""
    batch, states = problem.draw.batch, dict(zip(state_names(problem), problem.state, strict=True))
    pool = _model(problem, path).pool(batch, _pairs(problem))
    ids = [pool.open({name: x[:, [n]].numpy() for name, x in states.items()}) for n in range(batch)]
    feeds = [{"x": problem.native(x.reshape(batch, 1, 1, -1))} for x in problem.xs]
    return Entrant(
        lambda: [pool.push(ids, frames)["y"] for frames in feeds],
        lambda ys: [joined(ys).reshape(len(ys), batch, -1)],
    )


def enter_graph(problem: Problem, path: Path) -> Entrant:
    draw, graph = problem.draw, recurro.Graph(io_dtype=problem.draw.dtype)
    steps = "T" if draw.use == "varied" else len(problem.xs[0])
    inputs = {"x": graph.tensor(1, (steps, draw.batch, draw.inputs))}
    for name, x in zip(state_names(problem), problem.state, strict=True):
        inputs[name] = graph.tensor(len(inputs) + 1, tuple(x.shape))
    if fixed := _fixed(problem):
        inputs["lengths"] = graph.tensor(len(inputs) + 1, (draw.batch,), dtype="int32")
    for uid, output in enumerate(graph.call(path, inputs).values(), len(inputs) + 1):
        graph.output(output, uid)
    execute = graph.build(
        draw.device, knobs={"threads": draw.threads} if draw.device == "cpu" and draw.threads else None
    ).execute

    calls, ys = [], []
    state = first = [problem.native(x) for x in problem.state]
    for x in problem.xs:
        given = [problem.native(x), *(first if draw.use == "varied" else state), *fixed.values()]
        ys.append(problem.native(x.new_empty(*x.shape[:2], draw.directions * draw.hidden)))
        state = [problem.native(torch.empty_like(x)) for x in problem.state]
        calls.append(dict(enumerate([*given, ys[-1], *state], 1)))

    def run() -> tuple[list[Any], State]:
        for buffers in calls:
            execute(buffers)
        return ys, state

    return Entrant(run, inferred)


def _model(problem: Problem, path: Path) -> recurro.Model:
    return recurro.compile(path, device=problem.draw.device, threads=problem.draw.threads or None)


def _pairs(problem: Problem) -> dict[str, str]:
    return {f"next_{name}": name for name in state_names(problem)}


def _fixed(problem: Problem) -> dict[str, Any]:
    return {} if problem.lengths is None else {"lengths": problem.native(problem.lengths.int())}


def _enter_feeds(problem: Problem, run: Callable[[dict[str, Any]], Iterable[Any]]) -> Entrant:
    names, feeds = state_names(problem), _fixed(problem)

    def layer(x: Any, state: State) -> tuple[Any, State]:
        feeds.update(zip(names, state), x=x)  # noqa: B905 - a keyword would slow the smallest calls
        y, *state = run(feeds)
        return y, state

    xs, first = ([problem.native(x) for x in tensors] for tensors in (problem.xs, problem.state))
    return Entrant(problem.looped(layer, xs, first), inferred)
