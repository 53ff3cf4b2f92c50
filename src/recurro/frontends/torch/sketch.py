"""Writes a source graph from arithmetic on terms, as a trace goes along."""

from __future__ import annotations

import functools
import hashlib
import operator
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch

from recurro.errors import UnsupportedError
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, Origin, Value
from recurro.ir.source import Source
from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.composite import COMPOSITES

#: An int or a `torch.SymInt`.
Size: TypeAlias = Any
#: A term, a Python number or a size.
Operand: TypeAlias = Any

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
_DTYPES |= {torch.complex64: DType.F32, torch.complex128: DType.F64}
#: The ops whose results are zero if their first operands are.
_KEEPS_ZEROS = ("expand", "reshape", "slice", "transpose", "squeeze", "unsqueeze", "cast", "stop_gradient")
#: The Python type that each of torch's symbolic numbers stands for.
SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_SIZE_OPS = {"Add": "add", "Mul": "mul", "FloorDiv": "div", "CleanDiv": "div", "Mod": "mod"} | {
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
}


def dtype_of(dtype: torch.dtype) -> DType:
    """For a complex dtype, it is that of its parts."""
    if dtype not in _DTYPES:
        raise UnsupportedError(f"tensors of dtype {dtype} are not supported")
    return _DTYPES[dtype]


