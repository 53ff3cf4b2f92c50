"""A segment that an engine compiles: finds the variant that accepts a call, or compiles one."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from recurro.compiler.history import History, Read
from recurro.compiler.legality import fault_of_value, reason_in, reasons_against
from recurro.compiler.options import Options
from recurro.compiler.partition import is_stored, reads_only_inputs
from recurro.compiler.pipeline import compile_variant
from recurro.compiler.report import PlacedKernel
from recurro.compiler.segment import Call, TurnedAwayError
from recurro.compiler.transfers import check_buffer, on_host
from recurro.engines.engine import Compiled, Engine
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import Graph, Value
from recurro.ir.signature import Port
from recurro.ir.source import Source, TensorInfo
from recurro.ops.folding import MAX_DIMS

#: Past this many, a segment drops its oldest variant.
MAX_VARIANTS = 64


class Variant:
    """`baked` holds the inputs whose very elements are constants of its code, by position."""

    def __init__(self, compiled: Compiled, inputs: Sequence[Any], baked: Mapping[int, Array]) -> None:
        self.compiled = compiled
        self.try_run = no_short_way if baked else compiled.executable.try_run
        self._dtypes = [x.dtype for x in inputs]
        self._baked = {position: array.tobytes() for position, array in baked.items()}
        ports = compiled.executable.signature.inputs
        self._pinned = {
            position: port.shape for position, port in enumerate(ports) if port.values is not None
        }
        self._remembered: tuple[Any, dict[Symbol, int] | None] = (None, None)

    def match(self, inputs: Sequence[Any], stream: int | None) -> dict[Symbol, int] | None:
        """Its symbols' values for these inputs, or None if it does not accept them."""
        shapes = [x.shape for x in inputs]
        if [x.dtype for x in inputs] != self._dtypes or any(shapes[n] != s for n, s in self._pinned.items()):
            return None
        call = (shapes, {n: _elements(inputs[n], stream) for n in self._pinned})
        previous, sizes = self._remembered
        if call != previous:
            sizes = self.compiled.executable.signature.match(shapes, call[1].__getitem__)
            self._remembered = (call, sizes)
        if sizes is None or any(on_host(inputs[n], stream).tobytes() != b for n, b in self._baked.items()):
            return None
        return sizes


