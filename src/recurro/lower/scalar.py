"""The expression that a kernel computes for each element, and the memory that it touches.

Expressions are interned: two with the same structure are the same object, so common parts are found by `is`.
A 16-bit float is held as float32. Loading widens it, storing rounds it, and so does `Convert`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal

from recurro.ir.dims import Dim, Expr, Symbol, provably_nonnegative, substitute, symbols_of
from recurro.ir.dtype import Array, DType
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS


def new_axis(name: str, extent: Dim) -> Symbol:
    """An axis is a symbol that runs from 0 to its extent less one."""
    return Symbol(name, 0, extent - 1)


def extent(axis: Symbol) -> Dim:
    return axis.high + 1


def position(axis: Symbol) -> Dim:
    """What stands for an axis in expressions: itself, or 0 if it has no other value."""
    return 0 if axis.high == 0 else axis.dim


def moving(*axes: Symbol) -> tuple[Symbol, ...]:
    """Those that need a loop."""
    return tuple(axis for axis in axes if axis.high != 0)


@dataclass(eq=False)
class Buffer:
    """A flat run of `size` elements. A bool takes one byte.

    An input or output is the caller's array number `position`, counting inputs and then outputs. A constant
    has flat `data`. Scratch lies in the arena.
    """

    dtype: DType
    size: Dim
    role: Literal["input", "output", "constant", "scratch"] = "scratch"
    position: int = -1
    data: Array | None = field(default=None, repr=False)
    #: Names the `data`, in a model so large that its weights are packed once for all its variants.
    digest: str = ""
    #: The length of its rows, if it was made for a tensor. It affects only speed.
    width: Dim = 1


@dataclass(eq=False)
class Slot:
    """A value inside a recurrence: `width` elements for each group and row, written once in each step."""

    dtype: DType
    width: Dim


#: Not a WeakValueDictionary: its callback is Python code, in which a Ctrl-C is lost. These run none, since a
#: frozenset keeps its hash.
_INTERNED: dict[frozenset[tuple[Any, ...]], weakref.ref[Any]] = {}
#: It is bound to each key as a method, which is one object for the collector to walk where a partial is two.
_forget = _INTERNED.pop


class _Interned(type):
    def __call__(cls, *parts: Any) -> Any:
        # 0.0 equals -0.0, and NaN does not equal itself, so floats are told apart by their text.
        key = frozenset([(cls, *[repr(part) if isinstance(part, float) else part for part in parts])])
        if (known := _INTERNED.get(key)) is None or (scalar := known()) is None:
            scalar = super().__call__(*parts)
            children = tuple([item for item in _flat(parts) if isinstance(item, Scalar)])
            vars(scalar).update(parts=parts, children=children)
            _INTERNED[key] = weakref.ref(scalar, MethodType(_forget, key))
        return scalar


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=_Interned):
    """Its fields are its `parts`, given by position. The expressions among them are its `children`."""

    if TYPE_CHECKING:

        @property
        def parts(self) -> tuple[Any, ...]: ...

        @property
        def children(self) -> tuple[Scalar, ...]: ...

    @cached_property
    def dtype(self) -> DType:
        """The type that it is held in."""
        return self.children[-1].dtype

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The axes and sizes that its value depends on."""
        items = _flat(self.parts)
        sets = [item.symbols for item in items if isinstance(item, (Scalar, Expr))]
        used = sets[0] if len(sets) == 1 else frozenset().union(*sets)
        bound = [item for item in items if isinstance(item, Symbol)]
        return used.difference(bound).union(*(symbols_of(x.high) for x in bound)) if bound else used

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)


@dataclass(frozen=True, eq=False)
class Number(Scalar):
    value: float
    type: DType

    @cached_property
    def dtype(self) -> DType:
        return self.type.computed_as


@dataclass(frozen=True, eq=False)
class Position(Scalar):
    """The value of an index or a size."""

    index: Dim

    @cached_property
    def dtype(self) -> DType:
        return DType.I64


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    buffer: Buffer
    offset: Dim

    @cached_property
    def dtype(self) -> DType:
        return self.buffer.dtype.computed_as


@dataclass(frozen=True, eq=False)
class Read(Scalar):
    """An element of a slot, in the group and row being computed. `symbols` does not list those two axes."""

    slot: Slot
    unit: Dim

    @cached_property
    def dtype(self) -> DType:
        return self.slot.dtype.computed_as


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """One of the scalar functions."""

    function: str
    operands: tuple[Scalar, ...]

    @cached_property
    def dtype(self) -> DType:
        return DType.BOOL if SCALAR_FUNCTIONS[self.function].compares else self.operands[-1].dtype


@dataclass(frozen=True, eq=False)
class Convert(Scalar):
    operand: Scalar
    type: DType

    @cached_property
    def dtype(self) -> DType:
        return self.type.computed_as


@dataclass(frozen=True, eq=False)
class Widened(Convert):
    """A conversion of weights that are packed in the wide type, though the narrow one would hold them."""


