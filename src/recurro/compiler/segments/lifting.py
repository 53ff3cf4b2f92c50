"""Builds the primitives of a lifted call from those of one frame, by `hoist` or by `batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recurro.compiler.options import Options
from recurro.compiler.pipeline import Pass, Request, Unit
from recurro.compiler.segments.lifts import Lift, UnsteadyStateError
from recurro.compiler.segments.segment import Outline
from recurro.compiler.variants.building import VariantBuilder
from recurro.compiler.variants.key import VariantKey
from recurro.errors import UnsupportedError
from recurro.ir.dims import Symbol, product
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, TensorType
from recurro.ir.guards import Guards
from recurro.ir.signature import LARGE_STATE_BYTES, Port, ReadDims, Signature
from recurro.lower.offsets import nominal
from recurro.ops import primitives as p
from recurro.ops.array import concat, narrow, squeeze, unsqueeze
from recurro.ops.builder import Builder, Tensor, reshape
from recurro.passes.batch import batch, inline
from recurro.passes.batch_rules import Members
from recurro.passes.chunking import Chunking, in_chunks
from recurro.passes.hoist import hoist
from recurro.passes.rules.untangle import untangled

#: A CPU's chunk stays in its cache. A GPU's only has to fill the GPU, and to leave it memory.
CHUNKINGS = {
    "cpu": Chunking(value_bytes=1 << 18, most_rows=96),
    "cuda": Chunking(value_bytes=1 << 27, most_rows=16384, is_parallel=True),
    "reference": Chunking(value_bytes=1 << 22, most_rows=1024),
}
_COUNT, _CAPACITY = Symbol("count", 1), Symbol("capacity", 1)
_PRODUCTS = (p.Matmul.name, p.Conv.name)


class LiftBuilder(VariantBuilder):
    """Builds the variants of a lifted call. `own` outlines the model's call, and `lifted` the lifted one."""

    _narrows = False  # A lift adds ports in terms of the key's symbols, and symbols of its own.

    def __init__(
        self,
        graph: IRGraph,
        own: Outline,
        lifted: Outline,
        lift: Lift,
        options: Options,
        engine: str,
        checked: list[IRGraph],
    ) -> None:
        super().__init__(graph, own.declared, own.output_names, options, engine, checked=checked)
        self._lift, self._names, self._chunking = lift, lifted.output_names, CHUNKINGS[engine]
        self._count, self._device = len(own.input_names), None if engine == "reference" else engine
        self._states = lift.states(self._count, len(own.output_names))
        self._fixed = [n for n in range(self._count) if n not in {*lift.frames, *(x for _, x in lift.pairs)}]

    def _request(
        self, key: VariantKey, read: ReadDims | None, baked: Mapping[int, Array]
    ) -> tuple[Request, tuple[str, Pass]]:
        lift, stacked, counts = self._lift, self._lift.stacked(self._count), dict(self._lift.context)
        varying = [n for n in range(self._count) if n not in self._fixed or n in counts]
        if names := [key.call[n].name for n in varying if n in baked]:
            raise UnsupportedError(f"the elements of {names} shape its code, and change from frame to frame")
        ports = [
            _widened(replace(port, shape=port.shape[n in stacked :]), counts.get(n, 0))
            for n, port in enumerate(key.ports[: self._count])
        ]
        request = Request(self._source(key.call[: self._count]), ports, key.hints, read, baked, varying)
        return request, ("hoist" if lift.across == "time" else "batch", lambda unit: self._many(unit, key))

    def _many(self, unit: Unit, key: VariantKey) -> Unit:
        """Lifts the primitives of one frame to those of many."""
        lift, counts, (frame, signature, guards) = self._lift, dict(self._lift.context), unit[:3]
        ports = [_widened(port, -counts.get(n, 0)) for n, port in enumerate(signature.inputs)]
        ports += (
            replace(tail, shape=(*ports[n].shape[:-1], count))
            for (n, count), tail in zip(lift.context, key.ports[self._count :], strict=False)
        )
        step = self._step(frame, ports, guards)
        ports += (replace(port, shape=()) for port in key.ports[len(ports) :])
        for n in lift.stacked(self._count):
            rows = _CAPACITY if any(n == x for _, x in self._states) else _COUNT
            ports[n] = replace(ports[n], shape=(rows.dim, *ports[n].shape))
        graph = self._lifted(step, ports, guards)
        tables = dict(self._states) if lift.across == "streams" else {}
        named = enumerate(zip(self._names, graph.outputs, strict=True))
        outputs = (Port(name, y.dtype, y.shape, updates=tables.get(n)) for n, (name, y) in named)
        return Unit(graph, Signature(tuple(ports), tuple(outputs)), guards)

    def _step(self, frame: IRGraph, ports: Sequence[Port], guards: Guards) -> IRGraph:
        """The model with its contexts, from (states, frames, fixed inputs) to (states, other outputs)."""
        builder, tails = Builder(guards), []
        order = [*(x for _, x in self._states), *self._lift.frames, *self._fixed]
        inputs = {n: builder.input(TensorType(ports[n].dtype, ports[n].shape)) for n in order}
        for tail, (n, count) in enumerate(self._lift.context, self._count):
            inputs[n] = window = concat([inputs[tail], inputs[n]], -1)
            tails.append(narrow(window, -1, window.shape[-1] - count, count))
        results = [*inline(builder, frame, (inputs[n] for n in range(self._count))), *tails]
        for y, x in self._states:
            if not guards.same_shape(results[y].shape, inputs[x].shape):
                raise UnsteadyStateError(
                    f"state: output {self._names[y]!r} has shape {guards.show(results[y].shape)}, "
                    f"but input {ports[x].name!r} has {guards.show(inputs[x].shape)}"
                )
            results[y] = reshape(results[y], inputs[x].shape)
        return untangled(builder.finish([results[n] for n in self._output_order]), guards)

    @property
    def _output_order(self) -> list[int]:
        states = [y for y, _ in self._states]
        return [*states, *(n for n in range(len(self._names)) if n not in states)]

    def _lifted(self, step: IRGraph, ports: Sequence[Port], guards: Guards) -> IRGraph:
        builder = Builder(guards)
        inputs = [builder.input(TensorType(port.dtype, port.shape), port.name) for port in ports]
        states, frames, fixed = (
            [inputs[n] for n in part]
            for part in ([x for _, x in self._states], self._lift.frames, self._fixed)
        )
        if self._lift.across == "time":
            states, stacks = hoist(builder, step, states, frames, fixed, self._chunking, self._device)
        else:
            states, stacks = _across_streams(
                builder, step, states, [*frames, *inputs[-2:]], fixed, self._chunking
            )
        results = dict(zip(self._output_order, [*states, *stacks], strict=True))
        return builder.finish([results[n] for n in range(len(results))])


