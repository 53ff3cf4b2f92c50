"""Gives the generated code the buffers of one call, through copies where it cannot use them as they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurro.api.graph.binding import Binder, Binding
from recurro.api.graph.buffers import BufferForm, opened
from recurro.compiler.transfers import Overlaps, copied
from recurro.errors import InputError
from recurro.frontends.graph.boundary import Longest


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
        self._used, self._taken = list(self._views), Overlaps[int]()
        overwritten = self._overwritten()
        for n, (form, place) in enumerate(zip(forms, binding.placings, strict=True)):
            if not form.on_gpu and (place.is_staged or n in overwritten or gpu is not None):
                self._used[n] = self._copy(n)

    def ports(self) -> tuple[list[Any], list[Any]]:
        """The arrays that the code takes as its inputs and as its outputs."""
        binder, used = self._binder, self._used
        inputs = [
            self._size(x.name) if isinstance(x, Longest) else used[binder.places[x.tensor]]
            for x in binder.translation.inputs
        ]
        return inputs, used[binder.read :]

    def workspace(self, given: Any) -> Any:
        """Checks the caller's scratch memory, and gives it as an array."""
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
        for n in self._taken.met_by(memory, size):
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
        terminals, read, found = self._binder.terminals, self._binder.read, set()
        for n, (view, span) in enumerate(zip(self._views, self._binding.spans, strict=True)):
            for other in self._taken.met_by(view, span) if n >= read else ():
                # Outputs on a GPU may lie between one another's elements, which only their owner knows.
                if isinstance(view, np.ndarray) == (other >= read):
                    raise InputError(
                        f"{terminals[n].tensor}: its buffer overlaps that of {terminals[other].tensor}"
                    )
                found.add(other)
            self._taken.add(view, span, n)
        return found

    def _copy(self, n: int) -> Any:
        place, view = self._binding.placings[n], self._views[n]
        memory = np.zeros(place.span, view.dtype)
        np.copyto(place.within(memory), view)
        return place.within(memory) if self._gpu is None else copied(memory, self._gpu, self._stream)

    def _size(self, name: str) -> Any:
        """The array for a `Longest` input. The code gets that value as a symbol, so a GPU takes any array."""
        return self._binding.longest[name] if self._gpu is None else self._used[-1]
