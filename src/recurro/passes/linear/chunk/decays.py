"""What the gates of one side of a matrix state do to it within a chunk.

Each quantity is a product of the gates over a run of steps, and is built by multiplying alone. So a gate may
be zero, negative or tiny. A row i of a result belongs to step i. It either reads the state before that step,
which holds the updates j < i, or `after` it.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from recurro.ir.dtype import DType
from recurro.ops import control
from recurro.ops.array import cast, full, move_axis, where
from recurro.ops.builder import Builder, Tensor, broadcast_to, pointwise, reshape


@dataclass(frozen=True)
class Products:
    """Multiplies matrices whose elements are rounded to `dtype`."""

    dtype: DType

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return cast(a, self.dtype) @ cast(b, self.dtype)

    def dots(self, x: Tensor, y: Tensor) -> Tensor:
        """Those of each row of `x` with each row of `y`."""
        return self(x, move_axis(cast(y, self.dtype), -1, -2))


class Decay(ABC):
    """The decay along one side of the state. This side has n channels, and a chunk has `size` steps."""

    def __init__(self, builder: Builder, size: int, products: Products) -> None:
        self._builder, self._size, self._products = builder, size, products

    @abstractmethod
    def from_start(self, after: bool) -> Tensor | None:
        """[size, n or 1]: what is left at each step of the state that the chunk began with. None is one."""

    @abstractmethod
    def to_end(self) -> Tensor | None:
        """[size, n or 1]: what is left of each step's update at the end of the chunk."""

    @abstractmethod
    def total(self) -> Tensor | None:
        """[1, n or 1]: what is left at the end of the state that the chunk began with."""

    @abstractmethod
    def pairs(self, x: Tensor, y: Tensor, after: bool) -> Tensor:
        """[..., size, size]: the dot products of each row i of `x` with what is left then of row j of `y`."""

    @abstractmethod
    def mixed(self, weights: Tensor, y: Tensor, after: bool) -> Tensor:
        """[..., size, n]: for each i, the sum over j of weights[i, j] times what is left then of y[j]."""

    def _below(self, after: bool) -> Tensor:
        return self._builder.constant(np.tri(self._size, k=after - 1, dtype=bool))


class NoDecay(Decay):
    def from_start(self, after: bool) -> None:
        return None

    def to_end(self) -> None:
        return None

    def total(self) -> None:
        return None

    def pairs(self, x: Tensor, y: Tensor, after: bool) -> Tensor:
        return where(self._below(after), self._products.dots(x, y), 0)

    def mixed(self, weights: Tensor, y: Tensor, after: bool) -> Tensor:
        return self._products(weights, y)


def running_sums(x: Tensor, size: int) -> tuple[Tensor, list[Tensor]]:
    """From [size, n], the sum [1, n] of all the rows, and those before each row and up to it."""
    start = full(x.builder, x.shape[1:], 0, x.dtype)
    (last,), sums = control.scan(
        x.builder, lambda a, b: ([a[0] + b[0]], [a[0], a[0] + b[0]]), [start], [x], size
    )
    return reshape(last, (1, *last.shape)), sums


def spans(gates: Tensor, size: int) -> tuple[Tensor, list[Tensor]]:
    """From gates [size, ...], the products [i, ..., j] of those after step j: before step i, and up to it.

    They are zero where step j is still to come. The first result is the last row of the second kind.
    """
    builder, shape = gates.builder, (*gates.shape, size)
    eye = reshape(builder.constant(np.eye(size, dtype=bool)), (size, *(1 for _ in gates.shape[1:]), size))

    def step(state: list[Tensor], current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following = where(current[1], 1, state[0] * current[0])
        return [following], [state[0], following]

    sequences = [broadcast_to(x, shape) for x in (reshape(gates, (*gates.shape, 1)), eye)]
    (last,), stacks = control.scan(builder, step, [full(builder, shape[1:], 0, gates.dtype)], sequences, size)
    return last, stacks


def rescaled(x: Tensor, logs: Tensor) -> Tensor:
    return pointwise("rescale", x, cast(logs, x.dtype))


def sum_of(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
