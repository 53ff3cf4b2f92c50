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
from typing import NamedTuple

import numpy as np

from recurro.ir.dtype import DType
from recurro.ops import control
from recurro.ops.array import cast, full, move_axis, narrow, reduce, unsqueeze, where
from recurro.ops.builder import Builder, Tensor, broadcast_to, pointwise, reshape
from recurro.passes.linear.logarithms import logarithm_of, may_be_negative

#: Runs of steps that fit in a block of this size share one masked product. Products of bfloat16 cost so
#: little that the whole chunk is one block.
_BLOCK = 16
#: The exponential of this is zero in float32.
_LEAST_LOG = -110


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

    @abstractmethod
    def _between(self, after: bool) -> Tensor:
        """[size, size]: what is left at step i of the update of step j, or zero if that is still to come."""

    def pairs(self, x: Tensor, y: Tensor, after: bool) -> Tensor:
        return where(self._below(after), self._products.dots(x, y) * self._between(after), 0)

    def mixed(self, weights: Tensor, y: Tensor, after: bool) -> Tensor:
        return self._products(weights * self._between(after), y)


class MultipliedHeadDecay(HeadDecay):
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

    def _between(self, after: bool) -> Tensor:
        return self._spans[after]


class LogHeadDecay(HeadDecay):
    """A product of gates that are not negative is the exponential of a difference of sums of logarithms.

    That needs no matrix from a scan. The sums lose a few bits, but fewer than factors of bfloat16 do. The
    gradients go to `logs`, so nothing is divided by a gate.
    """

    def __init__(self, gates: Tensor, logs: Tensor, size: int, products: Products) -> None:
        super().__init__(gates.builder, size, products)
        values = pointwise("max", pointwise("log", pointwise("detach", gates)), _LEAST_LOG)
        (last, sums), (last_logs, log_sums) = _running_sums(values, size), _running_sums(logs, size)
        self._whole, self._sums = _Logs(last, last_logs), list(map(_Logs, sums, log_sums))

    def from_start(self, after: bool) -> Tensor:
        return self._sums[after].product

    def to_end(self) -> Tensor:
        """The last step meets no gate. Its two shares of a gradient would cancel, and drown tiny ones."""
        is_gated = self._builder.constant(np.arange(self._size)[:, None] < self._size - 1)
        return where(is_gated, self._whole.without(self._sums[True]).product, 1)

    def total(self) -> Tensor:
        return self._whole.product

    def _between(self, after: bool) -> Tensor:
        span = self._sums[after].without(_Logs(*(reshape(x, (1, self._size)) for x in self._sums[True])))
        is_gated = self._builder.constant(np.tri(self._size, k=after - 2, dtype=bool))
        return _Logs(where(self._below(after), span.value, _LEAST_LOG), where(is_gated, span.logs, 0)).product


class _Logs(NamedTuple):
    """The logarithm of a product of gates, and what takes its gradient."""

    value: Tensor
    logs: Tensor

    def without(self, part: "_Logs") -> "_Logs":
        return _Logs(self.value - part.value, self.logs - part.logs)

    @property
    def product(self) -> Tensor:
        return _rescaled(pointwise("exp", self.value), self.logs)