@dataclass(frozen=True, eq=False)
class Choose(Scalar):
    """`inside` where no condition is negative, else `outside`. The other one must not touch memory."""

    conditions: tuple[Dim, ...]
    inside: Scalar
    outside: Scalar


@dataclass(frozen=True, eq=False)
class Let(Scalar):
    """`body`, with `symbol` standing for an int64 from the data that is known to be within its bounds."""

    symbol: Symbol
    index: Scalar
    body: Scalar


@dataclass(frozen=True, eq=False)
class Check(Scalar):
    """An int64 clamped to low..high. If that changes it, the call fails with `out_of_range(what, ...)`."""

    operand: Scalar
    low: Dim
    high: Dim
    what: str


@dataclass(frozen=True, eq=False)
class Fold(Scalar):
    """`body` combined over `axes` by add, mul, min or max, in any fixed order."""

    function: str
    axes: tuple[Symbol, ...]
    body: Scalar


@dataclass(frozen=True, eq=False)
class Dot(Scalar):
    """A sum of products, while kernels are being fused. Engines see it as a `Sum` and a `Product`."""

    axes: tuple[Symbol, ...]
    valid: tuple[Dim, ...]
    operand: Scalar
    weight: Scalar
    convolves: bool

    @cached_property
    def dtype(self) -> DType:
        return self.operand.dtype.accumulated_as


@dataclass(frozen=True, eq=False)
class Sum(Scalar):
    """An accumulator: `start`, plus what each of the kernel's products adds to it.

    `start` holds no other sum. `symbols` lists only its symbols, though the value varies along every axis.
    """

    number: int
    start: Scalar


def choose(conditions: Iterable[Dim], inside: Scalar, outside: Scalar) -> Scalar:
    """`Choose`, less what the bounds of the axes already settle."""
    undecided = tuple(dict.fromkeys(c for c in conditions if not provably_nonnegative(c)))
    if any(provably_nonnegative(-1 - condition) for condition in undecided):
        return outside
    return Choose(undecided, inside, outside) if undecided and inside is not outside else inside


def chooses_a_load(x: Scalar) -> bool:
    """Whether it is a `Choose` of one condition, each side of which only converts a load or a number."""
    if not isinstance(x, Choose) or len(x.conditions) > 1:
        return False
    return all(isinstance(part, Convert | Load | Number) for part in walk(x.children))


def choose_among(index: Dim, values: Sequence[Scalar]) -> Scalar:
    """The value at that index."""
    *others, result = values
    for n, other in reversed(list(enumerate(others))):
        result = choose([n - index], other, result)
    return result


def walk(roots: Iterable[Scalar]) -> list[Scalar]:
    """Each distinct expression under `roots`, after its children."""
    return list(_visit(roots, {}))


def _visit(scalars: Iterable[Scalar], done: dict[Scalar, None]) -> dict[Scalar, None]:
    for scalar in scalars:
        if scalar not in done:
            (_visit(scalar.children, done) if scalar.children else done)[scalar] = None
    return done


class Rewriter:
    """Rebuilds expressions from the leaves up, with `axes` substituted in every index, and each rebuilt
    expression passed through `replace`. The results for some expressions may be `given`; it adds to them."""

    def __init__(
        self,
        axes: Mapping[Symbol, Dim] | None = None,
        replace: Callable[[Scalar], Scalar] | None = None,
        given: dict[Scalar, Scalar] | None = None,
    ) -> None:
        self._axes = axes or {}
        self._replace = replace
        self._done = {} if given is None else given

    def __call__(self, scalar: Scalar) -> Scalar:
        if scalar not in self._done:
            for child in scalar.children:
                self(child)
            parts = tuple(map(self._part, scalar.parts))
            rebuilt = scalar if parts == scalar.parts else type(scalar)(*parts)
            if isinstance(rebuilt, Choose) and rebuilt is not scalar:
                rebuilt = choose(rebuilt.conditions, rebuilt.inside, rebuilt.outside)
            self._done[scalar] = rebuilt if self._replace is None else self._replace(rebuilt)
        return self._done[scalar]

    def index(self, dim: Dim) -> Dim:
        return substitute(dim, self._axes)

    def _part(self, part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(self._part, part))
        if isinstance(part, Expr):
            return self.index(part)
        return self._done[part] if isinstance(part, Scalar) else part


def _flat(parts: tuple[Any, ...]) -> list[Any]:
    return [item for part in parts for item in (part if isinstance(part, tuple) else (part,))]


def added(terms: Iterable[Scalar]) -> Scalar:
    """From left to right."""
    return reduce(lambda a, b: Apply("add", (a, b)), terms)


def combined(function: str, terms: Sequence[Scalar]) -> Scalar:
    """In a tree, so that few wait for each other."""
    while len(terms) > 1:
        terms = [*terms[2:], Apply(function, (terms[0], terms[1]))]
    return terms[0]
