"""A segment that an engine compiles: finds the variant that accepts a call, or compiles one."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from recurro.compiler.history import History, Read, Shapes
from recurro.compiler.legality import reasons_against_inputs, turned_away
from recurro.compiler.pipeline import compile_variant
from recurro.compiler.report import PlacedKernel
from recurro.compiler.segment import Call, TurnedAwayError
from recurro.compiler.transfers import check_buffer, on_host
from recurro.engines.engine import Compiled, Engine
from recurro.ir.dims import Symbol, evaluate
from recurro.ir.dtype import DType
from recurro.ir.graph import Graph, Value
from recurro.ir.signature import Port
from recurro.ir.source import Source, TensorInfo
from recurro.passes.specialise import NodeError

#: Past this many, a segment drops its oldest variant.
MAX_VARIANTS = 64


@dataclass(frozen=True)
class Variant:
    """`key` holds what a signature does not check."""

    key: Hashable
    compiled: Compiled


class EngineSegment:
    """Threads may share it. They find variants without a lock, and compile one at a time."""

    def __init__(
        self,
        graph: Graph,
        engine: Engine,
        declared: Mapping[Value, TensorInfo],
        named: Shapes,
        output_names: Sequence[str],
    ) -> None:
        self.graph, self.engine = graph, engine
        self.variants: tuple[Variant, ...] = ()
        self.latest: Compiled | None = None
        self._declared, self._output_names = declared, output_names
        self._names = distinct_names(graph.inputs)
        self._history = History(named)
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
            if (outputs := variant.compiled.executable.try_run(feeds)) is not None:
                self.latest = variant.compiled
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
            if (reasons := reasons_against_inputs(self.graph, inputs)) is not None:
                raise TurnedAwayError(reasons)
            self.compile(inputs, read)
            found = self._find(inputs, read)
            assert found is not None
            return found

    def compile(self, inputs: Sequence[Any], read: Read | None) -> None:
        """Adds a variant for arrays of these dtypes and shapes."""
        call = [Port(name, DType.of(x.dtype), x.shape) for name, x in zip(self._names, inputs, strict=True)]
        ports, hints = self._history.generalise(call, read)
        try:
            compiled = compile_variant(self._source(call), ports, hints, read, self.engine)
        except NodeError as error:
            raise turned_away(self.graph, error) from error
        self._history.record(call, read, compiled.executable.signature)
        self.variants = (*self.variants, Variant(_key(inputs), compiled))[-MAX_VARIANTS:]
        self.latest = compiled

    def kernels(self) -> Iterator[PlacedKernel]:
        return (PlacedKernel(self.engine.name, k) for k in (self.latest.kernels if self.latest else ()))

    def _find(self, inputs: Sequence[Any], read: Read) -> tuple[Compiled, dict[Symbol, int]] | None:
        key = _key(inputs)
        for variant in self.variants:
            if variant.key == key:
                sizes = variant.compiled.executable.signature.match([x.shape for x in inputs], read)
                if sizes is not None:
                    self.latest = variant.compiled
                    return variant.compiled, sizes
        return None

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
    return names if len(set(names)) == len(names) else [f"{name}#{n}" for n, name in enumerate(names)]


def _key(inputs: Sequence[Any]) -> Hashable:
    return tuple(getattr(x, "dtype", type(x)) for x in inputs)
