"""Compiles a source graph for inference, for a forward pass that saves values, and for its backward pass."""

import functools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from recurro.compiler.devices import Engines
from recurro.compiler.options import Options
from recurro.compiler.pipeline import DEFAULT_PASSES, GRAPH_PASSES, after_pass, optimised
from recurro.compiler.variants.flops import product_flops
from recurro.compiler.variants.jobs import Job, Layouts, Shapes, Strides
from recurro.engines.engine import Engine
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.ir.dims import Dim, Symbol, as_symbol, evaluate, substitute, symbols_of
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Value
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ir.source import Source
from recurro.ops.primitives import Scan
from recurro.passes.differentiate import differentiate
from recurro.passes.substitution import with_dims
from recurro.runtime.interrupts import Lock

Kind: TypeAlias = Literal["inference", "forward", "backward"]

#: Past these, the oldest is dropped: variants, and the jobs that are remembered by their sizes and strides.
MAX_VARIANTS = 64
_MAX_JOBS = 1024
#: This many batch sizes get code of their own. Later ones share that of the next power of two.
_FIXED_BATCHES = 4
#: Combining drops the marks that stop gradients.
_PASSES_BEFORE = tuple(name for name in DEFAULT_PASSES if name != "combine")


class Trainable:
    """`wrt` are the positions of the inputs that get gradients. Threads may share it.

    A gradient has its tensor's dtype, or with `wide_gradients` the one that arithmetic on it uses.
    The inputs at `steady` are packed by a job's `setup`, and not in each call.
    If it `copies_outputs`, those that the backward pass needs are among the saved values too, and it reads
    them there. The caller may then write to the outputs.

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
        steady: Collection[int] = (),
        copies_outputs: bool = False,
    ) -> None:
        self.source, self.wrt, self._recompute, self._wide = source, tuple(wrt), recompute, wide_gradients
        self._steady, self._copies_outputs = frozenset(steady), copies_outputs
        engines = Engines(Options(device, threads, None, {}, (), False))
        self.gpu, self.engine = engines.gpu, engines[engines.default]
        self._variants: tuple[Derivative, ...] = ()
        self._jobs: dict[tuple[object, ...], Job] = {}
        self._lock = Lock()

    def derivative(self, shapes: Shapes) -> "Derivative":
        """The variant for inputs of these shapes. Named dims are symbols in it, but for sizes 0 and 1."""
        with self._lock:
            found = next((x for x in self._variants if x.sizes(shapes) is not None), None)
            if found is None:
                found = Derivative(
                    self.source,
                    *_ports(self.source, shapes, self._steady),
                    self.wrt,
                    recompute=self._recompute,
                    wide=self._wide,
                    for_gpu=self.gpu is not None,
                    copies_outputs=self._copies_outputs,
                )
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
                layouts, sizes = self.derivative(shapes).layouts(kind, seeded, self.engine, shapes)
                job = layouts.job(sizes, strides)
                self._jobs = dict([*self._jobs.items(), (key, job)][-_MAX_JOBS:])
        return job

    def unread(self, shapes: Shapes) -> frozenset[int]:
        """The positions of the backward pass's inputs that it never looks at. It generates no code."""
        with self._lock:
            return self.derivative(shapes).layouts("backward", None, self.engine, shapes)[0].unread


