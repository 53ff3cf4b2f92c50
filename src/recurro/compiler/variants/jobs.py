"""Compiles a graph of primitives for the strides of the caller's arrays, and runs it in the caller's
memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from recurro.compiler.pipeline import generated
from recurro.engines.engine import Compiled, Engine
from recurro.ir.dims import Dim, Shape, Symbol, evaluate
from recurro.ir.graph import IRGraph, TensorType
from recurro.ir.signature import Port, Signature
from recurro.ir.strides import dense_strides, stride_order

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
#: For each input and then each output, its strides in elements, or None if it is row-major.
Strides: TypeAlias = tuple[tuple[int, ...] | None, ...]


class Job:
    """Code for one call's sizes and strides. `unread` are the positions of inputs that it never looks at."""

    def __init__(self, compiled: Compiled, sizes: Mapping[Symbol, int], unread: frozenset[int]) -> None:
        self.executable, self.kernels = compiled.executable, compiled.kernels
        self.sizes, self.unread = sizes, unread
        #: It gives the last inputs, from the steady ones.
        self.setup: Job | None = Job(compiled.setup, {}, frozenset()) if compiled.setup else None
        signature = self.executable.signature
        self.inputs, self.outputs = (
            types_of(ports, sizes) for ports in (signature.inputs, signature.outputs)
        )
        self.scratch_size = self.executable.workspace_size(sizes)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any, stream: int | None) -> None:
        """Nothing is checked. No output may overlap another array."""
        self.executable.run_in(scratch, inputs, self.sizes, outputs, stream)


class Layouts:
    """One graph, compiled once for each way in which its arrays have been laid out."""

    def __init__(self, graph: IRGraph, signature: Signature, engine: Engine) -> None:
        self._graph, self._signature, self._engine = graph, signature, engine
        used = graph.used()
        self.unread = frozenset(n for n, value in enumerate(graph.inputs) if value not in used)
        self._compiled: dict[Signature, Compiled] = {}

    def accepts(self, sizes: Mapping[Symbol, int]) -> bool:
        return all(guard.holds(sizes) for guard in self._signature.guards)

    def job(self, sizes: Mapping[Symbol, int], strides: Strides | None) -> Job:
        signature, count = self._signature, len(self._signature.inputs)
        ports = (*signature.inputs, *signature.outputs)
        laid = [
            port if given is None or n in self.unread else _laid_out(port, sizes, given)
            for n, (port, given) in enumerate(zip(ports, strides or [None] * len(ports), strict=True))
        ]
        signature = Signature(tuple(laid[:count]), tuple(laid[count:]), signature.guards)
        if signature not in self._compiled:
            self._compiled[signature] = generated(self._graph, signature, self._engine)
        return Job(self._compiled[signature], sizes, self.unread)


def types_of(ports: Sequence[Port], sizes: Mapping[Symbol, int]) -> tuple[TensorType, ...]:
    return tuple(TensorType(x.dtype, tuple(evaluate(dim, sizes) for dim in x.shape)) for x in ports)


def _laid_out(port: Port, sizes: Mapping[Symbol, int], given: Sequence[int]) -> Port:
    """A stride that steps just over the finer axes follows their sizes, so that new lengths compile
    nothing."""
    shape = [evaluate(dim, sizes) for dim in port.shape]
    dense: Shape = dense_strides(port.shape, range(len(shape)))
    strides: list[Dim] = list(dense)
    reach: Dim = 1
    for axis in reversed(stride_order(shape, given)):
        if shape[axis] != 1:
            strides[axis] = reach if evaluate(reach, sizes) == given[axis] else given[axis]
            reach = strides[axis] * port.shape[axis] if given[axis] else reach
    return port if 0 in shape or tuple(strides) == dense else replace(port, strides=tuple(strides))