def _running_sums(x: Tensor, size: int) -> tuple[Tensor, list[Tensor]]:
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

    def since_start(self, x: Tensor, after: bool) -> Tensor:
        """The factor whose rows are those of `x` times the gates from the chunk's start to their step."""
        return cast(self.entered(x, after)[self._size], self._products.dtype)

    def until_end(self, y: Tensor) -> Tensor:
        """The factor whose rows are those of `y` times the gates after their step."""
        return cast(self.left(y)[self._size], self._products.dtype)

    def entered(self, x: Tensor, after: bool) -> dict[int, Tensor]:
        """For each length of run, each row of `x` times the gates from the start of its run to its step."""
        return self._grown(self._wide(x) * self.gates if after else self._wide(x), 1)

    def left(self, y: Tensor) -> dict[int, Tensor]:
        """For each length of run, each row of `y` times the gates after its step, to the end of its run."""
        return self._grown(self._wide(y), 0)

    def pairs(self, x: Tensor, y: Tensor, after: bool) -> Tensor:
        block = self._size if self._products.dtype is DType.BF16 else min(self._size, _BLOCK)
        own = reduce("add", self._wide(x) * self._wide(y), [-1])
        eye = self._builder.constant(np.eye(block, dtype=bool))
        near, far = [where(eye, _runs(own, block), 0)] * after, list[Tensor]()
        for half, factors in self._factors(x, y, after).items():
            length = block if half < block else self._size
            dots = self._products.dots(*[_runs(factors, length)] * 2)
            (near if half < block else far).append(where(self._parted(half, length), dots, 0))
        blocks, count = sum_of(near), self._size // block
        is_diagonal = self._builder.constant(np.eye(count, dtype=bool).reshape(count, 1, count, 1))
        terms = [where(is_diagonal, unsqueeze(blocks, -2), 0) if count > 1 else blocks, *far]
        return sum_of(reshape(term, (*blocks.shape[:-3], self._size, self._size)) for term in terms)

    def mixed(self, weights: Tensor, y: Tensor, after: bool) -> Tensor:
        rows, columns = self.entered(self._ones, after), self.left(y)
        terms = [
            rows[half] * self._products(where(self._parted(half, self._size), weights, 0), columns[half])
            for half in self._halves
        ]
        if after:
            eye = self._builder.constant(np.eye(self._size, dtype=bool))
            terms.append(reduce("add", where(eye, weights, 0), [-1]) * self._wide(y))
        return sum_of(terms)

    def _factors(self, x: Tensor, y: Tensor, after: bool) -> dict[int, Tensor]:
        """For each half, one matrix with both factors: those of `y` in first halves, and of `x` in second."""
        rows, columns, dtype = self.entered(x, after), self.left(y), self._products.dtype
        return {
            half: cast(where(self._is_second(half), rows[half], columns[half]), dtype)
            for half in self._halves
        }

    def _is_second(self, half: int) -> Tensor:
        return self._builder.constant(np.arange(self._size)[:, None] // half % 2 == 1)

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


class LogChannelDecay(ChannelDecay):
    """The same values, with a shorter way back for gates that have a logarithm, as exp(g) does.

    A product of gates has the gradients of the exponential of a difference of running sums of `logs`. So the
    gates get theirs from one running sum, and the backward pass needs no level of the products for that.
    """

    def __init__(self, gates: Tensor, logs: Tensor, size: int, products: Products) -> None:
        super().__init__(gates, size, products)
        self._fixed = ChannelDecay(pointwise("detach", gates), size, products)
        self._last, self._sums = _running_sums(logs, size)

    def total(self) -> Tensor:
        return _rescaled(self._fixed.total(), self._last)

    def since_start(self, x: Tensor, after: bool) -> Tensor:
        return _rescaled(self._fixed.since_start(x, after), self._sums[after])

    def until_end(self, y: Tensor) -> Tensor:
        """The last row meets no gate. Its two shares would cancel, and drown those of tiny gates."""
        is_gated = self._builder.constant(np.arange(self._size)[:, None] < self._size - 1)
        return _rescaled(self._fixed.until_end(y), where(is_gated, self._last - self._sums[True], 0))

    def _factors(self, x: Tensor, y: Tensor, after: bool) -> dict[int, Tensor]:
        """Shares cancel between the two sides of a product, and do so exactly only if both are as rounded."""
        return {
            half: _rescaled(factors, where(self._is_second(half), self._sums[after], -self._sums[True]))
            for half, factors in self._fixed._factors(x, y, after).items()
        }


def _rescaled(x: Tensor, logs: Tensor) -> Tensor:
    return pointwise("rescale", x, cast(logs, x.dtype))


def sum_of(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _runs(x: Tensor, length: int) -> Tensor:
    """[..., runs, length, n] from [..., steps, n]."""
    return reshape(x, (*x.shape[:-2], x.shape[-2] // length, length, x.shape[-1]))


def _half_of(x: Tensor, half: int, number: int) -> Tensor:
    """[..., runs, half, n]: the first or the second half of each run."""
    return narrow(_runs(x, 2 * half), -2, number * half, half)


def decay_of(builder: Builder, gates: Tensor | None, size: int, products: Products) -> Decay:
    if gates is None:
        return NoDecay(builder, size, products)
    logs = logarithm_of(gates, gates.dtype)
    if gates.shape[-1] == 1:
        if logs is None or products.dtype is not DType.BF16 or may_be_negative(gates.value):
            return MultipliedHeadDecay(gates, size, products)
        return LogHeadDecay(gates, logs, size, products)
    return (
        ChannelDecay(gates, size, products) if logs is None else LogChannelDecay(gates, logs, size, products)
    )
