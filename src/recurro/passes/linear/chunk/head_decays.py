"""The decay of a side whose channels all share one gate."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from recurro.ops.array import narrow, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.passes.linear.chunk.decays import Decay, Products, rescaled, running_sums, spans

#: The exponential of this is zero in float32.
_LEAST_LOG = -110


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
        (last, sums), (last_logs, log_sums) = running_sums(values, size), running_sums(logs, size)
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
        return rescaled(pointwise("exp", self.value), self.logs)
