"""The primitives in which a recurrence is written once it takes a chunk of steps at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np

from recurro.ir.dims import Dim, Shape, ceil_divide
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.control import Region, check_alike
from recurro.ops.primitives.spec import Primitive

T = TypeVar("T")


@dataclass(frozen=True)
class ChunkScan(Primitive, name="chunk_scan"):
    """Runs its body once for each chunk of `size` steps, and for each index into the shape `items` alone.

    Operands are the first carries [*items, ...], the sequences [steps, *items, ...], and the summaries
    [chunks, *items, ...], which have one entry for each chunk. The body takes one item's carries, its
    [size, ...] of each sequence, with zeros past the last step, and its entry of each summary. It gives the
    next carries, `yields` of [size, ...], and entries of summaries. The results are laid out as the operands
    are, and have nothing past the last step.

    The chunks are taken from the last to the first if `reverse`. Without carries, their order is free. There
    is at least one step and one item. A body that has no summaries leaves its carries as they are in a chunk
    of nothing but zeros, so a pass may add such chunks.

    A chunk scan in the body of another takes the steps of that one's chunk, and has no items. It may leave
    out the chunks that lie past the last step, so its body must leave the carries alone in those.
    """

    items: Shape
    steps: Dim
    size: int
    carries: int
    sequences: int
    yields: int
    reverse: bool = False

    @property
    def chunks(self) -> Dim:
        return ceil_divide(self.steps, self.size)

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The carries, sequences and summaries among its operands, or its body's inputs."""
        end = self.carries + self.sequences
        return operands[: self.carries], operands[self.carries : end], operands[end:]

    def split_results(self, results: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The carries, yields and summaries among its results, or its body's."""
        end = self.carries + self.yields
        return results[: self.carries], results[self.carries : end], results[end:]

    def body_inputs(self, operands: Sequence[TensorType]) -> list[TensorType]:
        (carries, sequences, summaries), rank = self.split(operands), len(self.items)
        return [
            *(TensorType(x.dtype, x.shape[rank:]) for x in carries),
            *(TensorType(x.dtype, (self.size, *x.shape[1 + rank :])) for x in sequences),
            *(TensorType(x.dtype, x.shape[1 + rank :]) for x in summaries),
        ]

    def infer(self, guards: Guards, body: IRGraph, *operands: TensorType) -> list[TensorType]:
        carries, sequences, summaries = self.split(operands)
        following, yields, entries = self.split_results(body.outputs)
        check_alike(guards, "carry", self.body_inputs(operands)[: self.carries], following)
        for lead, tensors in (((), carries), ((self.steps,), sequences), ((self.chunks,), summaries)):
            shape = (*lead, *self.items)
            assert all(guards.same_shape(x.shape[: len(shape)], shape) for x in tensors)
        assert all(y.shape[0] == self.size for y in yields)
        return [
            *carries,
            *(TensorType(y.dtype, (self.steps, *self.items, *y.shape[1:])) for y in yields),
            *(TensorType(y.dtype, (self.chunks, *self.items, *y.shape)) for y in entries),
        ]

    def evaluate(self, body: Region, *operands: Array) -> list[Array]:
        carries, sequences, summaries = self.split(operands)
        items, steps, chunks = (
            cast(tuple[int, ...], self.items),
            cast(int, self.steps),
            cast(int, self.chunks),
        )
        spare = chunks * self.size - steps
        padded = (np.concatenate([x, np.zeros_like(x, shape=(spare, *x.shape[1:]))]) for x in sequences)
        cut = [np.moveaxis(x.reshape(chunks, self.size, *x.shape[1:]), 1, 1 + len(items)) for x in padded]
        finals = [x.copy() for x in carries]
        stacks: list[Array] = []
        for item in np.ndindex(items):
            state = [x[(*item, ...)] for x in carries]
            for chunk in range(chunks)[:: -1 if self.reverse else 1]:
                results = body([*state, *(x[(chunk, *item, ...)] for x in (*cut, *summaries))])
                state, others = results[: self.carries], results[self.carries :]
                stacks = stacks or [np.empty((chunks, *items, *y.shape), y.dtype) for y in others]
                for stack, y in zip(stacks, others, strict=True):
                    stack[(chunk, *item)] = y
            for final, x in zip(finals, state, strict=True):
                final[item] = x
        yields = (np.moveaxis(x, 1 + len(items), 1) for x in stacks[: self.yields])
        joined = (x.reshape(chunks * self.size, *x.shape[2:])[:steps] for x in yields)
        return [*finals, *joined, *stacks[self.yields :]]


@dataclass(frozen=True)
class Inverse(Primitive, name="inverse"):
    """The inverse of I - A, for each strictly lower triangular A [..., n, n] of float32 or float64.

    The builder keeps A at zero on and above its diagonal.
    """

    def infer(self, guards: Guards, a: TensorType) -> TensorType:
        assert isinstance(a.shape[-1], int) and a.shape[-1] == a.shape[-2] and a.dtype is a.dtype.computed_as
        return a

    def evaluate(self, a: Array) -> Array:
        result = np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape).copy()
        with np.errstate(all="ignore"):
            for row in range(1, a.shape[-1]):
                result[..., row : row + 1, :] += a[..., row : row + 1, :row] @ result[..., :row, :]
        return result
