"""Turns a source graph into a typed graph of primitives for inputs of given shapes, in one forward walk."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from recurro.errors import InputError, ShapeError, UnsupportedError
from recurro.ir.dims import MAX_DIMS, Dim, Expr, Symbol, product, stride_of, substitute, symbols_of, terms_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guard, Guards
from recurro.ir.signature import Port, ReadDims, Signature
from recurro.ir.source import Source, TensorInfo
from recurro.ops.builder import Tensor
from recurro.ops.expansion import expand_node
from recurro.ops.folding import known_value
from recurro.ops.primitives import Sort
from recurro.ops.scaled import CompositeBuilder
from recurro.passes.reroll.walking import Rerolling

#: Within one part in so many of a graph's nodes, starting again at once costs less than a second whole walk.
_EARLY_PART = 8


def specialise(
    source: Source,
    inputs: Sequence[Port],
    hints: Mapping[Symbol, int],
    read: ReadDims | None,
    baked: Mapping[int, Array] | None = None,
    varying: Collection[int] = (),
    checked: list[IRGraph] | None = None,
) -> tuple[IRGraph, Signature]:
    """The graph has one input for each port. `hints` are the symbols' values in the call being compiled for.

    The signature's ports may be narrower than those given. Dims that an op needs to be equal are made one.
    A small integer input that shapes the code is pinned to `read(its position)`, unless it has `values`.
    `read` may give symbols, whose values it adds to `hints`.
    The inputs at the positions in `baked` are taken as those constants, which the signature does not check.
    Those at the positions in `varying` are never pinned.
    What `check_declared` gave is taken out of `checked`, and spares the walk if it was for the same inputs.
    An error's `nodes` are the source nodes at fault, outermost first.
    """
    ports = tuple(inputs)
    if checked:
        graph, types = checked.pop(), [TensorType(port.dtype, port.shape) for port in ports]
        if not baked and types == [x.type for x in graph.inputs]:
            return graph, Signature(ports, _outputs(source, graph))
    rolls = True
    while True:
        walk = _Walk(ports, Guards(hints), () if read is None else set(range(len(ports))) - set(varying))
        try:
            graph = walk.run(source.graph, baked or {}, rolls=rolls)
        except _PinInputs as request:
            assert read is not None
            ports = tuple(
                _pinned(port, read(n), walk.guards) if n in request.positions else port
                for n, port in enumerate(ports)
            )
            continue
        except _Unroll:
            rolls = False
            continue
        except _SolveSizes:
            pass
        except ShapeError as error:
            if not _feeds_chose_sizes(source, ports, error.nodes[0]):
                raise
            raise InputError(str(error)).at(*error.nodes) from None
        solved = _solve(walk.guards.recorded, Signature(ports).symbols)
        if not solved:
            break
        ports = tuple(port.substituted(solved) for port in ports)
    return graph, Signature(ports, _outputs(source, graph), walk.guards.recorded)


def check_declared(source: Source) -> IRGraph | None:
    """Raises the ModelError that the model would give for any inputs of its declared shapes, if it finds one.

    It passes over each node that turns on a size not yet known, and over all that follows from that node.
    If the inputs are floats of fixed shapes and it has passed over nothing, it gives the specialised graph.
    """
    walk = _Walk((), Guards(), ())
    rerolling = Rerolling(walk, only_checks=True)
    items = rerolling.items
    for position, (info, value) in enumerate(zip(source.inputs, source.graph.inputs, strict=True)):
        if info.shape is not None and not (info.sequence or info.optional):
            with suppress(UnsupportedError):
                items[value] = walk.input(_declared_type(info, position), info.name)
    for node in rerolling.nodes(source.graph):
        if all(value in items for value in node.operands):
            with suppress(UnsupportedError):
                expand_node(walk, node, items)
    ends, count = (*source.graph.inputs, *source.graph.outputs), len(source.inputs)
    try:
        tensors = [x for value in ends if value in items and isinstance(x := items[value], Tensor)]
    except UnsupportedError:
        return None
    is_fixed = all(x.dtype.is_float and all(isinstance(d, int) for d in x.shape) for x in tensors[:count])
    return walk.finish(tensors[count:]) if is_fixed and len(tensors) == len(ends) else None


class _PinInputs(Exception):
    """Abandons a walk, for one in which the elements of these inputs are known."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


class _SolveSizes(Exception):
    """Abandons a walk that has hardly begun, for one in which the sizes that it has equated are one."""


class _Unroll(Exception):
    """Abandons a walk, for one that leaves repeats as they are, since an op needs to know a step's result."""


