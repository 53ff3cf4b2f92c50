"""The primitives that replace a gradient, or ask for one."""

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


@dataclass(frozen=True)
class Differential(Primitive, name="derivative"):
    """The product of its region's Jacobian with some vectors. The pass `derive` replaces it.

    Operands are the region's inputs, then the vectors. The Jacobian is that of the region's `outputs` for its
    `inputs`. If `forward`, the vectors are tangents of those inputs, and the results are tangents of those
    outputs. If not, gradients go the other way.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    forward: bool

    def infer(self, guards: Guards, function: IRGraph, *operands: TensorType) -> list[TensorType]:
        sides = [function.inputs[n] for n in self.inputs], [function.outputs[n] for n in self.outputs]
        taken, given = sides if self.forward else reversed(sides)
        check_alike(guards, "vector", operands[len(function.inputs) :], taken)
        return [TensorType(x.dtype, x.shape) for x in given]
