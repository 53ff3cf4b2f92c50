"""Builds typed graphs of primitives, working out at once whatever is known at compile time."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from recurro.errors import ModelError, NeedsDataError, ShapeError
from recurro.ir.dims import MAX_DIMS, Dim, Expr, Shape, Symbol, stride_of, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops.folding import Folder, known_value
from recurro.ops.limits import check_size
from recurro.ops.primitives import (
    Broadcast,
    Cast,
    Constant,
    Conv,
    Dims,
    Matmul,
    Philox,
    Pointwise,
    Primitive,
    Reshape,
    Sized,
    primitive_of,
)
from recurro.ops.primitives.sources import without_repeats
from recurro.ops.ratios import fold_ratios

Operand: TypeAlias = "Tensor | float | Dim"


class StepCounter(Protocol):
    """Stands behind a symbol that numbers the steps of a scan. No node may hold that symbol."""

    symbol: Symbol

    def emit(self, op: Primitive, operands: Sequence[Tensor]) -> Tensor:
        """Builds an op that holds the symbol from ops that do not."""


@dataclass(eq=False)
class Scope:
    """A graph under construction: the outermost one, or a region."""

    parent: Scope | None
    hoists: bool = False
    counters: tuple[StepCounter, ...] = ()
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    #: The tensors of outer scopes that it uses, each with the input that stands for it here.
    captures: dict[Tensor, Value] = field(default_factory=dict)
    literals: dict[Tensor, Value] = field(default_factory=dict)
    #: In the region of a `Sized`: its symbol, and the scalar that the symbol stands for.
    measured: tuple[Symbol, Tensor] | None = None

    def contains(self, tensor: Tensor) -> bool:
        """Whether `tensor` is computed in this graph, or in a region of it."""
        scope = tensor.scope
        while scope is not None and scope is not self:
            scope = scope.parent
        return scope is self


@dataclass(eq=False, slots=True)
class Tensor:
    """A value, as op builders handle it. Its operators broadcast as NumPy's do, and never promote dtypes.

    A tensor known at compile time has no scope: each graph that uses it gets a node of its own, copied
    from `literal`. A builder remembers tensors, so they do not keep it alive: `builder` is a weak proxy.
    """

    builder: Builder
    value: Value
    scope: Scope | None
    literal: Node | None = None

    __array_ufunc__ = None

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> TensorType:
        assert self.value.type is not None
        return self.value.type

    @property
    def guards(self) -> Guards:
        return self.builder.guards

    @property
    def known(self) -> Array | None:
        """Its elements if they are known at compile time: numbers, or dims in an array of objects."""
        return known_value(self.value)

    @property
    def filled_with(self) -> Any:
        """The number or dim that every element is known to be, or None."""
        value = self.value
        while value.producer is not None and value.producer.op in (Broadcast.name, Reshape.name):
            value = value.producer.operands[0]
        known = known_value(value)
        stored = None if known is None else without_repeats(known)
        if stored is None or stored.size == 0 or np.any(stored != stored.flat[0]):
            return None
        return stored.item(0)

    def dims(self, what: str) -> list[Dim]:
        """The elements of an integer tensor that sets sizes. `what` names it in a refusal."""
        if self.dtype.is_float:
            raise ModelError(f"{what}: expected integers, got dtype {self.dtype}")
        return [n if isinstance(n, Expr) else int(n) for n in self.builder.demand(self, what).flat]

    def dim(self, what: str) -> Dim:
        """The one element of such a tensor."""
        if not self.guards.equal(self.type.size, 1):
            raise ShapeError(f"{what}: expected one element, got shape {self.guards.show(self.shape)}")
        return self.dims(what)[0]

    def sizes(self, what: str) -> list[Dim]:
        """Its `dims`, of which none may be negative."""
        sizes = self.dims(what)
        if not all(self.guards.at_least(size, 0) for size in sizes):
            raise ShapeError(f"{what}: expected no negative size, got {self.guards.show(sizes)}")
        return sizes

    def count(self, what: str) -> Dim:
        """Its `dim`, which may not be negative."""
        if not self.guards.at_least(count := self.dim(what), 0):
            raise ShapeError(f"{what}: expected no negative size, got {self.guards.show([count])}")
        return count

    def ints(self, what: str) -> list[int]:
        """Its `dims` as numbers, such as axes. The variant is tied to them."""
        return [self.guards.fix(dim) for dim in self.dims(what)]

    def array(self, what: str) -> Array:
        """The elements of a tensor that shapes the code. The variant is tied to them."""
        known = self.builder.demand(self, what)
        if known.dtype != object:
            return known
        return np.array([self.guards.fix(dim) for dim in known.flat], self.dtype.numpy).reshape(known.shape)

    def __add__(self, other: Operand) -> Tensor:
        return pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return pointwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return pointwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return pointwise("div", other, self)

    def __neg__(self) -> Tensor:
        return pointwise("neg", self)

    def __lt__(self, other: Operand) -> Tensor:
        return pointwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return pointwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return pointwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return pointwise("le", other, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        """Both have rank 2 or more. The result has the dtype in which the sums are kept."""
        return self.builder.matmul(self, other)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value at compile time")


class Builder:
    """Builds one typed graph, with its regions. Its tensors can be used only while it is alive."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        #: The source nodes that new nodes do the work of.
        self.sources: frozenset[int] = frozenset()
        #: What the objects that it holds keep in place of it, so that there is no reference cycle.
        self.proxy: Builder = weakref.proxy(self)
        self._folder, self._scope = Folder(), Scope(None)
        self._outside: dict[Value, Value] = {}
        self._ratios: dict[Value, Array] = {}
        self._measures = 0
        #: What composites have noted in each scope. A scope that held its own tensors would be a cycle.
        self.notes: dict[tuple[Scope, Hashable], Any] = {}

    def input(self, type: TensorType, name: str = "") -> Tensor:
        """A new input of the innermost open graph."""
        check_size(type, self.guards)
        self._scope.inputs.append(Value(type, name))
        return Tensor(self.proxy, self._scope.inputs[-1], self._scope)

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        """From a number, a dim, or an array or nested list of them."""
        array = np.asarray(value)
        if array.dtype == object and any(isinstance(element, Expr) for element in array.flat):
            values = tuple(n if isinstance(n, Expr) else int(n) for n in array.flat)
            if dtype is not None and not dtype.is_integer:
                return self.emit(Cast(dtype), self.constant(array))
            op: Primitive = Dims(values, array.shape, dtype or DType.I64)
        elif dtype is None or array.dtype == dtype.numpy:
            op = Constant(array)
        else:
            with np.errstate(over="ignore"):
                op = Constant(array.astype(dtype.numpy))
        type = op.infer(self.guards)
        assert isinstance(type, TensorType)
        literal = Node(op.name, (), (Value(type),), op.attributes)
        return Tensor(self.proxy, literal.outputs[0], None, literal)

    def resolve(self, tensor: Tensor) -> Array | None:
        """The elements of `tensor`, if they can be known at compile time."""
        known = tensor.known
        if known is None:
            self._discover(tensor)
        return known

    def _discover(self, tensor: Tensor) -> None:
        """Hears of each tensor whose elements an op wants to know, and folding has not found.

        A subclass may raise here, so as to build again with more known.
        """

    def demand(self, tensor: Tensor, what: str) -> Array:
        known = self.resolve(tensor)
        if known is None:
            inputs = frozenset(value.name for value in self.roots(tensor) or ())
            raise NeedsDataError(f"{what} must be known at compile time, but depends on the data", inputs)
        return known

    def lineage(self, tensor: Tensor) -> set[Value]:
        """Its value, and all that it is computed from."""
        seen, pending = {tensor.value}, [tensor.value]
        while pending:
            value = pending.pop()
            fresh = set(value.producer.operands if value.producer else [self.origin(value)]) - seen
            seen |= fresh
            pending += fresh
        return seen

    def roots(self, tensor: Tensor) -> set[Value] | None:
        """The graph inputs that `tensor` is computed from. None if through a region, a product or a draw."""
        lineage = self.lineage(tensor)
        nodes = [value.producer for value in lineage if value.producer is not None]
        if any(node.regions or node.op in (Matmul.name, Conv.name, Philox.name) for node in nodes):
            return None
        return {value for value in lineage if value.producer is None and value not in self._outside}

    def emit(self, op: Primitive, *operands: Tensor) -> Tensor:
        (result,) = self.emit_many(op, operands)
        return result

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """What `a @ b` builds."""
        batch = common_shape(self.guards, a.shape[:-2], b.shape[:-2])
        return self.emit(Matmul(), *(broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)))

    def emit_many(
        self, op: Primitive, operands: Sequence[Tensor], regions: Sequence[IRGraph] = ()
    ) -> list[Tensor]:
        inferred = op.infer(self.guards, *regions, *[x.type for x in operands])
        types = inferred if isinstance(inferred, list) else [inferred]
        for type in types:
            check_size(type, self.guards)
        ratios = None
        if not regions:
            folded = self._folder.fold(op, [x.value for x in operands], types[0], self.guards)
            if folded is None:
                exact = self._fold_ratios(op, operands, types[0])
                folded, ratios = (None, exact) if types[0].dtype.is_float else (exact, None)
            if folded is not None and self._is_linear(folded):
                return [self.constant(folded, types[0].dtype)]
        if counter := self._counter_in(op):
            return [counter.emit(op, operands)]
        operands = list(map(self._at_run_time, operands))
        scope = self._scope
        while scope.hoists and scope.parent is not None and all(x.scope is not scope for x in operands):
            if scope.measured and (regions or _holds(scope.measured[0], op, operands)):
                break
            scope = scope.parent
        inputs = tuple(self._bring(x, scope) for x in operands)
        outputs = tuple(map(Value, types))
        scope.nodes.append(
            Node(op.name, inputs, outputs, op.attributes, tuple(regions), sources=self.sources)
        )
        if ratios is not None:
            self._ratios[outputs[0]] = ratios
        return [Tensor(self.proxy, output, scope) for output in outputs]

    def region(self, *, hoists: bool) -> AbstractContextManager[Scope]:
        """Opens a region. If it `hoists`, work that needs none of its inputs is done outside it."""
        return self.within(Scope(self._scope, hoists, self._scope.counters))

    @contextmanager
    def within(self, scope: Scope) -> Iterator[Scope]:
        """Builds in `scope` for a while."""
        outer, self._scope = self._scope, scope
        try:
            yield scope
        finally:
            self._scope = outer

    def finish(self, outputs: Sequence[Tensor]) -> IRGraph:
        """The innermost open graph. Its inputs are those it was given, then its captures.

        The sizes that were measured in it end here.
        """
        while self._scope.measured:
            outputs = self.unbind(outputs)
        return self._graph(outputs)

    def measure(self, size: Tensor, low: int, high: Dim) -> Dim:
        """A new symbol for an int64 scalar from `low` to `high`, until the open graph is finished."""
        self._measures += 1
        self.bind(symbol := Symbol(f"n{self._measures}", low, high), size)
        return symbol.dim

    def bind(self, symbol: Symbol, size: Tensor) -> None:
        """Opens the region of a `Sized`."""
        self._scope = Scope(self._scope, True, self._scope.counters, measured=(symbol, size))

    def unbind(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Closes the region of a `Sized`, and gives its `outputs` as they are seen from outside."""
        scope = self._scope
        assert scope.measured and scope.parent is not None
        symbol, size = scope.measured
        own = list(dict.fromkeys(x for x in outputs if x.scope is scope or _holds(symbol, None, [x])))
        if any(symbol in symbols_of(dim) for x in own for dim in x.shape):
            raise NeedsDataError("the shape of a result depends on the data")
        graph, self._scope = self._graph(own), scope.parent
        results = self.emit_many(Sized(symbol), [size, *scope.captures], [graph]) if own else []
        seen = dict(zip(own, results, strict=True))
        return [seen.get(x, x) for x in outputs]

    @property
    def scopes(self) -> list[Scope]:
        """The open graphs, from the innermost to the outermost."""
        scopes = [self._scope]
        while scopes[-1].parent is not None:
            scopes.append(scopes[-1].parent)
        return scopes

    def origin(self, value: Value) -> Value:
        """The value of an outer graph that a captured one stands for. Any other is its own origin."""
        return self._outside.get(value, value)

    def _graph(self, outputs: Sequence[Tensor]) -> IRGraph:
        scope = self._scope
        values = tuple(self._bring(self._at_run_time(x), scope) for x in outputs)
        return IRGraph((*scope.inputs, *scope.captures.values()), tuple(scope.nodes), values).pruned()

    def _fold_ratios(self, op: Primitive, operands: Sequence[Tensor], result: TensorType) -> Array | None:
        """For an op that takes dims into floats, or works on such floats."""
        enters = isinstance(op, Cast) and op.dtype.is_float and operands[0].scope is None
        if not (enters or any(x.value in self._ratios for x in operands)):
            return None
        arrays = [array for x in operands if (array := self._ratios.get(x.value, x.known)) is not None]
        is_small = isinstance(result.size, int) and max([result.size, *(x.size for x in arrays)]) <= MAX_DIMS
        return (
            fold_ratios(op, arrays, result.dtype, self.guards)
            if is_small and len(arrays) == len(operands)
            else None
        )

    def _is_linear(self, folded: Array) -> bool:
        """Only what grows evenly with the steps is followed through a scan."""
        steps = [counter.symbol for counter in self._scope.counters] if folded.dtype == object else []
        return all(stride_of(dim, step) is not None for step in steps for dim in folded.flat)

    def _counter_in(self, op: Primitive) -> StepCounter | None:
        return next((c for c in reversed(self._scope.counters) if c.symbol in op.symbols), None)

    def _at_run_time(self, tensor: Tensor) -> Tensor:
        if tensor.scope is not None or not self._scope.counters:
            return tensor
        assert tensor.value.producer is not None
        op = primitive_of(tensor.value.producer)
        counter = self._counter_in(op)
        return tensor if counter is None else counter.emit(op, ())

    def _bring(self, tensor: Tensor, scope: Scope) -> Value:
        if tensor.scope is scope:
            return tensor.value
        if tensor.scope is not None:
            inside = scope.captures.setdefault(tensor, Value(tensor.type))
            self._outside[inside] = tensor.value
            return inside
        if tensor not in scope.literals:
            template = tensor.value.producer
            assert template is not None
            scope.literals[tensor] = Value(tensor.type)
            scope.nodes.append(Node(template.op, (), (scope.literals[tensor],), template.attributes))
        return scope.literals[tensor]


def _holds(symbol: Symbol, op: Primitive | None, operands: Sequence[Tensor]) -> bool:
    """Whether the symbol is in the op's attributes, or among the elements of a known operand."""
    known = (primitive_of(x.literal) for x in operands if x.literal and x.literal.op == Dims.name)
    return any(symbol in each.symbols for each in (op, *known) if each)


def common_shape(guards: Guards, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = list(dict.fromkeys(dim for dim in dims if dim != 1))
        # Sizes that are all 1 in this call are taken to be equal, and not to stay 1.
        if len(sizes) > 1 and not all(guards.agree(dim, sizes[0]) for dim in sizes):
            sizes = [dim for dim in sizes if not guards.equal(dim, 1)]
        if not all(guards.equal(dim, sizes[0]) for dim in sizes):
            raise ShapeError(f"shapes {' and '.join(map(guards.show, shapes))} do not broadcast together")
        result.append(min(sizes, key=lambda dim: isinstance(dim, Expr), default=1))
    return tuple(result)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x if x.shape == tuple(shape) else x.builder.emit(Reshape(tuple(shape)), x)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if x.shape == shape:
        return x
    own = (1,) * (len(shape) - x.rank) + x.shape
    if len(own) == len(shape):
        own = tuple(
            a if x.guards.agree(a, b) or not x.guards.equal(a, 1) else 1
            for a, b in zip(own, shape, strict=True)
        )
    x = reshape(x, own)
    return x if own == tuple(shape) else x.builder.emit(Broadcast(tuple(shape)), x)


def pointwise(function: str, *operands: Operand) -> Tensor:
    """One of the scalar functions. A number or a dim takes the dtype of the last tensor operand."""
    like = next(x for x in reversed(operands) if isinstance(x, Tensor))
    tensors = [x if isinstance(x, Tensor) else like.builder.constant(x, like.dtype) for x in operands]
    shape = common_shape(like.guards, *(x.shape for x in tensors))
    return like.builder.emit(Pointwise(function), *(broadcast_to(x, shape) for x in tensors))
