"""Remembers what follows from a call's sizes alone, so that a later call with those sizes skips the work."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from recurro.ir.dims import Dim, Symbol, evaluate
from recurro.ir.signature import Signature
from recurro.runtime.cuda.call import Start
from recurro.runtime.cuda.memory.arrays import dtype_of
from recurro.runtime.cuda.outputs import NewOutputs
from recurro.runtime.cuda.replay import Layout
from recurro.runtime.cuda.staging import StagedPorts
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
        #: Where each bin of the arena starts, and where the last ends.
        *self.bin_starts, self.arena_bytes = itertools.accumulate(
            (max(evaluate(size, sizes), 0) for size in bins), initial=0
        )
        #: All of a call's launches, ready but for their addresses. Kernels are chosen by how the caller's
        #: arrays are aligned, so that is the key.
        self.starts: dict[tuple[int, ...], list[Start]] = {}
        #: The ports that pass through scratch memory, once there has been a call.
        self.staged: StagedPorts | None = None
        self._new_outputs: dict[tuple[int, ...], NewOutputs] = {}

    def new_outputs(self, missing: tuple[int, ...]) -> NewOutputs:
        known = self._new_outputs
        return known.get(missing) or known.setdefault(missing, NewOutputs(self.outputs, missing))

    def has_overlap(self, addresses: Sequence[int]) -> bool:
        """Whether an output would overlap another array, if the ports had these addresses."""
        reach = written = 0
        for start, size, n in sorted(zip(addresses, self.bytes, itertools.count())):
            is_output, end = n >= len(self.inputs), start + size
            if size and start < (reach if is_output else written):
                return True
            reach, written = end if end > reach else reach, end if is_output and size else written
        return False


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

    def for_types(self, types: tuple[Any, ...]) -> CallFootprint | None:
        """The footprint of a call, or None unless its dtypes and shapes alone suit it.

        `types` has the dtype, NumPy's or torch's, and the shape of each input, and perhaps of each output.
        """
        if (found := self._by_types.get(types)) is None:
            ports, count = self._signature.inputs, len(self._signature.inputs)
            layouts = [(dtype_of(x), tuple(shape)) for x, shape in zip(types[::2], types[1::2], strict=True)]
            if any(
                x.values is not None or x.dtype is not own
                for x, (own, _) in zip(ports, layouts, strict=False)
            ):
                return None
            if (
                sizes := self._signature.match([shape for _, shape in layouts[:count]], lambda _: ())
            ) is None:
                return None
            if layouts[count:] in ([], self.of(sizes).outputs):
                found = self._by_types[types] = self.of(sizes)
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
