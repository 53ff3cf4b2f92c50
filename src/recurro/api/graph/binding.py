"""Works out from the buffers of a call what sizes it has, which code runs it, and where its tensors lie."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurro.api.arrays import require_dict
from recurro.api.graph.buffers import BufferForm, Placing, opened, placing, shape_in
from recurro.bounded import with_item
from recurro.compiler.variants.strided import GraphVariants
from recurro.errors import InputError
from recurro.frontends.graph.boundary import Longest, Terminal
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import Array
from recurro.ir.source import fits
from recurro.runtime.executable import Executable

#: A built graph remembers its checks for this many different sets of buffer shapes.
_MAX_BINDINGS = 256
#: It tries the code of this many variants before it checks the buffers in Python.
_MAX_FILLS = 8


@dataclass(frozen=True)
class Binding:
    """What follows from the forms of one call's buffers. `placings` go with the binder's terminals."""

    executable: Executable
    sizes: Mapping[Symbol, int]
    placings: Sequence[Placing]
    #: The bytes that each terminal reaches over.
    spans: Sequence[int]
    longest: Mapping[str, Array]
    workspace_size: int


class Binder:
    """Checks the buffers of a built graph's calls, and remembers the `Binding` for each set of their forms.

    Each of `terminals` has one buffer. The first `read` of them are the inputs.
    """

    def __init__(self, variants: GraphVariants) -> None:
        self._variants, self.translation = variants, variants.translation
        inputs, outputs = self.translation.inputs, self.translation.outputs
        self.terminals = (*(x for x in inputs if isinstance(x, Terminal) and x not in outputs), *outputs)
        self.read = len(self.terminals) - len(outputs)
        self.places = {x.tensor: n for n, x in enumerate(self.terminals)}
        self.uids = tuple(x.tensor.uid for x in self.terminals)
        self._longest = [x for x in inputs if isinstance(x, Longest)]
        self._bindings: dict[tuple[object, ...], Binding] = {}
        #: The `try_fill` of each variant that has run, if it can take row-major buffers as they are.
        self.fills: tuple[Callable[..., bool | None], ...] = ()
        self._is_plain = self.read == len(inputs) and not any(x.is_ragged for x in self.terminals)

    def opened(
        self, buffers: Any, stream: int | None, has_gpu: bool
    ) -> tuple[Sequence[Any], Sequence[BufferForm]]:
        self._check_uids(buffers)
        pairs = [
            opened(x.tensor, buffers[uid], stream, has_gpu, writable=n >= self.read)
            for n, (x, uid) in enumerate(zip(self.terminals, self.uids, strict=True))
        ]
        return [array for array, _ in pairs], [form for _, form in pairs]

    def binding(self, arrays: Sequence[Any], forms: Sequence[BufferForm]) -> Binding:
        longest = {x.name: size for x in self._longest if (size := self._longest_row(x, arrays)) is not None}
        key = (*forms, *longest.items())
        return self._bindings.get(key) or self._bind(key, forms, longest)

    def _check_uids(self, buffers: Any) -> None:
        require_dict("buffers", buffers, "uid to buffer")
        for terminal, uid in zip(self.terminals, self.uids, strict=True):
            if uid not in buffers:
                raise InputError(f"{terminal.tensor} is missing: the buffers have the uids {list(buffers)}")
        if len(buffers) > len(self.uids):
            extra = next(uid for uid in buffers if uid not in self.uids)
            raise InputError(
                f"buffers: {extra!r:.80} is not among the graph's uids, which are {list(self.uids)}"
            )

    def _longest_row(self, port: Longest, arrays: Sequence[Any]) -> int | None:
        """The steps in the longest row, or None if the host cannot read the offsets. The code checks them."""
        longest = 0
        for terminal in port.of:
            assert terminal.tensor.ragged_offsets is not None and terminal.given is not None
            offsets, packed = (
                arrays[self.places[x]] for x in (terminal.tensor.ragged_offsets, terminal.tensor)
            )
            if not isinstance(offsets, np.ndarray) or offsets.dtype != np.int64:
                return None
            widest = min(
                int(np.diff(offsets.ravel()).max(initial=0)), int(np.prod(packed.shape)) + terminal.given[0]
            )
            longest = max(longest, widest // terminal.given[0])
        return longest

    def _bind(
        self, key: tuple[object, ...], forms: Sequence[BufferForm], longest: Mapping[str, int]
    ) -> Binding:
        translation = self.translation
        sizes: dict[str, int] = {}
        shapes: dict[Terminal, tuple[int, ...]] = {}
        pairs = list(zip(self.terminals, forms, strict=True))
        for terminal, form in pairs:
            if form.dtype != terminal.dtype.numpy:
                raise InputError(f"{terminal.tensor}: expected dtype {terminal.dtype}, got {form.dtype}")
        inputs = [(x, form) for x, form in pairs if x in translation.inputs]
        for terminal, form in sorted(inputs, key=lambda pair: not fits(pair[1].shape, pair[0].dims)):
            shapes[terminal] = shape_in(terminal, form, sizes)
            named = zip(terminal.dims, shapes[terminal], strict=True)
            sizes |= {dim: size for dim, size in named if isinstance(dim, str) and dim not in sizes}
        for terminal, form in pairs[self.read :]:
            if fits(form.shape, terminal.dims):
                named = zip(terminal.dims, form.shape, strict=True)
                sizes = {dim: size for dim, size in named if isinstance(dim, str)} | sizes
        sizes = {**longest, **sizes}
        for port in self._longest:
            if port.name not in sizes:
                cause = "no buffer has the dim, and its offsets are on the GPU"
                raise InputError(f"{port.of[0].tensor}: expected a number for its dim {port.name!r}: {cause}")
        placed = {x: placing(x, form, shapes[x], written=False) for x, form in inputs}
        call = [(sizes[x.name],) if isinstance(x, Longest) else placed[x].shape for x in translation.inputs]
        compiled, values = self._variants.select(call)
        executable = compiled.executable
        for (terminal, form), result in zip(pairs[self.read :], executable.signature.outputs, strict=True):
            shape = tuple(evaluate(dim, values) for dim in result.shape)
            placed[terminal] = placing(terminal, form, shape, written=True)
        given = {x.name: np.array(sizes[x.name], np.int64) for x in self._longest}
        placings = [placed[x] for x in self.terminals]
        spans = [placed[x].span * x.dtype.itemsize for x in self.terminals]
        binding = Binding(executable, values, placings, spans, given, executable.workspace_size(values))
        self._bindings = with_item(self._bindings, key, binding, _MAX_BINDINGS)
        if self._is_plain and (fill := getattr(executable, "try_fill", None)):
            ports = (*executable.signature.inputs, *executable.signature.outputs)
            if fill not in self.fills and not any(port.strides for port in ports):
                self.fills = (fill, *self.fills[: _MAX_FILLS - 1])
        return binding