def array_of(tensor: torch.Tensor) -> Array:
    """A copy on the host."""
    dtype = dtype_of(tensor.dtype)
    plain = tensor.detach().to("cpu", torch.float32 if dtype is DType.BF16 else tensor.dtype)
    return np.array(plain.numpy(force=True), None if tensor.is_complex() else dtype.numpy, order="C")


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the graph. Where torch has 16-bit floats, it may have float32.

    `depth` counts the regions around it. `like` is the fake tensor that it stands for, if there is one.
    If it was joined from the two `parts` of complex numbers, those are its entries along the last axis.
    """

    sketch: Sketch
    value: Value
    dtype: DType
    depth: int
    like: Any = None
    parts: tuple[Term, Term] | None = None

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.like.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_zero(self) -> bool:
        """Whether it is known to hold only zeros."""
        node = self.value.producer
        while node is not None and node.op in _KEEPS_ZEROS:
            node = node.operands[0].producer
        return node is not None and node.op == "constant" and not np.any(node.attributes["value"])

    def apply(self, op: str, *others: Term | None, **attributes: Any) -> Term:
        """An op whose result has this term's dtype."""
        return self.sketch.emit(op, [self, *others], self.dtype, **attributes)

    def to(self, dtype: DType) -> Term:
        if dtype is self.dtype:
            return self
        return replace(self.sketch.emit("cast", [self], dtype, to=dtype), like=self.like)

    def wide(self) -> Term:
        return self.to(self.dtype.computed_as)

    def detached(self) -> Term:
        parts = self.parts and (self.parts[0].detached(), self.parts[1].detached())
        return replace(self.apply("stop_gradient"), parts=parts) if self.dtype.is_float else self

    def reshaped(self, shape: Sequence[Size]) -> Term:
        sizes = list(shape)
        free = [axis for axis, size in enumerate(sizes) if not is_fixed(size)]
        if len(free) == 1 and all(size != 0 for size in sizes if is_fixed(size)):
            sizes[free[0]] = -1
        return self.apply("reshape", self.sketch.sizes(sizes), allowzero=-1 not in filter(is_fixed, sizes))

    def expanded(self, shape: Sequence[Size]) -> Term:
        return self.apply("expand", self.sketch.sizes(shape))

    def transposed(self, order: Sequence[int]) -> Term:
        return self if list(order) == sorted(order) else self.apply("transpose", perm=tuple(order))

    def unsqueezed(self, *axes: int) -> Term:
        return self.apply("unsqueeze", self.sketch.sizes(axes)) if axes else self

    def squeezed(self, *axes: int) -> Term:
        return self.apply("squeeze", self.sketch.sizes(axes)) if axes else self

    def sliced(self, axis: int, start: Size, end: Size, step: Size = 1) -> Term:
        return self.apply("slice", *(self.sketch.sizes([n]) for n in (start, end, axis, step)))

    def reduced(self, function: str, axes: Sequence[int], keep: bool = True) -> Term:
        return self.apply(f"reduce_{function}", self.sketch.sizes(axes), keepdims=keep) if axes else self

    def pair(self, op: str, other: Operand, result: DType | None = None) -> Term:
        return self.sketch.emit(op, [self, self.sketch.term(other, self.dtype)], result or self.dtype)

    def equals(self, other: Operand) -> Term:
        return self.pair("equal", other, DType.BOOL)

    def __add__(self, other: Operand) -> Term:
        return self.pair("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.pair("sub", other)

    def __mul__(self, other: Operand) -> Term:
        return self.pair("mul", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.pair("div", other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.sketch.term(other, self.dtype) / self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __invert__(self) -> Term:
        return self.apply("logical_not")

    def __and__(self, other: Term) -> Term:
        return self.pair("logical_and", other)

    def __or__(self, other: Term) -> Term:
        return self.pair("logical_or", other)

    def __lt__(self, other: Operand) -> Term:
        return self.pair("less", other, DType.BOOL)

    def __gt__(self, other: Operand) -> Term:
        return self.pair("greater", other, DType.BOOL)


def is_fixed(size: Size) -> bool:
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)


def hint_of(size: Size) -> int:
    """Its value in the call being traced, which asking does not fix."""
    hint = size if isinstance(size, int) else size.node.hint
    if hint is None:
        raise UnsupportedError(
            "a size depends on the data. Under torch.compile, a PackedSequence needs a state or its "
            "sorted_indices (enforce_sorted=False)"
        )
    return int(hint)


def are_alike(a: Value | None, b: Value | None, known: set[Any] | None = None) -> bool:
    """Whether both are made in the same way from the same values. `known` has the pairs that are."""
    known = set() if known is None else known
    if a is b or (a, b) in known:
        return True
    one, other = a and a.producer, b and b.producer
    if not one or not other or one.op != other.op or one.op == "constant" or COMPOSITES[one.op].is_random:
        return False
    known.add((a, b))
    return (
        (one.attributes, one.outputs.index(a), len(one.inputs))
        == (other.attributes, other.outputs.index(b), len(other.inputs))
    ) and all(are_alike(*pair, known) for pair in zip(one.inputs, other.inputs, strict=True))


def where(condition: Term, a: Operand, b: Operand) -> Term:
    """At least one of `a` and `b` is a term, and the last that is gives the dtype."""
    sketch, dtype = condition.sketch, (b if isinstance(b, Term) else a).dtype
    return sketch.emit("where", [condition, sketch.term(a, dtype), sketch.term(b, dtype)], dtype)


def concat(parts: Sequence[Term], axis: int) -> Term:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.wide() for part in parts]
    return parts[0].apply("concat", *parts[1:], axis=axis) if parts[1:] else parts[0]


class Sketch:
    """A graph under construction. Each node goes to the outermost region that has all its operands."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        #: The name and the origin of new nodes: the traced op that they do the work of.
        self.label: tuple[str, Origin | None] = ("", None)
        #: What terms keep in place of it. It holds terms itself, so they would otherwise form a cycle.
        self.proxy: Sketch = weakref.proxy(self)
        self._regions: list[list[Node]] = [[]]
        #: For each region, the depth of the innermost loop's body that it is or lies in.
        self._loops = [0]
        self._constants: dict[tuple[Any, ...], Term] = {}
        self._symbols: dict[Any, tuple[Term, int]] = {}
        #: How many random nodes it has.
        self.draws = 0

    @property
    def depth(self) -> int:
        return len(self._regions) - 1

    def input(self, name: str, like: torch.Tensor) -> Term:
        """A new input of the whole graph."""
        term = Term(self.proxy, Value(name=name), dtype_of(like.dtype), 0, like)
        self.inputs.append(term.value)
        for axis, size in enumerate(like.shape):
            if not is_fixed(size):
                self._symbols.setdefault(size.node.expr, (term, axis))
        return term

    def constant(self, array: Array, name: str = "") -> Term:
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], -1)
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest(), name)
        if key not in self._constants:
            value = Value(name=name)
            self._regions[0].append(Node("constant", (), (value,), {"value": array}))
            self._constants[key] = Term(self.proxy, value, DType.of(array.dtype), 0)
        return self._constants[key]

    def term(self, operand: Operand, dtype: DType) -> Term:
        if isinstance(operand, Term):
            return operand.to(dtype)
        if not is_fixed(operand):
            return self.sizes([operand]).squeezed(0).to(dtype)
        # A symbolic float or bool ties the trace to the sizes that it was made from.
        number = SYMBOLIC.get(type(operand))
        with np.errstate(over="ignore"):
            return self.constant(np.array(number(operand) if number else operand).astype(dtype.numpy))

    def sizes(self, sizes: Sequence[Size]) -> Term:
        """A vector of int64."""
        if all(map(is_fixed, sizes)):
            return self.constant(np.array([int(size) for size in sizes], np.int64))
        return concat([self.sizes([n]) if is_fixed(n) else self._size(n.node.expr) for n in sizes], 0)

    def emit(self, op: str, operands: Sequence[Term | None], dtype: DType, **attributes: Any) -> Term:
        return self.emit_many(op, operands, [dtype], **attributes)[0]

    def emit_many(
        self, op: str, operands: Sequence[Term | None], dtypes: Sequence[DType], **attributes: Any
    ) -> list[Term]:
        depth = max((x.depth for x in operands if x is not None), default=0)
        return self._add(op, operands, dtypes, attributes, depth)

    def emit_draw(self, op: str, like: Term, dtype: DType) -> Term:
        """A random op. It goes to the innermost loop's body, since each step draws anew."""
        self.draws += 1
        return self._add(op, [like], [dtype], {"dtype": dtype}, self._loops[-1])[0]

    @contextmanager
    def region(self, *, is_loop: bool = True) -> Iterator[OpenGraph]:
        self._regions.append([])
        self._loops.append(self.depth if is_loop else self._loops[-1])
        try:
            yield OpenGraph(self, self._regions[-1])
        finally:
            self._regions.pop()
            self._loops.pop()

    def emit_region(
        self,
        op: str,
        operands: Sequence[Term | None],
        dtypes: Sequence[DType],
        body: ClosedGraph,
        **attributes: Any,
    ) -> list[Term]:
        return self._add(op, operands, dtypes, attributes, self.depth, body)

    def finish(self, outputs: Sequence[Term]) -> IRGraph:
        graph = IRGraph(tuple(self.inputs), tuple(self._regions[0]), tuple(x.value for x in outputs)).pruned()
        graph.number_sources()
        return graph

    def _add(
        self,
        op: str,
        operands: Sequence[Term | None],
        dtypes: Sequence[DType],
        attributes: dict[str, Any],
        depth: int,
        body: ClosedGraph | None = None,
    ) -> list[Term]:
        regions, captured = ((), ()) if body is None else ((body.graph,), body.captured)
        inputs = (*(None if x is None else x.value for x in operands), *captured)
        outputs = tuple(Value() for _ in dtypes)
        checked, (name, origin) = COMPOSITES[op].checked_attributes(attributes), self.label
        node = Node(op, inputs, outputs, checked, regions, name, captures=len(captured), origin=origin)
        self._regions[depth].append(node)
        return [Term(self.proxy, value, dtype, depth) for value, dtype in zip(outputs, dtypes, strict=True)]

    def _size(self, expression: Any) -> Term:
        """A sympy expression of the inputs' sizes, as a vector of one element."""
        if expression.is_Integer:
            return self.sizes([int(expression)])
        if expression in self._symbols:
            term, axis = self._symbols[expression]
            return self.emit("shape", [term], DType.I64, start=axis, end=axis + 1)
        parts, kind = [self._size(part) for part in expression.args], type(expression).__name__
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(operator.mul, parts[:1] * int(expression.exp))
        if kind not in _SIZE_OPS:
            raise UnsupportedError(f"a size is {expression}, which recurro cannot compute")
        return functools.reduce(lambda a, b: a.apply(_SIZE_OPS[kind], b), parts)


@dataclass(frozen=True)
class ClosedGraph:
    """A closed graph, whose last inputs stand for the `captured` values."""

    graph: IRGraph
    captured: Sequence[Value]


class OpenGraph:
    def __init__(self, sketch: Sketch, nodes: list[Node]) -> None:
        self._sketch, self._nodes = sketch, nodes
        self._inputs: list[Value] = []

    def input(self, dtype: DType) -> Term:
        self._inputs.append(Value())
        return Term(self._sketch.proxy, self._inputs[-1], dtype, self._sketch.depth)

    def close(self, outputs: Sequence[Term]) -> ClosedGraph:
        graph = IRGraph(tuple(self._inputs), tuple(self._nodes), tuple(x.value for x in outputs)).pruned()
        return ClosedGraph(*graph.closed())


def digest(source: Source) -> str:
    """Equal for sources that are the same, node for node."""
    hasher = hashlib.sha256()
    for parts in ((source.inputs, source.outputs), *_described(source.graph, {})):
        hasher.update(repr(parts).encode())
    return hasher.hexdigest()


def _described(graph: IRGraph, numbers: dict[Value | None, int]) -> Iterator[tuple[Any, ...]]:
    def listed(values: Sequence[Value | None]) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    yield (listed(graph.inputs),)
    for node in graph.nodes:
        yield node.op, node.name, listed(node.inputs), node.captures, listed(node.outputs)
        for name, x in node.attributes.items():
            yield name, *((x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else (x,))
        for region in node.regions:
            yield from _described(region, numbers)
    yield (listed(graph.outputs),)
