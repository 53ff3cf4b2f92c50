"""Traces a whole module, with its weights, for export: for any length and batch, or as one frame."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental import _config as shape_settings

from recurro.errors import ModelError, UnsupportedError
from recurro.frontends.torch.applying import ForwardOnly, intercepted
from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.exported import taken_back
from recurro.frontends.torch.layers import recorder_for
from recurro.frontends.torch.nests import replacing, tensors_in
from recurro.frontends.torch.parametrizations import parametrized
from recurro.frontends.torch.recorder import Recorder, StateListener
from recurro.frontends.torch.sketch import Size, dtype_of, is_fixed
from recurro.ir.graph import Value
from recurro.ir.source import Source, TensorInfo


@dataclass(frozen=True)
class Traced:
    """`pairs` has a frame's states, from output to input. `time` has each argument's time axis."""

    source: Source
    time: tuple[int | None, ...] = ()
    pairs: dict[str, str] = field(default_factory=dict)


def trace_module(
    module: torch.nn.Module, args: Sequence[Any], doubled: Collection[tuple[int, int]] = ()
) -> Traced:
    """Every size that the module does not fix is free. That of the first recurrence's steps is "T".

    A size of 1 is fixed, unless it is among the `doubled`, which are pairs of a tensor's number and an axis.
    """
    recorder, lengths = recorder_for(module, exports=True), _Lengths()
    recorder.states = lengths
    examples = (
        [2 if (n, axis) in doubled else size for axis, size in enumerate(x.shape)]
        for n, x in enumerate(tensors_in(args))
    )
    # The model must serve a length and a batch of 1 too.
    with shape_settings.patch(backed_size_oblivious=True):
        shapes = [[recorder.symbol(n, may_be_one=True) if n > 1 else n for n in shape] for shape in examples]
        given, results = _run(recorder, module, args, shapes)
    free = dict.fromkeys(str(n) for shape in [lengths.steps[:1], *shapes] for n in shape if not is_fixed(n))
    labels = itertools.chain(
        "TB"[not lengths.steps or is_fixed(lengths.steps[0]) :], (f"N{n}" for n in itertools.count())
    )
    names = dict(zip(free, labels, strict=False))
    steps = {str(n) for n in lengths.steps if not is_fixed(n)}
    time = [next((axis for axis, n in enumerate(shape) if str(n) in steps), None) for shape in shapes]
    return Traced(_source(recorder, given, _named("y", results), names), tuple(time))


def trace_frame(module: torch.nn.Module, args: Sequence[Any], time: Sequence[int | None]) -> Traced:
    """One step along the `time` axes. Its states are inputs and outputs, and start at zero."""
    recorder = recorder_for(module, exports=True)
    frame = recorder.states = _Frame(weakref.proxy(recorder))
    tensors = zip(tensors_in(args), time, strict=True)
    shapes = [[1 if axis == along else n for axis, n in enumerate(x.shape)] for x, along in tensors]
    given, results = _run(recorder, module, args, shapes)
    states = {f"{name}_next": last for name, last in frame.pairs}
    carried = {recorder.term(x).value for x in states.values()}
    # A cell often returns its state as y_t, but that has a time axis by now.
    outputs = _named("y", [y for y in results if recorder.term(y).value not in carried]) | states
    source = _source(recorder, [*given, *frame.inputs], outputs, {})
    return Traced(source, tuple(time), {f"{name}_next": name for name, _ in frame.pairs})


def _run(
    recorder: Recorder, module: torch.nn.Module, args: Sequence[Any], shapes: Sequence[Sequence[Size]]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    bound = inspect.signature(module.forward).bind(*args).arguments
    named = [each for name, given in bound.items() for each in _named(name, tensors_in(given)).items()]
    given = [recorder.input(name, shape, x.dtype) for (name, x), shape in zip(named, shapes, strict=True)]
    try:
        with parametrized(module), intercepted(ForwardOnly()), taken_back():
            results = tensors_in(recorder.run(lambda: module(*replacing(args, given))))
    except Interrupted as interruption:
        raise UnsupportedError(f"cannot export {interruption}") from None
    if not results:
        raise ModelError("the module returns no tensor")
    return given, results


def _named(name: str, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {f"{name}_{n}" if n else name: x for n, x in enumerate(tensors)}


def _source(
    recorder: Recorder, inputs: list[torch.Tensor], outputs: dict[str, torch.Tensor], names: dict[str, str]
) -> Source:
    def described(name: str, x: torch.Tensor) -> TensorInfo:
        if x.is_complex():
            raise UnsupportedError(f"cannot export {name!r}, which is complex; use torch.view_as_real")
        shape = tuple(int(n) if is_fixed(n) else names.get(str(n)) for n in x.shape)
        return TensorInfo(name, dtype_of(x.dtype).numpy, shape)

    graph = recorder.sketch.finish([recorder.term(y).to(dtype_of(y.dtype)) for y in outputs.values()])
    taken = [value.name for value in graph.inputs]
    return Source(
        graph,
        tuple(map(described, taken, inputs)),
        tuple(described(f"{name}_out" if name in taken else name, y) for name, y in outputs.items()),
    )


class _Lengths(StateListener):
    def __init__(self) -> None:
        self.steps: list[Size] = []

    def begin(self, first: list[torch.Tensor], steps: Size, looks_ahead: bool) -> list[torch.Tensor]:
        self.steps.append(steps)
        return first


class _Frame(StateListener):
    """Where a state starts at anything but zero, one more state says whether a frame has been seen."""

    def __init__(self, recorder: Recorder) -> None:
        self.inputs: list[torch.Tensor] = []
        self.pairs: list[tuple[str, torch.Tensor]] = []
        self._recorder = recorder
        self._open: list[tuple[str, torch.dtype]] = []
        self._taken: set[Value] = set()
        self._started: torch.Tensor | None = None

    def begin(self, first: list[torch.Tensor], steps: Size, looks_ahead: bool) -> list[torch.Tensor]:
        with self._recorder.labelled("a recurrence as one frame"):
            if looks_ahead:
                raise UnsupportedError("it runs in reverse or takes lengths, and so needs the whole sequence")
            if steps != 1:
                raise UnsupportedError(f"it takes {steps} steps for one step of the input")
        return list(map(self._state, first))

    def end(self, last: list[torch.Tensor]) -> None:
        self.pairs += [(name, x.to(dtype)) for (name, dtype), x in zip(self._open, last, strict=True)]
        self._open = []

    def _state(self, first: torch.Tensor) -> torch.Tensor:
        term = self._recorder.term(first)
        if term.value in self._recorder.sketch.inputs and term.value not in self._taken:
            self._taken.add(term.value)
            self._open.append((term.value.name, first.dtype))
            return first
        name, state = self._input("state", first.shape, first.dtype)
        self._open.append((name, first.dtype))
        if term.is_zero:
            return state
        if self._started is None:
            name, self._started = self._input("started", (1,), torch.float32)
            self.pairs.append((name, torch.ones(1, dtype=torch.float32)))
        return torch.where(self._started[0] > 0, state, first)

    def _input(self, stem: str, shape: Sequence[Size], dtype: torch.dtype) -> tuple[str, torch.Tensor]:
        taken = {value.name for value in self._recorder.sketch.inputs}
        name = next(x for n in itertools.count() if (x := f"{stem}_{n}") not in taken)
        self.inputs.append(self._recorder.input(name, shape, dtype))
        return name, self.inputs[-1]
