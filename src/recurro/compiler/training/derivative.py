"""Builds the graphs of a trainable layer's passes. It is imported only when something is not in the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from recurro.compiler.devices import Engine
from recurro.compiler.pipeline import DEFAULT_PASSES, Request, Unit, generate, graph_text, run_passes
from recurro.compiler.training.passes import Derivative, Differentiation, PassInterface, PassKind, PassName
from recurro.compiler.variants.flops import product_flops
from recurro.compiler.variants.key import VariantKey
from recurro.compiler.variants.legality import needing_no_data
from recurro.engines.engine import Compiled
from recurro.ir.dims import Dim, Symbol, substitute, symbols_of
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ir.source import Source
from recurro.ops.builder import Builder
from recurro.ops.primitives import Scan, primitive_of
from recurro.passes.batch import inline
from recurro.passes.differentiate import differentiate
from recurro.passes.hoist.linear import ChunkTarget
from recurro.passes.single_steps import large_states
from recurro.passes.substitution import with_dims
from recurro.plan.cache import digest_of

#: Combining drops the marks that stop gradients.
_PASSES_BEFORE = DEFAULT_PASSES[: DEFAULT_PASSES.index("combine")]


class PassGraphs:
    """A source graph, specialised for one key and differentiated. `derivative` describes the result."""

    def __init__(self, source: Source, key: VariantKey, how: Differentiation, *, for_gpu: bool) -> None:
        with needing_no_data():
            self._unit = run_passes(
                Request(source, key.ports, key.hints),
                simplifying=_PASSES_BEFORE,
                chunks_for=ChunkTarget("cuda" if for_gpu else "cpu", bool(how.wrt)),
            )
        if for_gpu and not how.wrt and not how.steady:
            self._unit = self._unit._replace(graph=_with_single_steps_inlined(self._unit))
        graph, signature, guards = self._unit[:3]
        self._wide, self._units = how.wide_gradients, dict[object, Unit]()
        self._halves = halves = (
            differentiate(graph, guards, how.wrt, recompute=how.recompute, for_gpu=for_gpu)
            if how.wrt
            else None
        )
        #: The positions of the outputs whose copies are the last of the saved values.
        self._copied = self._outputs_read() if how.copies_outputs else []
        forward = self._graph_of("forward", None)
        scans = [node for node in graph.walk() if node.op == Scan.name]
        ops = [Scan(**node.attributes) for node in scans]
        lengths = {x.name for op in ops for x in symbols_of(op.steps + op.longest)}
        rows = (x.shape[:-1] for node in scans for x in node.outputs[: node.attributes["carries"]])
        held = {x.name for shape in (graph.inputs[0].shape, *rows) for dim in shape for x in symbols_of(dim)}
        singles = [(), *((n,) for n in halves.joint.seeds)] if halves else []
        signature = replace(signature, guards=guards.recorded)
        # Guards may pin a size that has no single value, such as a width that is divided among heads.
        held |= {x.name for x, n in key.hints.items() if not signature.holds({**key.hints, x: 2 * n})}
        self.derivative = Derivative(
            key,
            signature,
            _ports_for("saved", forward.outputs[len(graph.outputs) :]),
            tuple(sorted(lengths)),
            tuple(x.name for op in ops if for_gpu and op.is_packed for x in symbols_of(op.steps)),
            tuple(x.name for x in signature.symbols if x.name not in held | lengths),
            {seeded: halves.unreached(seeded) for seeded in singles if halves},
            digest_of(_text_of(forward), guards.recorded),
        )

    def flops(self, seeded: tuple[int, ...] | None) -> Dim:
        """The arithmetic in the products of the forward pass, or of the backward pass for `seeded`."""
        return product_flops(self._graph_of("inference" if seeded is None else "backward", seeded))

    def interface(self, key: VariantKey, name: PassName, sizes: Mapping[Symbol, int]) -> PassInterface:
        """Describes one pass, as it is built for these values of its symbols."""
        graph, signature = self._pass(name, sizes)[:2]
        used = graph.used()
        unread = frozenset(n for n, x in enumerate(graph.inputs) if x not in used)
        return PassInterface(key._replace(hints=sizes), signature, unread, digest_of(_text_of(graph)))

    def code(self, name: PassName, interface: PassInterface, laid: Signature, engine: Engine) -> Compiled:
        """Compiles the pass that `interface` describes, for arrays with the strides of `laid`."""
        return generate(self._pass(name, interface.key.hints).graph, laid, engine, self._unit.verdicts)

    def _pass(self, name: PassName, sizes: Mapping[Symbol, int]) -> Unit:
        """One pass, ready for an engine. It may add guards of its own, but what is saved stays the same."""
        dims = dict(name.dims)

        def half(_: Unit) -> Unit:
            graph = with_dims(self._graph_of(name.kind, name.seeded), dims)
            left = (replace(x, dim=substitute(x.dim, dims)) for x in self.derivative.signature.guards)
            own = zip(self.derivative.signature.inputs, graph.inputs, strict=False)
            inputs = tuple(replace(port, shape=value.shape) for port, value in own)
            inputs += _ports_for("input", graph.inputs[len(inputs) :])
            guards = Guards(sizes, [x for x in left if symbols_of(x.dim)])
            return Unit(graph, Signature(inputs, _ports_for("output", graph.outputs)), guards)

        if (key := (name, *sizes.values())) not in self._units:
            self._units[key] = run_passes(self._unit, differentiate=half)
        return self._units[key]

    def _graph_of(self, kind: PassKind, seeded: tuple[int, ...] | None) -> IRGraph:
        whole, guards = self._unit.graph, self._own_guards()
        if (halves := self._halves) is None or kind == "inference":
            return whole
        if kind == "forward":
            graph = halves.forward(guards)
            return replace(graph, outputs=(*graph.outputs, *(graph.outputs[n] for n in self._copied)))
        graph = halves.backward(
            guards, list(halves.joint.seeds) if seeded is None else seeded, wide=self._wide
        )
        inputs, first = list(graph.inputs), len(whole.inputs)
        end = first + len(whole.outputs) + len(halves.saved)
        inputs[end:end] = [inputs[first + n] for n in self._copied]
        for n in self._copied:
            inputs[first + n] = Value(inputs[first + n].type)
        return replace(graph, inputs=tuple(inputs))

    def _outputs_read(self) -> list[int]:
        """The positions of the outputs that the backward pass reads."""
        if self._halves is None:
            return []
        graph = self._halves.backward(self._own_guards(), list(self._halves.joint.seeds)).pruned()
        used, whole = graph.used(), self._unit.graph
        return [n for n in range(len(whole.outputs)) if graph.inputs[len(whole.inputs) + n] in used]

    def _own_guards(self) -> Guards:
        """A copy of the guards, for a graph that is made of nodes whose questions have all been asked."""
        return Guards(self._unit.guards.hints, self._unit.guards.recorded)


def _with_single_steps_inlined(unit: Unit) -> IRGraph:
    """A GPU's recurrence would reorder its weights and load them on the chip, all for one step. A large state
    is better off in a recurrence, which reads and writes it once."""
    scans = ((op, x) for x in unit.graph.nodes if isinstance(op := primitive_of(x), Scan))
    if all(large_states(op, x.operands, unit.guards.hint) for op, x in scans if op.is_single_step):
        return unit.graph
    builder = Builder(unit.guards)
    inputs = [builder.input(TensorType(x.dtype, x.shape)) for x in unit.graph.inputs]
    return builder.finish(inline(builder, unit.graph, inputs))


def _text_of(graph: IRGraph) -> str:
    """The graph's text, whatever the process has told NumPy about printing numbers."""
    with np.printoptions(legacy=False):
        return graph_text(graph)


def _ports_for(word: str, values: Sequence[Value]) -> tuple[Port, ...]:
    return tuple(Port(f"{word} {n}", value.dtype, value.shape) for n, value in enumerate(values))
