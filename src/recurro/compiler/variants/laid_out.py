"""Compiles a graph of the Graph API for the strides of its tensors, with a variant for each kind of size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from recurro.compiler.pipeline import generated, optimised
from recurro.engines.engine import Compiled, Engine
from recurro.errors import NeedsDataError, UnsupportedError
from recurro.frontends.graph.boundary import Longest, Terminal
from recurro.frontends.graph.translate import Translation
from recurro.ir.dims import Dim, Symbol
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph
from recurro.ir.signature import Port, Signature
from recurro.ir.strides import dense_strides
from recurro.runtime.locks import CompileLock

#: Past this many, a plan drops its oldest variant.
MAX_VARIANTS = 64
#: The shape of each input. That of a `Longest` holds its value.
Shapes = Sequence[tuple[int, ...]]


def shapes_for(translation: Translation, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """For these values of the named dims, with every row of a ragged tensor at its longest."""

    def number(dim: int | str | None) -> int:
        assert dim is not None
        return sizes[dim] if isinstance(dim, str) else dim

    ragged = [x for x in translation.inputs if isinstance(x, Terminal) and x.extents]
    batches = {x.tensor.ragged_offsets: number(x.extents[0]) for x in ragged}
    shapes: list[tuple[int, ...]] = []
    for port in translation.inputs:
        if isinstance(port, Longest):
            shapes.append((sizes[port.name],))
        elif port.extents:
            shapes.append((number(port.extents[0]) * number(port.extents[1]), *map(number, port.dims[1:])))
        else:
            shapes.append(tuple(batches[port.tensor] + 1 if d is None else number(d) for d in port.dims))
    return shapes


def primitives_for(translation: Translation, shapes: Shapes) -> tuple[IRGraph, Signature]:
    if translation.refusal is not None:
        raise UnsupportedError(translation.refusal)
    symbols: dict[object, Symbol] = {}
    hints: dict[Symbol, int] = {}

    def general(dim: int | str | None, size: int) -> Dim:
        if isinstance(dim, int) or size < 2:
            return size
        symbol = symbols.setdefault(dim or len(symbols), Symbol(f"s{len(symbols)}"))
        hints[symbol] = size
        return symbol.dim

    ports = [
        Port(info.name, DType.I64, (), (general(port.name, shape[0]),))
        if isinstance(port, Longest)
        else Port(info.name, port.dtype, tuple(map(general, port.dims, shape)))
        for port, info, shape in zip(translation.inputs, translation.source.inputs, shapes, strict=True)
    ]
    try:
        graph, signature = optimised(translation.source, ports, hints, None, {})
    except NeedsDataError as error:
        raise UnsupportedError(f"{error}. Give it as a constant") from None
    inputs = tuple(map(_strided, signature.inputs, translation.inputs))
    return graph, Signature(
        inputs, tuple(map(_strided, signature.outputs, translation.outputs)), signature.guards
    )


class Variants:
    """`first` is the graph's primitives for its trial sizes. Threads may share it."""

    def __init__(self, translation: Translation, engine: Engine, first: tuple[IRGraph, Signature]) -> None:
        self.translation, self._engine = translation, engine
        self.compiled: tuple[Compiled, ...] = (generated(*first, engine),)
        self._lock = CompileLock()

    def select(self, shapes: Shapes) -> tuple[Compiled, dict[Symbol, int]]:
        if found := self._find(shapes):
            return found
        with self._lock:
            if not (found := self._find(shapes)):
                compiled = generated(*primitives_for(self.translation, shapes), self._engine)
                self.compiled = (*self.compiled, compiled)[-MAX_VARIANTS:]
                found = self._find(shapes)
            assert found is not None
            return found

    def _find(self, shapes: Shapes) -> tuple[Compiled, dict[Symbol, int]] | None:
        ports = self.translation.inputs
        own = [() if isinstance(port, Longest) else shape for port, shape in zip(ports, shapes, strict=True)]
        for compiled in self.compiled:
            if (sizes := compiled.executable.signature.match(own, shapes.__getitem__)) is not None:
                return compiled, sizes
        return None


def _strided(port: Port, terminal: Terminal | Longest) -> Port:
    if isinstance(terminal, Longest):
        return port
    strides = terminal.strides(port.shape)
    dense = dense_strides(port.shape, range(len(port.shape)))
    is_row_major = all(size == 1 or a == b for size, a, b in zip(port.shape, strides, dense, strict=True))
    return port if is_row_major else replace(port, strides=strides)
