"""What the gates of one side of a matrix state do to it within a chunk.

Each quantity is a product of the gates over a run of steps, and is built by multiplying alone. So a gate may
be zero, negative or tiny. A row i of a result belongs to step i. It either reads the state before that step,
which holds the updates j < i, or `after` it.
"""

import functools
import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from recurro.ir.dtype import DType
from recurro.ops import control
from recurro.ops.array import cast, concat, full, move_axis, narrow, pad, reduce, where
from recurro.ops.builder import Builder, Tensor, broadcast_to, reshape

#: Runs of steps that fit in a block of this size share one masked product, which matrix units can fill.
_BLOCK = 16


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


class HeadDecay(Decay):
    """One gate [size, 1] serves all the channels, so it scales the results of products."""

    def __init__(self, gates: Tensor, size: int, products: Products) -> None:
        super().__init__(gates.builder, size, products)
        self._first = narrow(gates, 0, 0, 1)
        self._last, self._spans = spans(reshape(gates, (size,)), size)

    def from_start(self, after: bool) -> Tensor:
        rest = narrow(self._spans[after], 1, 0, 1) * self._first
        return rest if after else where(self._builder.constant(np.arange(self._size)[:, None] > 0), rest, 1)

    def to_end(self) -> Tensor:
        return reshape(self._last, (self._size, 1))

    def total(self) -> Tensor:
        return narrow(self.to_end(), 0, 0, 1) * self._first

    def pairs(self, x: Tensor, y: Tensor, after: bool) -> Tensor:
        return where(self._below(after), self._products.dots(x, y) * self._spans[after], 0)

    def mixed(self, weights: Tensor, y: Tensor, after: bool) -> Tensor:
        return self._products(weights * self._spans[after], y)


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


class ChannelDecay(Decay):
    """Each channel has its own gate [size, n], so the decay lies inside the sums.

    Steps j < i first part in the two halves of some run of 2, 4, 8... steps. What happens between them is
    then a factor of i, from the middle of that run, times a factor of j, up to the middle. So each length of
    run needs one matrix product. `size` is a power of two.
    """

    def __init__(self, gates: Tensor, size: int, products: Products) -> None:
        super().__init__(gates.builder, size, products)
        self.gates, self._halves = gates, [1 << n for n in range(size.bit_length() - 1)]
        #: For each half, the product of the gates in each run of that length.
        self._totals = {1: gates}
        for half in self._halves:
            first, second = (_half_of(self._totals[half], 1, n) for n in range(2))
            self._totals[2 * half] = reshape(first * second, (size // (2 * half), gates.shape[1]))

    def from_start(self, after: bool) -> Tensor:
        return self.entered(self._ones, after)[self._size]

    def to_end(self) -> Tensor:
        return self.left(self._ones)[self._size]

    def total(self) -> Tensor:
        return self._totals[self._size]

    def entered(self, x: Tensor, after: bool) -> dict[int, Tensor]:
        """For each length of run, each row of `x` times the gates from the start of its run to its step."""
        return self._grown(self._wide(x) * self.gates if after else self._wide(x), 1)

    def left(self, y: Tensor) -> dict[int, Tensor]:
        """For each length of run, each row of `y` times the gates after its step, to the end of its run."""
        return self._grown(self._wide(y), 0)

    def pairs(self, x: Tensor, y: Tensor, after: bool) -> Tensor:
        rows, columns, block = self.entered(x, after), self.left(y), min(self._size, _BLOCK)
        own = reduce("add", self._wide(x) * self._wide(y), [-1])
        eye = self._builder.constant(np.eye(block, dtype=bool))
        found = where(eye, _runs(own, block) if after else self._builder.constant(0, own.dtype), 0)
        for half in self._halves:
            if half < block:
                dots = self._products.dots(_runs(rows[half], block), _runs(columns[half], block))
                found = where(self._parted(half, block), dots, found)
            else:
                dots = self._products.dots(_half_of(rows[half], half, 1), _half_of(columns[half], half, 0))
                diagonal = reshape(found, (*found.shape[:-3], self._size, half))
                first, second = (_half_of(diagonal, half, n) for n in range(2))
                none = (0,) * (first.rank - 1)
                found = concat([pad(first, (*none, 0), (*none, half)), concat([dots, second], -1)], -2)
        return reshape(found, (*found.shape[:-3], self._size, self._size))

    def mixed(self, weights: Tensor, y: Tensor, after: bool) -> Tensor:
        rows, columns = self.entered(self._ones, after), self.left(y)
        terms = [
            rows[half] * self._products(where(self._parted(half, self._size), weights, 0), columns[half])
            for half in self._halves
        ]
        if after:
            eye = self._builder.constant(np.eye(self._size, dtype=bool))
            terms.append(reduce("add", where(eye, weights, 0), [-1]) * self._wide(y))
        return functools.reduce(operator.add, terms)

    @property
    def _ones(self) -> Tensor:
        return full(self._builder, self.gates.shape, 1, self.gates.dtype)

    def _wide(self, x: Tensor) -> Tensor:
        return cast(x, self.gates.dtype)

    def _grown(self, x: Tensor, scaled: int) -> dict[int, Tensor]:
        """Doubles the runs again and again. Each time, the half numbered `scaled` meets the other's gates."""
        found, channels = {1: x}, x.shape[-1]
        is_scaled = self._builder.constant(np.arange(2).reshape(2, 1, 1) == scaled)
        for half in self._halves:
            runs = self._size // (2 * half)
            other = reshape(_half_of(self._totals[half], 1, 1 - scaled), (runs, 1, 1, channels))
            parts = reshape(found[half], (*x.shape[:-2], runs, 2, half, channels))
            found[2 * half] = reshape(parts * where(is_scaled, other, 1), x.shape)
        return found

    def _parted(self, half: int, size: int) -> Tensor:
        """Whether step i lies in the second half of a run, and step j in its first."""
        runs = np.arange(size) // half
        return self._builder.constant((runs[:, None] == runs + 1) & (runs % 2 == 0))


def _runs(x: Tensor, length: int) -> Tensor:
    """[..., runs, length, n] from [..., steps, n]."""
    return reshape(x, (*x.shape[:-2], x.shape[-2] // length, length, x.shape[-1]))


def _half_of(x: Tensor, half: int, number: int) -> Tensor:
    """[..., runs, half, n]: the first or the second half of each run."""
    return narrow(_runs(x, 2 * half), -2, number * half, half)


def decay_of(builder: Builder, gates: Tensor | None, size: int, products: Products) -> Decay:
    if gates is None:
        return NoDecay(builder, size, products)
    return (HeadDecay if gates.shape[-1] == 1 else ChannelDecay)(gates, size, products)
