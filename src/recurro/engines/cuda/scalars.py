"""Writes the statements that compute scalar expressions and store them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from recurro.engines.cuda.writer import CudaWriter, literal, type_name
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.lower.kernels import Store
from recurro.lower.offsets import points
from recurro.lower.quantizing import quantizing
from recurro.lower.scalar import (
    Apply,
    Check,
    Choose,
    Convert,
    Fold,
    Let,
    Load,
    Number,
    Position,
    Read,
    Rewriter,
    Scalar,
    Sum,
    extent,
)
from recurro.ops.primitives.reductions import identity


@dataclass(frozen=True)
class GuardedStore(Store):
    """A store that is made only where none of its `guards` is negative."""

    guards: tuple[Dim, ...] = ()

    def rewritten(self, rewrite: Rewriter) -> Store:
        return guarded(super().rewritten(rewrite), *map(rewrite.index, self.guards))


@dataclass(frozen=True, eq=False)
class GuardedLoad(Load):
    """A load that is made only where none of its `guards` is negative. Elsewhere it has any value."""

    guards: tuple[Dim, ...]


def guards_of(access: Load | Store) -> tuple[Dim, ...]:
    return access.guards if isinstance(access, GuardedStore | GuardedLoad) else ()


def guarded(store: Store, *guards: Dim) -> Store:
    return GuardedStore(store.buffer, store.offset, store.value, store.indices, (*guards_of(store), *guards))


def unconditional(roots: Iterable[Scalar], stop: Callable[[Scalar], bool]) -> list[Scalar]:
    """The outermost expressions that satisfy `stop`, among those that are evaluated whenever `roots` are."""
    seen: set[Scalar] = set()
    found, pending = list[Scalar](), list(roots)[::-1]
    while pending:
        if (scalar := pending.pop()) in seen:
            continue
        seen.add(scalar)
        if stop(scalar):
            found.append(scalar)
        elif not isinstance(scalar, Choose | Fold):
            pending += [scalar.index] if isinstance(scalar, Let) else reversed(scalar.children)
    return found


def combiner(function: str, dtype: DType) -> str:
    return f"[]({type_name(dtype)} a, {type_name(dtype)} b) {{ return op::{function}_(a, b); }}"


@dataclass(frozen=True)
class Scalars:
    """Emits each expression once in a block, and gives the name of its value.

    `team` threads, a warp or a block, compute the same point and share its folds. `namespaces` says where to
    find the scalar functions that are not the exact ones. `sums` has the products' part of each `Sum`.
    """

    code: CudaWriter
    checks: dict[str, int]
    team: int = 1
    namespaces: Mapping[str, str] = field(default_factory=dict)
    sums: Mapping[int, str] = field(default_factory=dict)
    read: Callable[[Read], str] | None = None

    def __call__(self, scalar: Scalar) -> str:
        if isinstance(scalar, Number):
            return literal(scalar.value, scalar.dtype)
        if (name := self.code.recall(scalar)) is None:
            name = self.code.let(type_name(scalar.dtype), self._compute(scalar))
            self.code.remember(scalar, name)
        return name

    def store(self, stores: Sequence[Store], *conditions: str) -> None:
        """Every thread computes the values, all before any is stored. Those that meet `conditions` store."""
        with contextlib.ExitStack() as blocks:
            statements = []
            for store in stores:
                for symbol, index in store.indices:
                    position = self(index)
                    blocks.enter_context(self.code.block())
                    self.code.bind(symbol, position)
                value = f"convert<{type_name(store.buffer.dtype)}>({self(store.value)})"
                offset = self.code.offset(store.buffer, store.offset)
                place = f"{self.code.pointer(store.buffer, stored=True)}[{offset}]"
                tests = "".join(f"if ({self.code.index(x)} >= 0) " for x in guards_of(store))
                statements.append(f"{tests}{place} = {value};")
            with self.code.when(*conditions):
                for statement in statements:
                    self.code.line(statement)

    def where(self, conditions: Iterable[Dim]) -> contextlib.AbstractContextManager[None]:
        """A block that runs where none of `conditions` is negative."""
        return self.code.when(*(f"{self.code.index(condition)} >= 0" for condition in conditions))

    def _compute(self, scalar: Scalar) -> str:
        code = self.code
        match scalar:
            case Position(index):
                return code.index(index)
            case GuardedLoad(buffer, offset, guards):
                return self(Choose(guards, Load(buffer, offset), Number(0, scalar.dtype)))
            case Load(buffer, offset):
                return f"widen({code.pointer(buffer)}[{code.offset(buffer, offset)}])"
            case Read() if self.read is not None:
                return self.read(scalar)
            case Apply(function, operands):
                return f"{self.namespaces.get(function, 'op')}::{function}_({', '.join(map(self, operands))})"
            case Convert(_, dtype) if found := quantizing(scalar):
                constants = ", ".join(literal(x, DType.F32) for x in found[1:])
                return f"quantized<{type_name(dtype)}>({self(found[0])}, {constants})"
            case Convert(operand, dtype):
                return f"widen(convert<{type_name(dtype)}>({self(operand)}))"
            case Check(operand, low, high, what):
                number = self.checks.setdefault(what, len(self.checks))
                return f"checked(fault, {number}, {self(operand)}, {code.index(low)}, {code.index(high)})"
            case Sum(number, Number(0)):
                return self.sums[number]
            case Sum(number, start):
                return f"op::add_<{type_name(scalar.dtype)}>({self(start)}, {self.sums[number]})"
            case Choose(conditions, inside, outside):
                result = code.array(type_name(scalar.dtype), "chosen")
                with self.where(conditions):
                    code.line(f"{result} = {self(inside)};")
                with code.block("else"):
                    code.line(f"{result} = {self(outside)};")
                return result
            case Let(symbol, index, body):
                result, position = code.array(type_name(scalar.dtype), "found"), self(index)
                with code.block():
                    code.bind(symbol, position)
                    code.line(f"{result} = {self(body)};")
                return result
        assert isinstance(scalar, Fold), scalar
        return self._fold(scalar)

    def _fold(self, fold: Fold) -> str:
        for inner in unconditional([fold.body], lambda x: isinstance(x, Fold)):
            if inner.symbols.isdisjoint(fold.axes):
                self(inner)
        ctype, combine = type_name(fold.dtype), f"op::{fold.function}_"
        total = self.code.name("total")
        self.code.line(f"{ctype} {total} = {literal(identity(fold.function, fold.dtype), fold.dtype)};")
        with self._over(fold):
            self.code.line(f"{total} = {combine}({total}, {replace(self, team=1)(fold.body)});")
        if self.team == 1:
            return total
        return f"combine_across<{self.team}>({total}, {combiner(fold.function, fold.dtype)})"

    @contextlib.contextmanager
    def _over(self, fold: Fold) -> Iterator[None]:
        code = self.code
        with contextlib.ExitStack() as loops:
            if self.team > 1:
                count, first = points(fold.axes), f"threadIdx.x % {self.team}"
                code.bind_flat(
                    fold.axes, loops.enter_context(code.loop("k", count, first, self.team, unroll=4))
                )
            else:
                for axis in fold.axes:
                    unroll = 4 if axis is fold.axes[-1] else 1
                    code.bind(axis, loops.enter_context(code.loop("k", extent(axis), unroll=unroll)))
            yield
