"""Remembers what follows from a call's sizes alone, so that a later call with those sizes skips the work."""

import itertools
import math
from collections.abc import Mapping, Sequence

from recurro.ir.dims import Dim, Symbol, evaluate
from recurro.ir.signature import Signature
from recurro.runtime.cuda.arrays import DeviceArray
from recurro.runtime.cuda.call import Start
from recurro.runtime.cuda.replay import Layout
from recurro.runtime.interrupts import Lock

#: An executable remembers this many sets of sizes, and this many launches over all of them.
_MOST_FOOTPRINTS, _MOST_STARTS = 1024, 1 << 15


class CallFootprint:
    """The memory of the calls that have these `sizes`, and the launches that they make."""

    def __init__(self, signature: Signature, bins: Sequence[Dim], sizes: Mapping[Symbol, int]) -> None:
        self.sizes = dict(sizes)
        self.inputs: list[Layout]
        self.outputs: list[Layout]
        self.inputs, self.outputs = (
            [(port.dtype, tuple(evaluate(dim, sizes) for dim in port.shape)) for port in ports]
            for ports in (signature.inputs, signature.outputs)
        )
        #: The bytes of each input and then each output.
        self.bytes = [math.prod(shape) * dtype.itemsize for dtype, shape in self.inputs + self.outputs]
        self.output_bytes = self.bytes[len(self.inputs) :]
        #: Where each bin of the arena starts, and where the last ends.
        *self.bin_starts, self.arena_bytes = itertools.accumulate(
            (max(evaluate(size, sizes), 0) for size in bins), initial=0
        )
        #: All of a call's launches, ready but for their addresses. Kernels are chosen by how the caller's
        #: arrays are aligned, so that is the key.
        self.starts: dict[tuple[int, ...], list[Start]] = {}


class Footprints:
    """The footprints of one executable's calls. Threads may share it. When it is full it starts afresh."""

    def __init__(self, signature: Signature, bins: Sequence[Dim]) -> None:
        self._signature, self._bins, self._lock = signature, bins, Lock()
        self._known: dict[frozenset[tuple[Symbol, int]], CallFootprint] = {}
        self._by_types: dict[object, CallFootprint] = {}
        self._count = 0

    def of(self, sizes: Mapping[Symbol, int]) -> CallFootprint:
        if (found := self._known.get(key := frozenset(sizes.items()))) is None:
            with self._lock:
                if len(self._known) >= _MOST_FOOTPRINTS:
                    self._known, self._by_types, self._count = {}, {}, 0
                found = self._known.setdefault(key, CallFootprint(self._signature, self._bins, sizes))
        return found

    def for_inputs(self, inputs: Sequence[DeviceArray]) -> CallFootprint | None:
        """The footprint of a call on these arrays, or None unless their dtypes and shapes alone suit it."""
        key = tuple([(x.dtype, x.shape) for x in inputs])
        if (found := self._by_types.get(key)) is None:
            pairs = zip(self._signature.inputs, inputs, strict=True)
            if any(port.values is not None or port.dtype.numpy != x.dtype for port, x in pairs):
                return None
            if (sizes := self._signature.match([x.shape for x in inputs], lambda _: ())) is not None:
                found = self._by_types[key] = self.of(sizes)
        return found

    def keep(self, footprint: CallFootprint, alignments: tuple[int, ...], starts: list[Start]) -> None:
        with self._lock:
            if self._count + len(starts) > _MOST_STARTS:
                self._count = 0
                for other in self._known.values():
                    other.starts = {}
            if len(starts) <= _MOST_STARTS:
                self._count += len(starts)
                footprint.starts[alignments] = starts
