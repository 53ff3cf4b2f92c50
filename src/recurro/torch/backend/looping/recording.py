"""Records a loop as a source graph, which serves any number of steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from recurro.frontends.torch.applying import FunctionModes, intercepted
from recurro.frontends.torch.layers import recorder_for
from recurro.frontends.torch.scans import CellLoop, record_loop
from recurro.frontends.torch.sketch import Size, digest, is_fixed
from recurro.frontends.torch.sources import pinned_symbols, recorded_source
from recurro.torch.backend.looping.body import Refusal, reason_of
from recurro.torch.running.boundary import Boundary, keyed_source
from recurro.torch.running.programs import OWN_OUTPUTS, LayerProgram, program_for
from recurro.torch.running.sources import RELEASE

#: The name of the symbol that counts the steps.
STEPS = "T"
#: The length that a loop is recorded for, so that its source is the same for any.
_RECORDED_STEPS = 5


class Input(NamedTuple):
    """A tensor that a loop takes, or without a dtype an int, whose one size is its value.

    Each size has a name if it may change. Equal names mean equal sizes.
    """

    names: tuple[Hashable | None, ...]
    dtype: torch.dtype | None


class RecordedLoop(NamedTuple):
    program: LayerProgram
    boundary: Boundary
    #: The sizes that must be as they were, each with its input's position and its axis.
    pinned: tuple[tuple[int, int, int], ...]


Run = Callable[[Sequence[Any], Callable[[CellLoop], Any]], list[torch.Tensor]]


def record(run: Run, inputs: Sequence[Input], shapes: Sequence[Sequence[int]]) -> RecordedLoop:
    """`run` takes the inputs, and the function that runs a `CellLoop`. It raises a `Refusal` if it cannot."""
    try:
        return _recording(run, inputs, shapes, is_free=True)
    except Refusal:
        if {name for x in inputs for name in x.names} <= {None, STEPS}:
            raise
    # Some of torch's ops take only fixed sizes.
    return _recording(run, inputs, shapes, is_free=False)


def _recording(
    run: Run, inputs: Sequence[Input], shapes: Sequence[Sequence[int]], *, is_free: bool
) -> RecordedLoop:
    recorder, symbols = recorder_for(None), dict[Hashable, Size]()
    symbols[STEPS] = recorder.symbol(_RECORDED_STEPS)
    places = [
        (n, axis, name) for n, x in enumerate(inputs) for axis, name in enumerate(x.names) if name is not None
    ]
    for n, axis, name in places:
        # A source finds its sizes in the shapes of its inputs.
        if is_free and name not in symbols and inputs[n].dtype is not None and shapes[n][axis] > 1:
            symbols[name] = recorder.symbol(shapes[n][axis])
    given: list[Any] = []
    try:
        for n, (x, shape) in enumerate(zip(inputs, shapes, strict=True)):
            sizes = [symbols.get(name, size) for name, size in zip(x.names, shape, strict=True)]
            given.append(sizes[0] if x.dtype is None else recorder.input(f"input_{n}", sizes, x.dtype))
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        contents = [recorder.memory.stored(x) for x in tensors]
        with intercepted(FunctionModes()):
            results = recorder.run(lambda: run(given, functools.partial(record_loop, recorder)))
        if recorder.held or any(
            recorder.memory.stored(x) is not y for x, y in zip(tensors, contents, strict=True)
        ):
            raise Refusal("an op in it uses a tensor in a way that the graph does not show")
        named = {f"N{n}" if n else STEPS: size for n, size in enumerate(symbols.values())}
        source = replace(recorded_source(recorder, tensors, results, named), metadata={OWN_OUTPUTS: "1"})
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(reason_of(error)) from error
    fixed = pinned_symbols(recorder, symbols.values())
    free = {name for name, size in symbols.items() if not is_fixed(size) and size.node.expr not in fixed}
    return RecordedLoop(
        program_for(f"{digest(source)} loop {RELEASE}", lambda _: keyed_source(source)),
        Boundary.of(source, [x.dtype for x in tensors], [y.dtype for y in results]),
        tuple((n, axis, shapes[n][axis]) for n, axis, name in places if name not in free and name != STEPS),
    )
