"""The reference engine, which runs each primitive's NumPy meaning and is the judge of the other engines."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from recurro.engines.engine import Compiled, KernelReport
from recurro.ir.dims import Symbol, as_symbol
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.signature import Signature
from recurro.ops.primitives import Constant, Dims, Sized, primitive_of


class ReferenceEngine:
    name = "reference"

    def compile(self, graph: IRGraph, signature: Signature) -> Compiled:
        kernels = (
            KernelReport(f"{node.op}_{number}", node.op, _all_sources(node))
            for number, node in enumerate(_working_nodes(graph))
        )
        return Compiled(ReferenceExecutable(graph, signature), tuple(kernels))


class ReferenceExecutable:
    def __init__(self, graph: IRGraph, signature: Signature) -> None:
        self.graph, self.signature = graph, signature

    def try_run(self, feeds: Any) -> None:
        """There is no short way in."""

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[Symbol, int], out: Sequence[Any], stream: int | None
    ) -> list[Array]:
        outputs = []
        for result, buffer in zip(Interpreter(self.graph, sizes)(inputs), out, strict=True):
            outputs.append(np.empty(result.shape, result.dtype) if buffer is None else buffer)
            np.copyto(outputs[-1], result, casting="no")
        return outputs

    def workspace_size(self, sizes: Mapping[Symbol, int]) -> int:
        """NumPy takes its own memory."""
        return 0

    def run_in(
        self,
        workspace: Any,
        inputs: Sequence[Any],
        sizes: Mapping[Symbol, int],
        out: Sequence[Any],
        stream: int | None,
    ) -> None:
        self.run(inputs, sizes, out, stream)

    def profile(self, inputs: Sequence[Array], sizes: Mapping[Symbol, int]) -> list[float]:
        seconds: dict[Node, float] = {}
        Interpreter(self.graph, sizes)(inputs, seconds)
        return [seconds[node] for node in _working_nodes(self.graph)]

    def synchronize(self) -> None:
        """No work is ever left in flight."""


class Interpreter:
    """A graph of primitives as a function on arrays, for one value of each symbol."""

    def __init__(self, graph: IRGraph, sizes: Mapping[Symbol, int]) -> None:
        self._graph = graph
        self._meanings: list[Callable[..., Array | list[Array]]] = [
            partial(primitive_of(node).with_sizes(sizes).evaluate, *_regions_of(node, sizes))
            for node in graph.nodes
        ]
        last_user = {value: node for node in graph.nodes for value in node.operands}
        kept = set(graph.outputs)
        self._spent = [{x for x in n.operands if last_user[x] is n and x not in kept} for n in graph.nodes]

    def __call__(self, inputs: Sequence[Array], seconds: dict[Node, float] | None = None) -> list[Array]:
        """The results may alias the inputs and the constants. `seconds` gets each node's time."""
        arrays: dict[Value, Array] = dict(zip(self._graph.inputs, inputs, strict=True))
        for node, meaning, spent in zip(self._graph.nodes, self._meanings, self._spent, strict=True):
            start = time.perf_counter()
            results = meaning(*(arrays[value] for value in node.operands))
            if seconds is not None:
                seconds[node] = time.perf_counter() - start
            arrays.update(zip(node.outputs, results if isinstance(results, list) else [results], strict=True))
            for value in spent:
                del arrays[value]
        return [arrays[value] for value in self._graph.outputs]


def _regions_of(node: Node, sizes: Mapping[Symbol, int]) -> list[Callable[..., Any]]:
    if node.op == Sized.name:
        symbol, (body,) = node.attributes["symbol"], node.regions
        return [lru_cache(lambda size: Interpreter(body, {**sizes, symbol: size}))]
    return [_as_function(region, sizes) for region in node.regions]


def _as_function(region: IRGraph, sizes: Mapping[Symbol, int]) -> Callable[[Sequence[Array]], list[Array]]:
    """A region may count the rows of its inputs with a symbol of its own."""
    leading = ((as_symbol(x.shape[0]), n) for n, x in enumerate(region.inputs) if x.shape)
    own = {symbol: n for symbol, n in leading if symbol is not None and symbol not in sizes}
    if not own:
        return Interpreter(region, sizes)
    return lambda inputs: Interpreter(region, {**sizes, **{s: len(inputs[n]) for s, n in own.items()}})(
        inputs
    )


def _working_nodes(graph: IRGraph) -> list[Node]:
    return [node for node in graph.nodes if node.op not in (Constant.name, Dims.name)]


def _all_sources(node: Node) -> frozenset[int]:
    return node.sources.union(*(inner.sources for region in node.regions for inner in region.walk()))