class _Walk(CompositeBuilder):
    """The builder for one walk over a source graph."""

    def __init__(self, ports: Sequence[Port], guards: Guards, readable: Collection[int]) -> None:
        super().__init__(guards)
        self._ports = ports
        self._readable = readable
        self._inputs = [self.input(TensorType(port.dtype, port.shape), port.name) for port in ports]
        #: Of the outermost node being expanded: the values that it reads itself, and its number.
        self._direct: set[Value] = set()
        self._position = 0
        self._rerolling = Rerolling(self)

    def run(self, source: IRGraph, baked: Mapping[int, Array], *, rolls: bool) -> IRGraph:
        items = self._rerolling.items
        for value, port, tensor in zip(source.inputs, self._ports, self._inputs, strict=True):
            if port.values is not None:
                elements = np.array(port.values, object).reshape(tuple(map(self.guards.fix, port.shape)))
                tensor = self.constant(elements, port.dtype)
            items[value] = tensor
        items.update((source.inputs[n], self.constant(array)) for n, array in baked.items())
        symbols, seen = Signature(tuple(self._ports)).symbols, 0
        for number, node in enumerate(self._rerolling.nodes(source) if rolls else source.pruned().nodes):
            self._direct = {x.value for value in node.operands if isinstance(x := items[value], Tensor)}
            self._position = min(node.sources, default=0)
            expand_node(self, node, items)
            if symbols and number < len(source.nodes) // _EARLY_PART:
                guards = self.guards.recorded
                if _solve(guards[seen:], symbols):
                    raise _SolveSizes
                seen = len(guards)
        outputs = []
        for value in source.outputs:
            item = items[value]
            if not isinstance(item, Tensor):
                assert value.producer is not None
                reason = (
                    "is a sequence or an optional, which cannot leave a segment for the host or the caller"
                )
                raise UnsupportedError(f"its output {value.name!r} {reason}").at(value.producer)
            outputs.append(item)
        return self.finish(outputs)

    def _discover(self, tensor: Tensor) -> None:
        """Asks for another walk if `tensor` follows from small integer inputs alone."""
        if (doubtful := self._rerolling.doubtful) and not doubtful.isdisjoint(self.lineage(tensor)):
            raise _Unroll
        roots = self.roots(tensor) if self._readable else None
        positions = {n for n, x in enumerate(self._inputs) if roots and x.value in roots}
        if not roots or len(positions) < len(roots) or not all(map(self._is_pinnable, positions)):
            return
        if not any(map(self._weighs_elements, self.lineage(tensor))):
            raise _PinInputs(positions)

    def _weighs_elements(self, value: Value) -> bool:
        """Whether an earlier source node made it by masking or sorting. Pinning the inputs would then take a
        variant for each mask or order, where a cut takes a few in all."""
        node = value.producer
        if node is None or not node.sources or min(node.sources) >= self._position:
            return False
        masks = [x for x in (*node.operands, value) if x.dtype is DType.BOOL and product(x.shape) != 1]
        return bool(masks) or node.op == Sort.name

    def _is_pinnable(self, position: int) -> bool:
        """Pinning fixes the input's shape too. If that varies, a cut keeps the variants fewer."""
        tensor = self._inputs[position]
        size = tensor.type.size
        return (
            position in self._readable
            and not tensor.dtype.is_float
            and self.guards.hint(size) <= MAX_DIMS
            and (isinstance(size, int) or tensor.value in self._direct)
        )


def _outputs(source: Source, graph: IRGraph) -> tuple[Port, ...]:
    results = zip(source.outputs, graph.outputs, strict=True)
    return tuple(Port(info.name, value.dtype, value.shape, _sizes_in(value)) for info, value in results)


def _pinned(port: Port, values: Sequence[Dim], guards: Guards) -> Port:
    return replace(port, shape=tuple(map(guards.hint, port.shape)), values=_dims(values))


def _sizes_in(value: Value) -> tuple[Dim, ...] | None:
    """The elements of a small integer tensor that is known at compile time, as a shape is."""
    known = known_value(value) if value.dtype.is_integer else None
    return None if known is None or known.size > MAX_DIMS else _dims(known.flat)


def _dims(elements: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(x if isinstance(x, Expr) else int(x) for x in elements)


def _solve(guards: Sequence[Guard], symbols: Sequence[Symbol]) -> dict[Symbol, Dim]:
    """Expresses symbols by earlier ones, where the guards equate them."""
    solved: dict[Symbol, Dim] = {}
    for guard in guards:
        gap = substitute(guard.dim, solved) if guard.relation == "==" else 0
        gap //= math.gcd(*(coefficient for _, coefficient in terms_of(gap))) or 1
        for symbol in reversed(symbols):
            if symbol in symbols_of(gap) and (stride := stride_of(gap, symbol)) in (1, -1):
                assert isinstance(stride, int)
                solution = {symbol: symbol.dim - gap * stride}
                solved = {known: substitute(dim, solution) for known, dim in solved.items()} | solution
                break
    return solved


def _feeds_chose_sizes(source: Source, ports: Sequence[Port], node: Node) -> bool:
    """Whether `node` depends on an input whose shape the model leaves open, or whose elements were read."""
    needed = IRGraph((), source.graph.nodes, node.operands).pruned().used()
    return any(
        port.values is not None or info.shape is None or not all(isinstance(dim, int) for dim in info.shape)
        for value, info, port in zip(source.graph.inputs, source.inputs, ports, strict=True)
        if value in needed
    )


def _declared_type(info: TensorInfo, position: int) -> TensorType:
    shape = [
        dim if isinstance(dim, int) else Symbol(f"d{position}_{axis}", low=0).dim
        for axis, dim in enumerate(info.shape or ())
    ]
    return TensorType(DType.of(info.dtype), tuple(shape))
