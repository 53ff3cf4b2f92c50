"""The decay of a side that has a gate for each channel."""

import numpy as np

from recurro.ir.dtype import DType
from recurro.ops.array import cast, full, narrow, reduce, unsqueeze, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.passes.linear.chunk.decays import Decay, Products, rescaled, running_sums, sum_of

#: Runs of steps that fit in a block of this size share one masked product. Products of bfloat16 cost so
#: little that the whole chunk is one block.
_BLOCK = 16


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
        self._last, self._sums = running_sums(logs, size)

    def total(self) -> Tensor:
        return rescaled(self._fixed.total(), self._last)

    def since_start(self, x: Tensor, after: bool) -> Tensor:
        return rescaled(self._fixed.since_start(x, after), self._sums[after])

    def until_end(self, y: Tensor) -> Tensor:
        """The last row meets no gate. Its two shares would cancel, and drown those of tiny gates."""
        is_gated = self._builder.constant(np.arange(self._size)[:, None] < self._size - 1)
        return rescaled(self._fixed.until_end(y), where(is_gated, self._last - self._sums[True], 0))

    def _factors(self, x: Tensor, y: Tensor, after: bool) -> dict[int, Tensor]:
        """Shares cancel between the two sides of a product, and do so exactly only if both are as rounded."""
        return {
            half: rescaled(factors, where(self._is_second(half), self._sums[after], -self._sums[True]))
            for half, factors in self._fixed._factors(x, y, after).items()
        }


def _runs(x: Tensor, length: int) -> Tensor:
    """[..., runs, length, n] from [..., steps, n]."""
    return reshape(x, (*x.shape[:-2], x.shape[-2] // length, length, x.shape[-1]))


def _half_of(x: Tensor, half: int, number: int) -> Tensor:
    """[..., runs, half, n]: the first or the second half of each run."""
    return narrow(_runs(x, 2 * half), -2, number * half, half)
