"""Takes one source graph through specialising, the passes and an engine."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from recurro.compiler.debug import CODE, GRAPHS, PASSES, trace
from recurro.compiler.variants.history import Read
from recurro.engines.engine import Compiled, Engine
from recurro.ir.dims import Symbol
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ir.guards import Guards
from recurro.ir.signature import Port, Signature
from recurro.ir.source import Source
from recurro.ir.text import to_text
from recurro.ops.verify import verify
from recurro.passes.combine import COMBINE
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.narrow import WEIGHT_DTYPES, narrow_weights
from recurro.passes.simplify import SIMPLIFY
from recurro.passes.specialise import specialise

GRAPH_PASSES: Mapping[str, Callable[[IRGraph, Guards], IRGraph]] = {
    "simplify": SIMPLIFY.apply,
    "combine": COMBINE.apply,
    "dead-code": remove_dead_code,
}
#: Combining comes after the passes that settle how often each value is used.
DEFAULT_PASSES = ("simplify", "dead-code", "combine")
ELEMENTS_SHOWN = 8


def optimised(
    source: Source,
    ports: Sequence[Port],
    hints: Mapping[Symbol, int],
    read: Read | None,
    baked: Mapping[int, Array],
    passes: Sequence[str] | None = None,
    varying: Collection[int] = (),
    precision: str | None = None,
) -> tuple[IRGraph, Signature]:
    """A `precision` of 16 bits rounds the weights."""
    start = time.perf_counter()
    graph, signature = specialise(source, ports, hints, read, baked, varying)
    guards = Guards(hints, signature.guards)
    start = after_pass("specialise", start, graph, guards)
    for name in DEFAULT_PASSES if passes is None else passes:
        graph = GRAPH_PASSES[name](graph, guards)
        start = after_pass(name, start, graph, guards)
    if precision in WEIGHT_DTYPES:
        graph = narrow_weights(graph, guards, WEIGHT_DTYPES[precision], source.graph)
        after_pass("narrow", start, graph, guards)
    outputs = (replace(port, shape=x.shape) for port, x in zip(signature.outputs, graph.outputs, strict=True))
    return graph, Signature(signature.inputs, tuple(outputs), guards.recorded)


def generated(graph: IRGraph, signature: Signature, engine: Engine) -> Compiled:
    start = time.perf_counter()
    compiled = engine.compile(graph, signature)
    trace(PASSES, lambda: f"recurro: {engine.name}: {len(compiled.kernels)} kernels, {_since(start)}")
    trace(GRAPHS, lambda: f"guards: {', '.join(map(str, signature.guards)) or 'none'}")
    trace(CODE, lambda: compiled.code)
    return compiled


def graph_text(graph: IRGraph) -> str:
    return to_text(graph, max_elements=ELEMENTS_SHOWN)


def after_pass(name: str, start: float, graph: IRGraph, guards: Guards) -> float:
    trace(PASSES, lambda: f"recurro: {name}: {sum(1 for _ in graph.walk())} nodes, {_since(start)}")
    trace(GRAPHS, lambda: graph_text(graph))
    if os.environ.get("RECURRO_VERIFY") == "1":
        verify(graph, Guards(guards.hints, guards.recorded))
    return time.perf_counter()


def _since(start: float) -> str:
    return f"{(time.perf_counter() - start) * 1e3:.1f} ms"
