"""The primitive that replaces a gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.control import Region, check_alike
from recurro.ops.primitives.spec import Primitive

T = TypeVar("T")


@dataclass(frozen=True)
class CustomGradient(Primitive, name="custom_gradient"):
    """Gives its first operands, the results, and has the gradients that its region computes.

    The arguments come next, and then whatever else the region reads. The region takes a gradient for each
    result, the op's own outputs, and the operands after the results. It gives a gradient for each argument.
    No other operand gets one.

    If the region is `linear` in the gradients, it may run once on their sum, and so the op may leave a loop.
    """

    results: int
    arguments: int
    linear: bool

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The results, the arguments and the rest among `operands`."""
        end = self.results + self.arguments
        return operands[: self.results], operands[self.results : end], operands[end:]

    def infer(self, guards: Guards, backward: IRGraph, *operands: TensorType) -> list[TensorType]:
        results, arguments, _ = self.split(operands)
        check_alike(guards, "argument", arguments, backward.outputs)
        return list(results)

    def evaluate(self, backward: Region, *operands: Array) -> list[Array]:
        return list(operands[: self.results])
