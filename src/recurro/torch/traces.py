"""Keeps the traces of one layer's cell, and finds the one that serves a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.cell import Arguments, Trace, trace_cell
from recurro.frontends.torch.nests import Nest
from recurro.frontends.torch.reads import found_again
from recurro.frontends.torch.sketch import hint_of
from recurro.torch.programs import Program, program_for
from recurro.torch.sources import RELEASE

_MAX_TRACES = 32


@dataclass(frozen=True)
class Entry:
    trace: Trace
    program: Program


class Traces:
    """A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        #: The most recently used first.
        self.entries: list[Entry] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()

    def find(self, layer: Any, nest: Nest, tensors: Sequence[torch.Tensor]) -> tuple[Entry, list[Any]]:
        """With it come the values that the cell read. Symbolic sizes get the guards that the trace needs."""
        kind = tensors[0].device.type
        autocast = (
            torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
        )
        form = (nest, tuple([x.dtype for x in tensors]), layer.reverse, layer.batch_first, autocast)
        for entry in self.entries:
            if entry.trace.arguments[:-1] == form and _accepts(entry.trace, tensors):
                found = found_again(entry.trace.reads, layer)
                if found is not None:
                    if entry is not self.entries[0]:
                        self.entries = [entry, *(other for other in self.entries if other is not entry)]
                    return entry, found
        arguments = Arguments(*form, tuple(tuple(map(hint_of, x.shape)) for x in tensors))
        trace = trace_cell(layer.cell, arguments, self._varying(arguments))
        entry, found = (
            Entry(trace, program_for(f"{trace.identity} {RELEASE}", lambda _: trace.source)),
            found_again(trace.reads, layer),
        )
        assert _accepts(trace, tensors)
        if found is None:
            raise UnsupportedError("cannot trace the cell: a value that it reads is new each time it is read")
        self.entries = [entry, *self.entries][:_MAX_TRACES]
        return entry, found

    def _varying(self, arguments: Arguments) -> frozenset[tuple[int, int]]:
        """The sizes that have changed, and not just with the batch, as an attention's length does."""
        batch = int(not arguments.batch_first)
        return frozenset(
            (n, axis)
            for before in (entry.trace.arguments for entry in self.entries)
            if before.nest == arguments.nest
            and list(map(len, before.shapes)) == list(map(len, arguments.shapes))
            for n, shapes in enumerate(zip(before.shapes, arguments.shapes, strict=True))
            for axis, pair in enumerate(zip(*shapes, strict=True))
            if pair[0] != pair[1] and pair != (before.shapes[0][batch], arguments.shapes[0][batch])
        )


def _accepts(trace: Trace, tensors: Sequence[torch.Tensor]) -> bool:
    free: dict[str, Any] = {}
    for dims, tensor in zip(trace.shapes, tensors, strict=True):
        if len(dims) != tensor.ndim:
            return False
        for dim, size in zip(dims, tensor.shape, strict=True):
            if size != (dim if isinstance(dim, int) else free.setdefault(dim, size)):
                return False
    return all(size >= 2 or name == "T" for name, size in free.items())
