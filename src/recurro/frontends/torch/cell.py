"""Traces a script of a cell into the source of a whole layer, whose parameters are inputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch

from recurro.errors import ModelError
from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.effects.watcher import Effects
from recurro.frontends.torch.free_numbers import freed, reading
from recurro.frontends.torch.layers import recorder_for
from recurro.frontends.torch.leftovers import Extra
from recurro.frontends.torch.nests import Nest, flatten, tensors_in
from recurro.frontends.torch.recorder import Recorder
from recurro.frontends.torch.rehearsal import Rehearsal
from recurro.frontends.torch.scans import CellLoop, record_loop
from recurro.frontends.torch.script import Script
from recurro.frontends.torch.sketch import Size, digest, hint_of, is_fixed
from recurro.frontends.torch.sources import Dims, declared, pinned_symbols, recorded_source
from recurro.ir.source import Source

#: Pairs of the number of a tensor and one of its axes.
Axes: TypeAlias = frozenset[tuple[int, int]]
_ARGUMENTS = ("x", "state", "static", "lengths")
#: The length that a trace is made for. It holds for every other too.
_STEPS = 5


class Arguments(NamedTuple):
    """A call of a layer. `counts` has the numbers of tensors in x, state, static and lengths, and the
    `shapes` of those in x leave out the length."""

    counts: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    reverse: bool
    batch_first: bool
    default_dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Trace:
    """It serves the calls whose tensors have the `shapes`, in which a free size but "T" is at least 2, and in
    which the cell follows `script`. That has the symbolic sizes `symbols`, where `arguments` has numbers.

    The source's inputs are the call's tensors, then those at `places` among the operands of a rehearsal.
    Its outputs are the tensors of `results`, which is (y, state), and then has the last value of each of
    the `extras`.
    """

    source: Source
    identity: str
    arguments: Arguments
    shapes: tuple[Dims, ...]
    script: Script
    symbols: tuple[tuple[Size, ...], ...]
    #: Those of the tensors that the script starts from. A state may have had others in the first step.
    step_dtypes: tuple[torch.dtype, ...]
    places: tuple[int, ...]
    results: Nest
    #: Those that the source's inputs and its outputs have in torch.
    input_dtypes: tuple[torch.dtype, ...]
    output_dtypes: tuple[torch.dtype, ...]
    extras: tuple[Extra, ...]

    def script_for(self, arguments: Arguments) -> Script:
        pairs = zip(itertools.chain(*self.symbols), itertools.chain(*arguments.shapes), strict=True)
        return self.script.sized({size.node.expr: n for size, n in pairs if not is_fixed(size)})


def trace_cell(
    rehearsal: Rehearsal, is_pure: bool, arguments: Arguments, varying: Axes, extras: tuple[Extra, ...]
) -> Trace:
    """The length and the batch are free, and so are the `varying` axes and those of a memory, as far as the
    cell allows.

    A script has numbers where the cell passed on a size. So a cell that `is_pure` runs again to see symbols.
    """
    choices = dict.fromkeys([varying | _memory_axes(arguments), varying])
    for free, runs_again in itertools.product(choices, (True, False) if is_pure else (False,)):
        # Some of torch's ops take only fixed sizes, and with those its messages are plainer too.
        with contextlib.suppress(Exception, Interrupted):
            trace = _trace(rehearsal, runs_again, arguments, free, extras)
            if trace.script_for(arguments).says_the_same_as(rehearsal.script):
                return trace
    return _trace(rehearsal, False, arguments, None, extras)


def _memory_axes(arguments: Arguments) -> Axes:
    """The axes of each static tensor that has a part for each row, but for the batch's own."""
    first, batch = sum(arguments.counts[:2]), arguments.shapes[0][0]
    static = enumerate(arguments.shapes[first : first + arguments.counts[2]], first)
    return frozenset(
        (n, axis)
        for n, shape in static
        if batch in shape[:2]
        for axis in range(len(shape))
        if axis != shape.index(batch)
    )


