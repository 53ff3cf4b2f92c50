"""Gives the generated code the buffers of one call, through copies where it cannot use them as they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurro.api.graph.binding import Binder, Binding
from recurro.api.graph.buffers import BufferForm, opened
from recurro.errors import InputError
from recurro.frontends.graph.boundary import Longest
from recurro.ir.dtype import Array

#: NumPy gives up on the question whether two arrays share an element after this many candidates.
_OVERLAP_WORK = 10_000


class Staging:
    """The buffers of one call of a built graph.

    A buffer on the host is copied if it has other strides than its tensor, if it is an input that an output
    overlaps, or if the graph is on a GPU. One on the GPU never is.
    """

    def __init__(
        self,
        binder: Binder,
        binding: Binding,
        arrays: Sequence[Any],
        forms: Sequence[BufferForm],
        gpu: int | None,
        stream: int | None,
    ) -> None:
        self._binder, self._binding, self._gpu, self._stream = binder, binding, gpu, stream
        self._views: list[Any] = [
            place.within(x) if place.is_flat and not form.on_gpu else x
            for x, form, place in zip(arrays, forms, binding.placings, strict=True)
        ]
        self._used = list(self._views)
        overwritten = self._overwritten()
        for n, (form, place) in enumerate(zip(forms, binding.placings, strict=True)):
            if not form.on_gpu and (place.is_staged or n in overwritten or gpu is not None):
                self._used[n] = self._copy(n)

    def ports(self) -> tuple[list[Any], list[Any]]:
        binder, used = self._binder, self._used
        inputs = [
            self._size(x.name) if isinstance(x, Longest) else used[binder.places[x.tensor]]
            for x in binder.translation.inputs
        ]
        return inputs, used[binder.read :]

    def workspace(self, given: Any) -> Any:
        needed = self._binding.workspace_size
        given = np.frombuffer(given, np.uint8) if isinstance(given, bytearray) else given
        memory, form = opened("workspace", given, self._stream, self._gpu is not None, writable=True)
        if form.on_gpu != (self._gpu is not None):
            raise InputError("workspace: expected memory on the GPU, got an array on the host")
        size = form.size * form.dtype.itemsize
        if size < needed or not form.is_contiguous or form.dtype.hasobject:
            raise InputError(
                f"workspace: expected {needed} contiguous bytes, got {size} in shape {list(form.shape)}"
            )
        for n, view in enumerate(self._views):
            if overlap(memory, size, view, self._bytes(n)):
                raise InputError(f"workspace: it overlaps the buffer of {self._binder.terminals[n].tensor}")
        return memory

    def finish(self) -> None:
        """Fills the outputs that were written elsewhere."""
        for n in range(self._binder.read, len(self._views)):
            if (used := self._used[n]) is not self._views[n]:
                if self._gpu is not None:
                    self._binding.executable.synchronize()
                    used = self._binding.placings[n].within(used.to_host(self._stream))
                np.copyto(self._views[n], used)

    def _overwritten(self) -> set[int]:
        """The inputs that share an element with an output."""
        views, terminals, found = self._views, self._binder.terminals, set()
        for n in range(self._binder.read, len(views)):
            for other in range(n):
                if overlap(views[n], self._bytes(n), views[other], self._bytes(other)):
                    is_hosted = isinstance(views[n], np.ndarray)
                    # Outputs on a GPU may lie between one another's elements, which only their owner knows.
                    if is_hosted == (other >= self._binder.read):
                        raise InputError(
                            f"{terminals[n].tensor}: its buffer overlaps that of {terminals[other].tensor}"
                        )
                    found.add(other)
        return found

    def _bytes(self, n: int) -> int:
        return self._binding.placings[n].span * self._binder.terminals[n].dtype.itemsize

    def _copy(self, n: int) -> Any:
        place, view = self._binding.placings[n], self._views[n]
        memory = np.zeros(place.span, view.dtype)
        np.copyto(place.within(memory), view)
        return place.within(memory) if self._gpu is None else self._uploaded(memory)

    def _size(self, name: str) -> Any:
        """The code has it among its sizes, and does not read it."""
        return self._binding.longest[name] if self._gpu is None else self._used[-1]

    def _uploaded(self, memory: Array) -> Any:
        from recurro.runtime.cuda.arrays import copy_to_gpu

        assert self._gpu is not None
        return copy_to_gpu(memory, self._gpu, self._stream)


def overlap(a: Any, a_bytes: int, b: Any, b_bytes: int) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        try:
            return np.may_share_memory(a, b) and np.shares_memory(a, b, _OVERLAP_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) or not (a_bytes and b_bytes):
        return False
    return bool(a.address < b.address + b_bytes and b.address < a.address + a_bytes)