def _across_streams(
    builder: Builder,
    step: IRGraph,
    tables: Sequence[Tensor],
    sequences: Sequence[Tensor],
    fixed: Sequence[Tensor],
    chunking: Chunking,
) -> tuple[list[Tensor], list[Tensor]]:
    """Steps many streams, and gives the state tables and the other outputs.

    The last two `sequences` name each stream's row to read and its row to write.
    """
    if any(nominal(product(x.shape[1:])) * x.dtype.itemsize >= LARGE_STATE_BYTES for x in tables):
        step, checked = _checked_ahead(builder, step, len(tables), sequences[:-2])
        sequences = [*checked, *sequences]
    moving, count = len(sequences), len(tables)

    def chunk(inner: Builder, inputs: list[Tensor]) -> list[Tensor]:
        *frames, rows, _ = inputs[:moving]
        own, shared = (*inputs[moving : moving + count], *frames), inputs[moving + count :]
        if rows.shape[0] == 1:
            results = [unsqueeze(y, 0) for y in inline(inner, step, [*(squeeze(x, 0) for x in own), *shared])]
        else:
            results = batch(
                inner, step, [*(Members(x, 0) for x in own), *map(Members, shared)], rows.shape[0]
            )
        return [*results[count:], *results[:count]]

    most, least = chunking.streams(step)
    results = in_chunks(builder, chunk, most, (), sequences, tables, fixed, least)
    return results[len(results) - count :], results[: len(results) - count]


def _checked_ahead(
    builder: Builder, step: IRGraph, states: int, frames: Sequence[Tensor]
) -> tuple[IRGraph, list[Tensor]]:
    """Checks the indices in all the streams' frames first, such as their tokens.

    A stream can update its state in place only if no later one may fail. This gives the step without those
    checks, and their results, which it takes after its states.
    """
    own = step.inputs[states : states + len(frames)]
    products = (y for node in step.nodes if node.regions or node.op in _PRODUCTS for y in node.outputs)
    early = step.following(own) - step.following([*(x for x in step.inputs if x not in own), *products])
    checks = [node for node in step.nodes if node.op == p.Bounded.name and node.outputs[0] in early]
    values = tuple(node.outputs[0] for node in checks)
    checking = IRGraph(own, step.nodes, values).pruned()
    checked = batch(builder, checking, [Members(x, 0) for x in frames], _COUNT.dim)
    inputs = (*step.inputs[:states], *values, *step.inputs[states:])
    return IRGraph(inputs, tuple(x for x in step.nodes if x not in checks), step.outputs).pruned(), checked


def _widened(port: Port, count: int) -> Port:
    return replace(port, shape=(*port.shape[:-1], port.shape[-1] + count)) if count else port
