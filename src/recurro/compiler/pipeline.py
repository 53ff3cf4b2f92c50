"""Takes one source graph through specialising, the passes and an engine."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from recurro.compiler.debug import CODE, PASSES, trace
from recurro.compiler.history import Read
from recurro.engines.engine import Compiled, Engine
from recurro.ir.dims import Symbol
from recurro.ir.graph import Graph
from recurro.ir.signature import Port
from recurro.ir.source import Source
from recurro.passes.specialise import specialise


def compile_variant(
    source: Source, ports: Sequence[Port], hints: Mapping[Symbol, int], read: Read | None, engine: Engine
) -> Compiled:
    graph, signature = specialise(source, ports, hints, read)
    return engine.compile(graph, signature)
