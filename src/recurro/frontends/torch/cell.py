"""Traces a cell into the source of a whole layer, whose parameters are inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from recurro.errors import InputError, ModelError, UnsupportedError
from recurro.frontends.torch.layers import stand_in_for_layers
from recurro.frontends.torch.nests import Nest, constants, count, flatten, rebuild
from recurro.frontends.torch.reads import Read
from recurro.frontends.torch.recorder import Recorder
from recurro.frontends.torch.scans import Loop, record_loop
from recurro.frontends.torch.sketch import Size, digest, dtype_of, hint_of, is_fixed
from recurro.frontends.torch.watch import Watch, parametrized
from recurro.ir.source import Source, TensorInfo

#: A size, or the name of a free one.
Dims: TypeAlias = tuple[int | str, ...]
#: Pairs of the number of a tensor and one of its axes.
Axes: TypeAlias = frozenset[tuple[int, int]]
_ARGUMENTS = ("x", "state", "static", "lengths")
#: The length that a trace is made for. It holds for every other too.
_STEPS = 5


class Arguments(NamedTuple):
    """A call of a layer: `nest` holds (x, state, static, lengths), and the rest describes its tensors."""

    nest: Nest
    dtypes: tuple[torch.dtype, ...]
    reverse: bool
    batch_first: bool
    autocast: torch.dtype | None
    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Trace:
    """It serves the calls whose tensors have the `shapes`, in which a free size but "T" is at least 2.

    The source's inputs are the call's tensors, then the values at `places` among those `reads` find. Its
    outputs are the tensors of `results`, which is (y, state).
    """

    source: Source
    identity: str
    arguments: Arguments
    shapes: tuple[Dims, ...]
    reads: tuple[Read, ...]
    places: tuple[int, ...]
    results: Nest


def trace_cell(cell: Callable[..., Any], arguments: Arguments, varying: Axes) -> Trace:
    """The length and the batch are free, and so are the `varying` axes, as far as the cell allows."""
    for name, nest in zip(_ARGUMENTS, arguments.nest[2], strict=True):
        if any(isinstance(x, np.ndarray) for x in constants(nest)):
            raise InputError(f"{name}: expected tensors, got a NumPy array")
    with parametrized(cell) as computed:
        return _settled(functools.partial(_trace, cell, arguments, computed), varying)


def _settled(traced: Callable[[Axes | None], tuple[Trace, Watch]], free: Axes | None) -> Trace:
    try:
        trace, watch = traced(free)
    except (RuntimeError, TypeError):
        # Some of torch's ops take only fixed sizes, and with those its messages are plainer too.
        free = None
    if free is None:
        trace, watch = traced(free)
    if not watch.updated:
        return trace
    again, _ = traced(free)
    if again.identity != trace.identity:
        raise UnsupportedError(
            f"cannot trace the write to {watch.updated[0]}: keep what changes in the state"
        )
    return again


def named_tensors(module: Any) -> dict[int, str]:
    if not isinstance(module, torch.nn.Module):
        return {}
    return {id(x): name for name, x in itertools.chain(module.named_parameters(), module.named_buffers())}


def _trace(
    cell: Callable[..., Any], arguments: Arguments, computed: Collection[tuple[int, str]], free: Axes | None
) -> tuple[Trace, Watch]:
    recorder, watch = Recorder(named_tensors(cell), exports=False), Watch()
    stand_in_for_layers(recorder)
    counts = list(map(count, arguments.nest[2]))
    names = [f"{name}_{n}" for name, many in zip(_ARGUMENTS, counts, strict=True) for n in range(many)]
    sizes = _Sizes(recorder, arguments, counts[0], free)
    given = [recorder.input(*each) for each in zip(names, sizes.shapes, arguments.dtypes, strict=True)]
    x, state, static, lengths = rebuild(arguments.nest, iter(given))
    loop = Loop(cell, x, state, static, lengths, arguments.reverse, arguments.batch_first)
    results: list[torch.Tensor] = []
    with watch.watching():
        nest = flatten(recorder.run(lambda: record_loop(recorder, loop), arguments.autocast), results)
    if not results:
        raise ModelError("the cell must return a tensor, as y_t or in its state")
    graph = recorder.sketch.finish([recorder.term(y).to(dtype_of(y.dtype)) for y in results])
    tensors = [*given, *(fake for _, fake in recorder.held.values())]
    shapes = [*sizes.shapes, *(fake.shape for fake in tensors[len(given) :])]
    inputs = [
        TensorInfo(value.name, dtype_of(tensor.dtype).numpy, sizes.declared(shape))
        for value, tensor, shape in zip(graph.inputs, tensors, shapes, strict=True)
    ]
    outputs = [TensorInfo(f"result_{n}", dtype_of(y.dtype).numpy, None) for n, y in enumerate(results)]
    source = Source(graph, tuple(inputs), tuple(outputs))
    reads, places = watch.reads(
        cell, constants(arguments.nest), [real for real, _ in recorder.held.values()], computed
    )
    accepted = tuple(map(sizes.accepted, sizes.shapes))
    return Trace(source, digest(source), arguments, accepted, reads, places, nest), watch


class _Sizes:
    """Chooses the symbolic sizes of a trace, and afterwards names those that stayed free.

    A size that equals the batch gets a symbol of its own, which the ops tie to the batch's if it is one.
    """

    def __init__(self, recorder: Recorder, call: Arguments, sequences: int, free: Axes | None) -> None:
        time, shapes = int(call.batch_first), [list(shape) for shape in call.shapes[:sequences]]
        steps, batch = shapes[0][time], shapes[0][1 - time]
        if any(shape[time : time + 1] != [steps] for shape in shapes):
            raise InputError(f"x: expected sequences of one length, got shapes {shapes}")
        self._shapes = recorder.shapes
        self._named = {"T": recorder.symbol(_STEPS)}
        self._named["B"] = batch if free is None or batch < 2 else recorder.symbol(batch)

        def size(n: int, axis: int, given: int) -> Size:
            if n < sequences and axis == time:
                return self._named["T"]
            if n < sequences and axis == 1 - time and given == batch:
                return self._named["B"]
            if free is None or given < 2:
                return given
            if (n, axis) in free:
                return self._named.setdefault(f"N{len(self._named)}", recorder.symbol(given))
            return recorder.symbol(given) if given == batch else given

        self.shapes = [[size(n, *each) for each in enumerate(shape)] for n, shape in enumerate(call.shapes)]

    def declared(self, shape: Sequence[Size]) -> Dims:
        names = {str(size): name for name, size in reversed(self._named.items()) if not is_fixed(size)}
        return tuple(names.get(str(size)) or hint_of(size) for size in shape)

    def accepted(self, shape: Sequence[Size]) -> Dims:
        """A size that the cell has compared with anything is accepted only as it was."""
        compared = {s for guard in self._shapes.get_nontrivial_guards() for s in guard.free_symbols}
        compared |= {
            s for s, span in self._shapes.var_to_range.items() if span.lower > 2 or span.upper.is_Integer
        }
        return tuple(
            hint_of(size) if isinstance(name, str) and name != "T" and size.node.expr in compared else name
            for size, name in zip(shape, self.declared(shape), strict=True)
        )