class EngineSegment:
    """Threads may share it. They find variants without a lock, and compile one at a time."""

    def __init__(
        self,
        graph: Graph,
        engine: Engine,
        declared: Mapping[Value, TensorInfo],
        options: Options,
        output_names: Sequence[str],
    ) -> None:
        self.graph, self.engine = graph, engine
        self.variants: tuple[Variant, ...] = ()
        self.latest: Variant | None = None
        self._declared, self._output_names = declared, output_names
        self._names = distinct_names(graph.inputs)
        self._history = History(options.shapes)
        self._passes = options.passes
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Any], call: Call, out: Sequence[Any] | None = None) -> list[Any]:
        if out is None and call.stream is None and call.seconds is None:
            outputs = self.try_run(dict(zip(self._names, inputs, strict=True)))
            if outputs is not None:
                return [outputs[name] for name in self._output_names]
        compiled, sizes = self.select(inputs, call.stream)
        for port, buffer in zip(compiled.executable.signature.outputs, out or (), strict=False):
            if buffer is not None:
                shape = tuple(evaluate(dim, sizes) for dim in port.shape)
                check_buffer(port.name, buffer, port.dtype.numpy, shape)
        if call.seconds is not None:
            for kernel, seconds in zip(
                compiled.kernels, compiled.executable.profile(inputs, sizes), strict=True
            ):
                call.spend(PlacedKernel(self.engine.name, kernel), seconds)
        return compiled.executable.run(inputs, sizes, out or [None] * len(self.graph.outputs), call.stream)

    def try_run(self, feeds: Any) -> dict[str, Any] | None:
        """The short way in, of whichever variant takes these feeds."""
        for variant in self.variants:
            if (outputs := variant.try_run(feeds)) is not None:
                self.latest = variant
                return outputs
        return None

    def select(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]]:
        """The variant for these inputs, and its symbols' values. The older variants are the more special."""
        if all(hasattr(x, "shape") for x in inputs) and (found := self._find(inputs, stream)):
            return found
        faults = dict(zip(self.graph.inputs, map(fault_of_value, inputs), strict=True))
        if any(faults.values()):
            raise TurnedAwayError(reasons_against(self.graph, faults))
        with self._lock:
            if not (found := self._find(inputs, stream)):
                variant = self._compile(inputs, lambda position: _elements(inputs[position], stream))
                self.variants = (*self.variants, variant)[-MAX_VARIANTS:]
                found = self._find(inputs, stream)
            assert found is not None
            return found

    def preview(self, blanks: Sequence[Array]) -> None:
        """Compiles for the dtypes and shapes alone. Calls get other code if an integer may shape it."""
        with self._lock:
            self.latest = self._compile(blanks, None)
            if all(DType.of(x.dtype).is_float for x in blanks):
                self.variants = (*self.variants, self.latest)

    def kernels(self) -> Iterator[PlacedKernel]:
        reports = self.latest.compiled.kernels if self.latest else ()
        return (PlacedKernel(self.engine.name, report) for report in reports)

    def _compile(self, inputs: Sequence[Any], read: Read | None) -> Variant:
        call = [Port(name, DType.of(x.dtype), x.shape) for name, x in zip(self._names, inputs, strict=True)]
        ports, hints = self._history.generalise(call, read)
        baked: dict[int, Array] = {}
        while True:
            try:
                compiled = compile_variant(
                    self._source(call), ports, hints, read, baked, self.engine, self._passes
                )
                break
            except UnsupportedError as error:
                if not error.nodes or is_stored(error.nodes[0]):
                    raise
                wanted = self._inputs_to_bake(error, inputs) - baked.keys() if read else set()
                if not wanted:
                    needs_data = isinstance(error, NeedsDataError)
                    raise TurnedAwayError(
                        {error.nodes[0]: [reason_in(error)]}, needs_data=needs_data
                    ) from error
                baked |= {position: on_host(inputs[position], None).copy() for position in wanted}
        self._history.record(call, read, compiled.executable.signature)
        return Variant(compiled, inputs, baked)

    def _find(self, inputs: Sequence[Any], stream: int | None) -> tuple[Compiled, dict[Symbol, int]] | None:
        for variant in self.variants:
            if (sizes := variant.match(inputs, stream)) is not None:
                self.latest = variant
                return variant.compiled, sizes
        return None

    def _inputs_to_bake(self, error: UnsupportedError, inputs: Sequence[Any]) -> set[int]:
        """The few floats, such as a scale, that a node has to know at compile time."""
        if not (isinstance(error, NeedsDataError) and reads_only_inputs(self.graph, error.nodes[0])):
            return set()
        positions = {n for n, name in enumerate(self._names) if name in error.inputs}
        small = all(math.prod(inputs[n].shape) <= MAX_DIMS for n in positions)
        return positions if small and len(positions) == len(error.inputs) else set()

    def _source(self, call: Sequence[Port]) -> Source:
        inputs = (
            self._declared.get(value) or TensorInfo(port.name, port.dtype.numpy, None)
            for value, port in zip(self.graph.inputs, call, strict=True)
        )
        outputs = (TensorInfo(name, np.dtype(object), None) for name in self._output_names)
        return Source(self.graph, tuple(inputs), tuple(outputs))


def distinct_names(values: Sequence[Value]) -> list[str]:
    """Their own names, unless two are the same."""
    names = [value.name for value in values]
    return names if len(set(names) - {""}) == len(names) else [f"{name}#{n}" for n, name in enumerate(names)]


def no_short_way(feeds: Any) -> None:
    return None


def _elements(array: Any, stream: int | None) -> list[int]:
    return list(map(int, on_host(array, stream).ravel().tolist()))
