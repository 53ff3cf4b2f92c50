"""The one source of random bits: Philox4x32-10, of Salmon and others, "Parallel random numbers" (2011)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS
from recurro.ops.primitives.spec import Primitive

T = TypeVar("T")
_ROUNDS, _WORD, _LOW_WORD = 10, 32, 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


@dataclass(frozen=True)
class Philox(Primitive, name="philox"):
    """The low or the high `half` of the 128 bits that Philox gives for a key and a counter.

    Its operands are uint64, of one shape: the key, and the counter's low and high halves. It is a pure
    function of them, so it may be fused, batched and computed again like any other map.
    """

    half: Literal[0, 1] = 0

    def infer(self, guards: Guards, *operands: TensorType) -> TensorType:
        assert [x.dtype for x in operands] == [DType.U64] * 3
        assert all(guards.same_shape(x.shape, operands[0].shape) for x in operands)
        return operands[0]

    def evaluate(self, key: Array, low: Array, high: Array) -> Array:
        def apply(function: str, a: Any, b: Any) -> Any:
            return SCALAR_FUNCTIONS[function].meaning(a, b)

        return np.asarray(self.written_in(apply, lambda n: np.array(n, np.uint64), key, low, high))

    def written_in(
        self, apply: Callable[[str, T, T], T], number: Callable[[int], T], key: T, low: T, high: T
    ) -> T:
        """The result, built by `apply` from scalar functions on uint64.

        Each word is the low half of 64 bits. The rest is cleared only for a product, where that costs
        nothing, since processors have an instruction that multiplies low halves.
        """

        def word(x: T) -> T:
            return apply("and", x, number(_LOW_WORD))

        def words(x: T) -> tuple[T, T]:
            return x, apply("shr", x, number(_WORD))

        keys, (a, b), (c, d) = words(key), words(low), words(high)
        for n in range(_ROUNDS):
            first, second = (
                apply("add", k, number(n * step)) for k, step in zip(keys, _KEY_STEPS, strict=True)
            )
            (low_a, high_a), (low_c, high_c) = (
                words(apply("mul", word(x), number(m))) for x, m in zip((a, c), _MULTIPLIERS, strict=True)
            )
            a, c = apply("xor", apply("xor", high_c, b), first), apply("xor", apply("xor", high_a, d), second)
            b, d = low_c, low_a
        lower, upper = (c, d) if self.half else (a, b)
        return apply("or", word(lower), apply("shl", upper, number(_WORD)))
