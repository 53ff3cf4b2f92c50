"""Takes one source graph through specialising, the passes and an engine."""

from collections.abc import Mapping, Sequence

from recurro.compiler.history import Read
from recurro.engines.engine import Compiled, Engine
from recurro.ir.dims import Symbol
from recurro.ir.dtype import Array
from recurro.ir.signature import Port
from recurro.ir.source import Source
from recurro.passes.specialise import specialise


def compile_variant(
    source: Source,
    ports: Sequence[Port],
    hints: Mapping[Symbol, int],
    read: Read | None,
    baked: Mapping[int, Array],
    engine: Engine,
) -> Compiled:
    graph, signature = specialise(source, ports, hints, read, baked)
    return engine.compile(graph, signature)
