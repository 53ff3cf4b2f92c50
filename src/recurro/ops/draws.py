"""Random numbers for builders, all made from the `Philox` primitive."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from recurro.errors import ModelError, UnsupportedError
from recurro.ir.dims import Dim, product
from recurro.ir.dtype import DType
from recurro.ops.array import cast, iota, split
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.primitives import Philox


@dataclass(frozen=True)
class Draws:
    """What one random node draws from, in one call and one trip of the loops around it.

    `key` is two uint64. A node with a seed uses the first, which follows from the number of the call alone.
    Any other uses the second, which also has the model's entropy. Code that is given no key cannot draw.
    """

    key: Tensor | None

    def uniform(self, shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
        """From 0 up to but not including 1, in the dtype that arithmetic on `dtype` uses."""
        return _fraction(self._bits(shape, seed), _computed_as(dtype))

    def normal(self, shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
        """With mean 0 and variance 1, by Box and Muller's transform, in the dtype that `uniform` gives."""
        bits, dtype = self._bits(shape, seed), _computed_as(dtype)
        others = self._bits(shape, seed, 1) if dtype is DType.F64 else pointwise("shl", bits, 32)
        radius = pointwise("sqrt", pointwise("abs", 2 * pointwise("log", 1 - _fraction(bits, dtype))))
        return radius * pointwise("cos", _fraction(others, dtype) * math.tau)

    def _bits(self, shape: Sequence[Dim], seed: float | None, half: Literal[0, 1] = 0) -> Tensor:
        """The seed is Philox's key. Its counter is the element's index and this node's part of `key`."""
        if self.key is None:
            raise UnsupportedError(
                "it is random, and neither an object for C nor a Graph gets a new key at each call"
            )
        builder, stream = self.key.builder, reshape(split(self.key, 2)[seed is None], ())
        word = seed % (1 << 64) if isinstance(seed, int) else int.from_bytes(struct.pack(">d", seed or 0))
        index = cast(reshape(iota(builder, product(shape)), shape), DType.U64)
        return _philox(builder.constant(word, DType.U64), index, stream, shape, half)


def derived(key: Tensor, number: Tensor) -> Tensor:
    """A key that has nothing in common with `key`, or with the one that is derived by another `number`."""
    return _philox(key, cast(reshape(number, ()), DType.U64), key.builder.constant(0, DType.U64), key.shape)


def _philox(key: Tensor, low: Tensor, high: Tensor, shape: Sequence[Dim], half: Literal[0, 1] = 0) -> Tensor:
    return key.builder.emit(Philox(half), *(broadcast_to(x, shape) for x in (key, low, high)))


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """As many of the top bits as the dtype holds exactly. Vectors convert signed integers best."""
    digits, whole = (53, DType.I64) if dtype is DType.F64 else (24, DType.I32)
    return cast(cast(pointwise("shr", bits, 64 - digits), whole), dtype) * 2.0**-digits


def _computed_as(dtype: DType) -> DType:
    if not dtype.is_float:
        raise ModelError(f"expected a float dtype to draw, got {dtype}")
    return dtype.computed_as
