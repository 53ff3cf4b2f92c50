"""Primitives that run regions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, Shape, Symbol
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops.primitives.spec import Primitive

Region: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


T = TypeVar("T")
S = TypeVar("S", bound=_Shaped)


def check_alike(guards: Guards, what: str, a: Sequence[TensorType], b: Sequence[Value]) -> None:
    for n, (first, second) in enumerate(zip(a, b, strict=True)):
        if first.dtype is not second.dtype:
            raise ModelError(f"{what} {n} has dtype {first.dtype}, and then {second.dtype}")
        if not guards.same_shape(first.shape, second.shape):
            shapes = f"{guards.show(first.shape)}, and then {guards.show(second.shape)}"
            raise ShapeError(f"{what} {n} has shape {shapes}")


@dataclass(frozen=True)
class Scan(Primitive, name="scan"):
    """Runs its body once for each of `steps` steps, and stacks what it yields.

    Operands are the first carries, the sequences [steps, ...], the invariants, and if `masked`, the lengths.
    The body maps (carries, one step of each sequence, invariants) to (carries, yields). Results are the last
    carries, then the yields [steps, ...], each at the step that it came from.

    `reverse` has an entry for each group. With more than one, the first axis of every carry, step and yield
    is the group, and the body keeps groups apart. The int64 lengths, from 0 to `steps`, have the shape
    of the leading axes of every carry and yield. Past its length a row keeps its carries and yields zeros.

    With a `longest`, the scan is packed: its steps are the entries of several rows that lie end to end, and
    the body is that of one row. Its first and last carries have one more axis in front, for the rows. In
    place of the lengths stand the spans [2, rows]: each row's first entry, and its length from 1 to
    `longest`. No row starts later than `longest` before the end. The yields of an entry that is in no row, or
    in several, are undefined, and a scan that has such entries cannot be differentiated.
    """

    steps: Dim
    carries: int
    sequences: int
    reverse: tuple[bool, ...]
    masked: bool
    yields: tuple[Shape, ...]
    yield_dtypes: tuple[DType, ...]
    longest: Dim = 0

    @property
    def is_packed(self) -> bool:
        return self.longest != 0

    @property
    def is_single_step(self) -> bool:
        """Whether it does no more than its body."""
        return self.steps == 1 and not self.masked

    def single_step(
        self, body: Callable[[list[S]], Sequence[S]], operands: Sequence[S], reshape: Callable[[S, Shape], S]
    ) -> list[S]:
        """The results of such a scan, from one call of its body."""
        carries, sequences, invariants, _ = self.split(operands)
        results = body([*carries, *(reshape(x, x.shape[1:]) for x in sequences), *invariants])
        return [*results[: self.carries], *(reshape(y, (1, *y.shape)) for y in results[self.carries :])]

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T], T | None]:
        """The carries, sequences, invariants and lengths among `operands`."""
        moving, end = self.carries + self.sequences, len(operands) - self.masked
        lengths = operands[-1] if self.masked else None
        return operands[: self.carries], operands[self.carries : moving], operands[moving:end], lengths

    def body_inputs(self, operands: Sequence[TensorType]) -> list[TensorType]:
        carries, sequences, invariants, _ = self.split(operands)
        state = (TensorType(x.dtype, x.shape[self.is_packed :]) for x in carries)
        return [*state, *(TensorType(x.dtype, x.shape[1:]) for x in sequences), *invariants]

    def infer(self, guards: Guards, body: IRGraph, *operands: TensorType) -> list[TensorType]:
        carries, sequences, _, _ = self.split(operands)
        state = self.body_inputs(operands)[: self.carries]
        check_alike(guards, "carry", state, body.outputs[: self.carries])
        for sequence in sequences:
            if not guards.equal(sequence.shape[0], self.steps):
                shapes = f"{guards.show([self.steps])}, got shape {guards.show(sequence.shape)}"
                raise ShapeError(f"expected sequences of length {shapes}")
        return [
            *carries,
            *(TensorType(y.dtype, (self.steps, *y.shape)) for y in body.outputs[self.carries :]),
        ]

    def evaluate(self, body: Region, *operands: Array) -> list[Array]:
        carries, sequences, invariants, lengths = self.split(operands)
        steps, shapes = cast(int, self.steps), cast(tuple[tuple[int, ...], ...], self.yields)
        stacks = [np.zeros((steps, *s), d.numpy) for s, d in zip(shapes, self.yield_dtypes, strict=True)]
        if lengths is not None and self.is_packed:
            finals = [x.copy() for x in carries]
            for row, (start, length) in enumerate(lengths.T.tolist()):
                own, alone = (
                    slice(start, start + length),
                    replace(self, steps=length, masked=False, longest=0),
                )
                results = alone.evaluate(
                    body, *(x[row] for x in carries), *(x[own] for x in sequences), *invariants
                )
                for n, (whole, result) in enumerate(zip((*finals, *stacks), results, strict=True)):
                    whole[row if n < self.carries else own] = result
            return [*finals, *stacks]
        for step in range(steps):
            times = np.where(self.reverse, steps - 1 - step, step)
            place = (times[0], ...) if len(times) == 1 else (times, np.arange(len(times)))
            results = body([*carries, *(x[place] for x in sequences), *invariants])
            if lengths is not None:
                live = np.asarray(_leading(times.squeeze(), lengths.ndim) < lengths)
                kept = [*carries, *(np.zeros_like(y) for y in results[self.carries :])]
                results = [np.where(_leading(live, a.ndim), a, b) for a, b in zip(results, kept, strict=True)]
            carries = results[: self.carries]
            for stack, y in zip(stacks, results[self.carries :], strict=True):
                stack[place] = y
        return [*carries, *stacks]


@dataclass(frozen=True)
class Chunks(Primitive, name="chunks"):
    """Runs its body on one chunk of rows after another, so that memory does not grow with their number.

    Operands are the first carries, the sequences [total, ...], the tables and the invariants. The body takes
    them with the sequences cut to at most `most` rows, which a symbol of its own counts unless `most` is 1.
    Of each table it takes the rows that the last sequence but one names. It gives the next carries, its rows
    of each stack, and rows for each table. Results are the last carries, the stacks [total, ...], and the
    tables with those rows put where the last sequence says.

    A table is changed in place: it is an input and an output of the outermost graph, and the caller gives
    one array for both. So its builder keeps the rows that are read apart from those that are written.

    If `least` is above 1, a second region does the same for exactly one row. Fewer rows than that in all are
    taken by it, one at a time.
    """

    most: int
    carries: int
    sequences: int
    tables: int
    least: int = 1

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T], Sequence[T]]:
        """The carries, sequences, tables and invariants among `operands`."""
        moving = self.carries + self.sequences
        end = moving + self.tables
        return operands[: self.carries], operands[self.carries : moving], operands[moving:end], operands[end:]

    def split_results(self, results: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The carries, stacks and tables among its results, or its body's."""
        end = len(results) - self.tables
        return results[: self.carries], results[self.carries : end], results[end:]

    def infer(self, guards: Guards, body: IRGraph, *rest: Any) -> list[TensorType]:
        carries, sequences, tables, _ = self.split(rest[self.least > 1 :])
        following, yields, rows = self.split_results(body.outputs)
        check_alike(guards, "carry", carries, following)
        count = body.inputs[self.carries].shape[0]
        check_alike(guards, "table", [TensorType(x.dtype, (count, *x.shape[1:])) for x in tables], rows)
        total = sequences[0].shape[0]
        assert all(x.shape[0] == total for x in sequences) and all(y.shape[0] == count for y in yields)
        return [*carries, *(TensorType(y.dtype, (total, *y.shape[1:])) for y in yields), *tables]

    def evaluate(self, body: Region, *rest: Any) -> list[Array]:
        """There is at least one row."""
        carries, sequences, tables, invariants = self.split(rest[self.least > 1 :])
        body, most = (rest[0], 1) if len(sequences[0]) < self.least else (body, self.most)
        changed, chunks = [table.copy() for table in tables], []
        for first in range(0, len(sequences[0]), most):
            chunk = [x[first : first + most] for x in sequences]
            read = (table[chunk[-2]] for table in tables)
            carries, yields, rows = self.split_results(body([*carries, *chunk, *read, *invariants]))
            chunks.append(yields)
            for table, new in zip(changed, rows, strict=True):
                table[chunk[-1]] = new
        return [*carries, *map(np.concatenate, zip(*chunks, strict=True)), *changed]


