"""Checks of an op's operands, whose messages name the operand."""

from collections.abc import Sequence

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim
from recurro.ops.builder import Tensor


def check_shape(name: str, x: Tensor, *shapes: Sequence[Dim | str]) -> None:
    """Refuses `x` unless it has one of `shapes`, in which a word stands for any size."""
    guards = x.guards
    for shape in shapes:
        pairs = zip(x.shape, shape, strict=False)
        if x.rank == len(shape) and all(isinstance(b, str) or guards.equal(a, b) for a, b in pairs):
            return
    shown = (
        ", ".join(n if isinstance(n, str) else guards.show([n])[1:-1] for n in shape) for shape in shapes
    )
    expected = " or ".join(f"[{text}]" for text in dict.fromkeys(shown))
    raise ShapeError(f"{name}: expected shape {expected}, got {guards.show(x.shape)}")


def check_floats(**operands: Tensor | None) -> None:
    """Refuses those of `operands` that are given, unless they are floats of one dtype."""
    given = {name: x.dtype for name, x in operands.items() if x is not None}
    first = next(iter(given), "")
    for name, dtype in given.items():
        if not dtype.is_float or dtype is not given[first]:
            expected = "floats" if name == first else f"{given[first]}, as {first} is"
            raise ModelError(f"{name}: expected {expected}, got dtype {dtype}")