def _trace(
    rehearsal: Rehearsal, runs_again: bool, arguments: Arguments, free: Axes | None, extras: tuple[Extra, ...]
) -> Trace:
    step, counts = rehearsal.step, arguments.counts
    recorder = recorder_for(step.cell)
    names = [f"{name}_{n}" for name, many in zip(_ARGUMENTS, counts, strict=True) for n in range(many)]
    sizes = _Sizes(recorder, arguments, free)
    given = [recorder.input(*each) for each in zip(names, sizes.shapes, arguments.dtypes, strict=True)]
    script, held, numbers = rehearsal.script, rehearsal.held, rehearsal.operands[len(rehearsal.held) :]
    if free is not None:
        rehearsal = _with_symbols(rehearsal, runs_again, sizes, recorder)
        script, held = freed(rehearsal.script, script.free), rehearsal.held
    traced = recorder.run(lambda: reading(script, recorder.twin(*numbers))) if numbers else script
    remaining = iter(given)
    x, state, static, lengths = (list(itertools.islice(remaining, many)) for many in counts)
    cell, options = _following(traced, held, "cpu"), (arguments.reverse, arguments.batch_first)
    loop, results = (
        CellLoop(cell, x, state, static, lengths[0] if lengths else None, *options),
        list[torch.Tensor](),
    )
    record = functools.partial(_with_extras, traced, held, extras) if extras else record_loop
    nest = flatten(recorder.run(lambda: record(recorder, loop)), results)
    if not results:
        raise ModelError("the cell must return a tensor, as y_t or in its state")
    tensors = [*given, *(fake for _, fake in recorder.held.values())]
    source = recorded_source(recorder, tensors, results, sizes.named)
    places = tuple(map(list(map(id, held + numbers)).index, recorder.held))
    scripted = script, sizes.of_a_step, tuple(dtype for _, dtype in step.kinds)
    dtypes = tuple(x.dtype for x in tensors), tuple(y.dtype for y in results)
    return Trace(
        source, digest(source), arguments, sizes.accepted(), *scripted, places, nest, *dtypes, extras
    )


def _with_symbols(rehearsal: Rehearsal, runs_again: bool, sizes: _Sizes, recorder: Recorder) -> Rehearsal:
    """The same step, rehearsed on tensors of the symbolic sizes."""
    step, effects = rehearsal.step, Effects(tentative=True)
    kinds = tuple((shape, dtype) for shape, (_, dtype) in zip(sizes.of_a_step, step.kinds, strict=False))
    cell = step.cell if runs_again else _following(rehearsal.exact_script, rehearsal.held, step.device.type)
    again = Rehearsal(step._replace(cell=cell, kinds=kinds), (), lambda: recorder)
    try:
        again.run(effects)
    finally:
        effects.undo()
    return again


def _with_extras(
    script: Script, held: list[torch.Tensor], extras: tuple[Extra, ...], recorder: Recorder, loop: CellLoop
) -> tuple[Any, ...]:
    """As `record_loop`, for a script with the extras as further states."""

    def cell(x: Any, states: Any, *static: Any) -> Any:
        values, present = tensors_in((x, states[0], static)), list(held)
        for extra, tensor in zip(extras, states[1], strict=False):
            if extra.place is not None:
                present[extra.place] = tensor
        y, state = script.run(values, present, "cpu")
        return y, (state, [values[extra.number] for extra in extras])

    # A step on which no output depends shows the types of the scratch.
    frame = [recorder.placeholder(x.shape[1:], x.dtype) for x in loop.sequences]
    tried = cell(frame, (loop.state, []), *loop.static)[1][1]
    first = [
        torch.zeros_like(x) if extra.place is None else recorder.twin(held[extra.place])
        for extra, x in zip(extras, tried, strict=True)
    ]
    y, (state, last) = record_loop(recorder, replace(loop, cell=cell, state=(loop.state, first)))
    return y, state, *last


def _following(script: Script, held: list[torch.Tensor], device: str) -> Callable[..., Any]:
    """A cell that makes the calls of the script, on tensors of that type of device."""
    return lambda *arguments: script.run(tensors_in(arguments), held, device)


class _Sizes:
    """Chooses the symbolic sizes of a trace, and afterwards names those that stayed free.

    A size that equals the batch gets a symbol of its own, which the ops tie to the batch's if it is one.
    """

    def __init__(self, recorder: Recorder, call: Arguments, free: Axes | None) -> None:
        sequences, time, batch = call.counts[0], int(call.batch_first), call.shapes[0][0]
        self._recorder = recorder
        self.named = {"T": recorder.symbol(_STEPS)}
        self.named["B"] = batch if free is None or batch < 2 else recorder.symbol(batch)

        def size(n: int, axis: int, given: int) -> Size:
            if n < sequences and not axis and given == batch:
                return self.named["B"]
            if free is None or given < 2:
                return given
            if (n, axis) in free:
                return self.named.setdefault(f"N{len(self.named)}", recorder.symbol(given))
            return recorder.symbol(given) if given == batch else given

        #: The shapes without the length, as the cell sees them.
        self.of_a_step = tuple(
            tuple(size(n, *each) for each in enumerate(shape)) for n, shape in enumerate(call.shapes)
        )
        whole = [(*shape[:time], self.named["T"], *shape[time:]) for shape in self.of_a_step[:sequences]]
        self.shapes = [*whole, *self.of_a_step[sequences:]]

    def accepted(self) -> tuple[Dims, ...]:
        """The shapes, in which a size that the cell has compared with anything is only as it was."""
        pinned = pinned_symbols(self._recorder, itertools.chain(*self.shapes))
        return tuple(
            tuple(
                hint_of(size) if isinstance(name, str) and name != "T" and size.node.expr in pinned else name
                for size, name in zip(shape, declared(shape, self.named), strict=True)
            )
            for shape in self.shapes
        )
