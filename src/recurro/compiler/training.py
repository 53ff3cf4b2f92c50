"""Compiles a source graph for inference, for a forward pass that saves values, and for its backward pass."""

import functools
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from recurro.compiler.devices import Engines
from recurro.compiler.jobs import Job, Layouts, Shapes, Strides
from recurro.compiler.options import Options
from recurro.compiler.pipeline import DEFAULT_PASSES, GRAPH_PASSES, after_pass, optimised
from recurro.engines.engine import Engine
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import Graph, Value
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ir.source import Source
from recurro.passes.differentiate import differentiate

Kind: TypeAlias = Literal["inference", "forward", "backward"]

#: Past these, the oldest is dropped: variants, and the jobs that are remembered by their sizes and strides.
MAX_VARIANTS = 64
_MAX_JOBS = 1024
#: Combining drops the marks that stop gradients.
_PASSES_BEFORE = tuple(name for name in DEFAULT_PASSES if name != "combine")


class Trainable:
    """`wrt` are the positions of the inputs that get gradients. Threads may share it.

    A gradient has its tensor's dtype, or with `wide_gradients` the one that arithmetic on it uses.

    | kind | takes | gives |
    | inference | inputs | outputs |
    | forward | inputs | outputs, saved values |
    | backward | inputs, outputs, saved values, the gradients of the outputs at `seeded` | those of `wrt` |
    """

    def __init__(
        self,
        source: Source,
        wrt: Sequence[int],
        *,
        device: str = "cpu",
        threads: int | None = None,
        recompute: bool = False,
        wide_gradients: bool = False,
    ) -> None:
        self.source, self.wrt, self._recompute, self._wide = source, tuple(wrt), recompute, wide_gradients
        engines = Engines(Options(device, threads, None, {}, (), False))
        self.gpu, self.engine = engines.gpu, engines[engines.default]
        self._variants: tuple[Derivative, ...] = ()
        self._jobs: dict[tuple[object, ...], Job] = {}
        self._lock = threading.RLock()

    def derivative(self, shapes: Shapes) -> "Derivative":
        """The variant for inputs of these shapes. Named dims are symbols in it, but for sizes 0 and 1."""
        with self._lock:
            found = next((x for x in self._variants if x.sizes(shapes) is not None), None)
            if found is None:
                found = Derivative(self.source, shapes, self.wrt, self._recompute, self._wide)
                self._variants = (*self._variants, found)[-MAX_VARIANTS:]
            return found

    def job(
        self,
        kind: Kind,
        shapes: Shapes,
        strides: Strides | None = None,
        seeded: tuple[int, ...] | None = None,
    ) -> Job:
        """By default every float output is seeded."""
        key = (kind, shapes, strides, seeded)
        if (job := self._jobs.get(key)) is None:
            with self._lock:
                derivative = self.derivative(shapes)
                sizes = derivative.sizes(shapes)
                assert sizes is not None
                job = derivative.layouts(kind, seeded, self.engine, sizes).job(sizes, strides)
                self._jobs = dict([*self._jobs.items(), (key, job)][-_MAX_JOBS:])
        return job


class Derivative:
    """One variant's graphs. Making one generates no code."""

    def __init__(
        self, source: Source, shapes: Shapes, wrt: Sequence[int], recompute: bool, wide: bool
    ) -> None:
        self._wide = wide
        ports, hints = _ports(source, shapes)
        try:
            self._graph, self._specialised = optimised(source, ports, hints, None, {}, _PASSES_BEFORE)
        except NeedsDataError as error:
            raise UnsupportedError(f"{error}. Give it as a constant") from None
        self._guards = Guards(hints, self._specialised.guards)
        self._halves = differentiate(self._graph, self._guards, wrt, recompute=recompute) if wrt else None
        self.saved = _ports_for("saved", self._halves.saved if self._halves else ())
        self._layouts: dict[tuple[Kind, tuple[int, ...] | None], list[Layouts]] = {}
        self.signature = Signature(self._specialised.inputs, self._specialised.outputs, self._guards.recorded)

    def sizes(self, shapes: Shapes) -> Mapping[Symbol, int] | None:
        """The symbols' values, or None if the variant does not take inputs of these shapes."""
        return self.signature.match(shapes, shapes.__getitem__)

    def layouts(
        self, kind: Kind, seeded: tuple[int, ...] | None, engine: Engine, sizes: Mapping[Symbol, int]
    ) -> Layouts:
        """A kind's own passes may add guards. What is saved stays the same for the whole variant."""
        built = self._layouts.setdefault((kind, seeded), [])
        if (found := next((x for x in built if x.accepts(sizes)), None)) is None:
            guards = Guards(sizes, self.signature.guards)
            graph, start = self._built(kind, seeded, guards), time.perf_counter()
            for name in DEFAULT_PASSES:
                graph = GRAPH_PASSES[name](graph, guards)
                start = after_pass(name, start, graph, guards)
            inputs = self.signature.inputs
            inputs += _ports_for("input", graph.inputs[len(inputs) :])
            signature = Signature(inputs, _ports_for("output", graph.outputs), guards.recorded)
            built.append(found := Layouts(graph, signature, engine))
        return found

    def _built(self, kind: Kind, seeded: tuple[int, ...] | None, guards: Guards) -> Graph:
        halves = self._halves
        if kind != "backward":
            return halves.forward(guards) if halves and kind == "forward" else self._graph
        assert halves is not None
        return halves.backward(
            guards, list(halves.joint.seeds) if seeded is None else seeded, wide=self._wide
        )


def _ports(source: Source, shapes: Shapes) -> tuple[list[Port], dict[Symbol, int]]:
    hints: dict[Symbol, int] = {}

    @functools.cache
    def general(name: object, size: int) -> Dim:
        if isinstance(name, int) or size < 2:
            return size
        hints[symbol := Symbol(f"s{len(hints)}")] = size
        return symbol.dim

    ports = []
    for n, (info, shape) in enumerate(zip(source.inputs, shapes, strict=True)):
        declared = [None] * len(shape) if info.shape is None else info.shape
        names = [(n, axis) if dim is None else dim for axis, dim in enumerate(declared)]
        ports.append(Port(info.name, DType.of(info.dtype), tuple(map(general, names, shape))))
    return ports, hints


def _ports_for(word: str, values: Sequence[Value]) -> tuple[Port, ...]:
    return tuple(Port(f"{word} {n}", value.dtype, value.shape) for n, value in enumerate(values))