@dataclass(frozen=True)
class While(Primitive, name="while"):
    """Runs its body for as long as the first carry, a bool scalar, is true.

    Operands are the first carries, then the invariants. The body maps them to the next carries.
    """

    carries: int

    def infer(self, guards: Guards, body: IRGraph, *operands: TensorType) -> list[TensorType]:
        assert operands[0] == TensorType(DType.BOOL, ())
        check_alike(guards, "carry", operands[: self.carries], body.outputs)
        return list(operands[: self.carries])

    def evaluate(self, body: Region, *operands: Array) -> list[Array]:
        carries = list(operands[: self.carries])
        while carries[0]:
            carries = body([*carries, *operands[self.carries :]])
        return carries


@dataclass(frozen=True)
class If(Primitive, name="if"):
    """Runs one of two regions, chosen by a bool scalar, on the other operands."""

    def infer(
        self, guards: Guards, then: IRGraph, otherwise: IRGraph, condition: TensorType, *operands: TensorType
    ) -> list[TensorType]:
        assert condition == TensorType(DType.BOOL, ())
        results = [TensorType(value.dtype, value.shape) for value in then.outputs]
        check_alike(guards, "branch result", results, otherwise.outputs)
        return results

    def evaluate(self, then: Region, otherwise: Region, condition: Array, *operands: Array) -> list[Array]:
        return (then if condition else otherwise)(operands)


@dataclass(frozen=True)
class Sized(Primitive, name="sized"):
    """Runs its region on the other operands, with `symbol` standing for the first, an int64 scalar.

    That is how a size may depend on the data. Its builder keeps the scalar within the symbol's bounds, which
    set the memory that the region takes. The shapes of the results do not hold the symbol.
    """

    symbol: Symbol

    def infer(
        self, guards: Guards, body: IRGraph, size: TensorType, *operands: TensorType
    ) -> list[TensorType]:
        assert size == TensorType(DType.I64, ())
        return [TensorType(value.dtype, value.shape) for value in body.outputs]

    def evaluate(self, body: Callable[[int], Region], size: Array, *operands: Array) -> list[Array]:
        """`body` gives the region for a value of the symbol."""
        return body(int(size))(operands)


def _leading(array: Array, rank: int) -> Array:
    """`array` as the leading axes of a tensor of `rank`."""
    return array.reshape(array.shape + (1,) * (rank - array.ndim))
