"""A segment that an engine compiles: finds the variant that accepts a call, or compiles one."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from recurro.compiler.history import History, Read
from recurro.compiler.legality import fault_of_value, reason_in, reasons_against
from recurro.compiler.options import Options
from recurro.compiler.partition import reads_only_inputs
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


@dataclass(frozen=True)
class Variant:
    """`baked` holds the inputs whose very elements are constants of its code, by position."""

    compiled: Compiled
    dtypes: Sequence[Any]
    baked: Mapping[int, Array]

    @property
    def try_run(self) -> Callable[[Any], dict[str, Any] | None]:
        return no_short_way if self.baked else self.compiled.executable.try_run

    def match(self, inputs: Sequence[Any], read: Read) -> dict[Symbol, int] | None:
        if _dtypes(inputs) != self.dtypes:
            return None
        sizes = self.compiled.executable.signature.match([x.shape for x in inputs], read)
        if sizes is None or any(
            on_host(inputs[n], None).tobytes() != x.tobytes() for n, x in self.baked.items()
        ):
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
        if out is None and call == Call():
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

        @cache
        def read(position: int) -> list[int]:
            return [int(element) for element in on_host(inputs[position], stream).flat]

        if found := self._find(inputs, read):
            return found
        with self._lock:
            if found := self._find(inputs, read):
                return found
            self.compile(inputs, read)
            found = self._find(inputs, read)
            assert found is not None
            return found

    def compile(self, inputs: Sequence[Any], read: Read | None) -> None:
        """Adds a variant for these inputs. Without `read`, only their dtypes and shapes are looked at."""
        faults = dict(zip(self.graph.inputs, map(fault_of_value, inputs), strict=True))
        if any(faults.values()):
            raise TurnedAwayError(reasons_against(self.graph, faults))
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
                if not error.nodes:
                    raise
                wanted = self._inputs_to_bake(error, inputs) - baked.keys() if read else set()
                if not wanted:
                    needs_data = isinstance(error, NeedsDataError)
                    raise TurnedAwayError(
                        {error.nodes[0]: [reason_in(error)]}, needs_data=needs_data
                    ) from error
                baked |= {position: on_host(inputs[position], None).copy() for position in wanted}
        self._history.record(call, read, compiled.executable.signature)
        self.latest = variant = Variant(compiled, _dtypes(inputs), baked)
        self.variants = (*self.variants, variant)[-MAX_VARIANTS:]

    def kernels(self) -> Iterator[PlacedKernel]:
        reports = self.latest.compiled.kernels if self.latest else ()
        return (PlacedKernel(self.engine.name, report) for report in reports)

    def _find(self, inputs: Sequence[Any], read: Read) -> tuple[Compiled, dict[Symbol, int]] | None:
        for variant in self.variants:
            if (sizes := variant.match(inputs, read)) is not None:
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


def _dtypes(inputs: Sequence[Any]) -> list[Any]:
    return [(x.dtype,) if hasattr(x, "dtype") else () for x in inputs]