class Derivative:
    """One variant's graphs. Making one generates no code."""

    def __init__(
        self,
        source: Source,
        ports: Sequence[Port],
        hints: Mapping[Symbol, int],
        wrt: Sequence[int],
        *,
        recompute: bool,
        wide: bool,
        for_gpu: bool,
        copies_outputs: bool,
    ) -> None:
        self._wide = wide
        try:
            self._graph, self._specialised = optimised(source, ports, hints, None, {}, _PASSES_BEFORE)
        except NeedsDataError as error:
            raise UnsupportedError(f"{error}. Give it as a constant") from None
        self._guards = Guards(hints, self._specialised.guards)
        self._halves = (
            differentiate(self._graph, self._guards, wrt, recompute=recompute, for_gpu=for_gpu)
            if wrt
            else None
        )
        #: The positions of the outputs whose copies are the last of the saved values.
        self._copied = self._outputs_read() if self._halves and copies_outputs else []
        copies = [self._graph.outputs[n] for n in self._copied]
        self.saved = _ports_for("saved", [*self._halves.saved, *copies] if self._halves else ())
        self._layouts: dict[tuple[object, ...], list[Layouts]] = {}
        self._unreached: dict[tuple[int, ...], frozenset[int]] = {}
        scans = (node for node in self._graph.walk() if node.op == Scan.name)
        self._lengths = {symbol for node in scans for symbol in symbols_of(node.attributes["steps"])}
        self._fixed: list[dict[Symbol, int]] = []
        self.signature = Signature(self._specialised.inputs, self._specialised.outputs, self._guards.recorded)

    def sizes(self, shapes: Shapes) -> Mapping[Symbol, int] | None:
        """The symbols' values, or None if the variant does not take inputs of these shapes."""
        return self.signature.match(shapes, shapes.__getitem__)

    def unreached(self, seeded: tuple[int, ...]) -> frozenset[int]:
        """The positions of the inputs whose gradients are zero because only these outputs have any."""
        if (found := self._unreached.get(seeded)) is None:
            assert self._halves is not None
            found = self._unreached[seeded] = self._halves.unreached(seeded)
        return found

    def flops(self, shapes: Shapes, seeded: tuple[int, ...] | None) -> int:
        """The arithmetic in the products of the forward pass, or of the backward pass for `seeded`."""
        sizes = self.sizes(shapes)
        assert sizes is not None
        graph = self._graph if seeded is None else self._built("backward", seeded, self._own_guards())
        return int(evaluate(product_flops(graph), sizes))

    def layouts(
        self, kind: Kind, seeded: tuple[int, ...] | None, engine: Engine, shapes: Shapes
    ) -> tuple[Layouts, Mapping[Symbol, int]]:
        """With the values of its symbols.

        A kind's own passes may add guards. What is saved stays the same for the whole variant.
        """
        sizes = self.sizes(shapes)
        assert sizes is not None
        dims = self._tuned_for(sizes)
        sizes = {symbol: size for old, size in sizes.items() if (symbol := as_symbol(dims.get(old, old.dim)))}
        built = self._layouts.setdefault((kind, seeded, *dims.values()), [])
        if (found := next((x for x in built if x.accepts(sizes)), None)) is None:
            graph = with_dims(self._built(kind, seeded, self._guards), dims)
            left = (replace(guard, dim=substitute(guard.dim, dims)) for guard in self.signature.guards)
            guards, start = Guards(sizes, [x for x in left if symbols_of(x.dim)]), time.perf_counter()
            for name in DEFAULT_PASSES:
                graph = GRAPH_PASSES[name](graph, guards)
                start = after_pass(name, start, graph, guards)
            own = zip(self.signature.inputs, graph.inputs, strict=False)
            inputs = tuple(replace(port, shape=value.shape) for port, value in own)
            inputs += _ports_for("input", graph.inputs[len(inputs) :])
            signature = Signature(inputs, _ports_for("output", graph.outputs), guards.recorded)
            built.append(found := Layouts(graph, signature, engine))
        return found, sizes

    def _tuned_for(self, sizes: Mapping[Symbol, int]) -> dict[Symbol, Dim]:
        """Lengths change from call to call, but the other sizes seldom do, and schedules turn on them."""
        others = {symbol: size for symbol, size in sizes.items() if symbol not in self._lengths}
        if others not in self._fixed and len(self._fixed) < _FIXED_BATCHES:
            self._fixed.append(others)
        if others in self._fixed:
            return dict(others)
        return {x: replace(x, likely=1 << (size - 1).bit_length()).dim for x, size in others.items()}

    def _built(self, kind: Kind, seeded: tuple[int, ...] | None, guards: Guards) -> IRGraph:
        if (halves := self._halves) is None or kind == "inference":
            return self._graph
        if kind == "forward":
            graph = halves.forward(guards)
            return replace(graph, outputs=(*graph.outputs, *(graph.outputs[n] for n in self._copied)))
        graph = halves.backward(
            guards, list(halves.joint.seeds) if seeded is None else seeded, wide=self._wide
        )
        inputs, first = list(graph.inputs), len(self._graph.inputs)
        end = first + len(self._graph.outputs) + len(halves.saved)
        inputs[end:end] = [inputs[first + n] for n in self._copied]
        for n in self._copied:
            inputs[first + n] = Value(inputs[first + n].type)
        return replace(graph, inputs=tuple(inputs))

    def _outputs_read(self) -> list[int]:
        """The positions of the outputs that the backward pass reads."""
        assert self._halves is not None
        graph = self._halves.backward(self._own_guards(), list(self._halves.joint.seeds)).pruned()
        used, first = graph.used(), len(self._graph.inputs)
        return [n for n in range(len(self._graph.outputs)) if graph.inputs[first + n] in used]

    def _own_guards(self) -> Guards:
        """Guards for a graph that is only looked at, whose questions must bind no call."""
        return Guards(self._guards.hints, self._guards.recorded)


def _ports(source: Source, shapes: Shapes, steady: Collection[int]) -> tuple[list[Port], dict[Symbol, int]]:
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
        ports.append(
            Port(info.name, DType.of(info.dtype), tuple(map(general, names, shape)), steady=n in steady)
        )
    return ports, hints


def _ports_for(word: str, values: Sequence[Value]) -> tuple[Port, ...]:
    return tuple(Port(f"{word} {n}", value.dtype, value.shape) for n, value in enumerate(values))
