"""Primitives that work on each element alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurro.errors import ModelError, ShapeError, out_of_range
from recurro.ir.dims import Dim
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.spec import Primitive

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}
ALL = frozenset(DType)


@dataclass(frozen=True)
class ScalarFunction:
    """Its operands have one dtype, but for the condition of `select`."""

    arity: int
    dtypes: frozenset[DType]
    meaning: Callable[..., Any]
    compares: bool = False


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


#: The functions that give their first operand, and only steer gradients.
GRADIENT_MARKS = ("detach", "rescale", "instead")

#: Integer arithmetic wraps. Integer `div` rounds toward zero, `rem` takes the dividend's sign, and both give
#: 0 for a divisor of 0. `min` and `max` keep NaN. `round` goes to even. A shift by the width or more, or by a
#: negative count, shifts every bit out. `detach` changes nothing, and passes no gradient. `rescale(x, z)`
#: is x, and has the gradients of x * exp(z - detach(z)). `instead(x, z)` is x, and has the gradient of z.
SCALAR_FUNCTIONS: Mapping[str, ScalarFunction] = {
    "add": ScalarFunction(2, NUMBERS, np.add),
    "sub": ScalarFunction(2, NUMBERS, np.subtract),
    "mul": ScalarFunction(2, NUMBERS, np.multiply),
    "div": ScalarFunction(2, NUMBERS, _divide),
    "rem": ScalarFunction(2, NUMBERS, np.fmod),
    "pow": ScalarFunction(2, FLOATS, np.power),
    "min": ScalarFunction(2, ALL, np.minimum),
    "max": ScalarFunction(2, ALL, np.maximum),
    "neg": ScalarFunction(1, NUMBERS, np.negative),
    "abs": ScalarFunction(1, NUMBERS, np.abs),
    "floor": ScalarFunction(1, FLOATS, np.floor),
    "ceil": ScalarFunction(1, FLOATS, np.ceil),
    "round": ScalarFunction(1, FLOATS, np.rint),
    "detach": ScalarFunction(1, FLOATS, np.asarray),
    "rescale": ScalarFunction(2, FLOATS, lambda x, z: np.asarray(x)),
    "instead": ScalarFunction(2, FLOATS, lambda x, z: np.asarray(x)),
    "sqrt": ScalarFunction(1, FLOATS, np.sqrt),
    "exp": ScalarFunction(1, FLOATS, np.exp),
    "expm1": ScalarFunction(1, FLOATS, np.expm1),
    "log": ScalarFunction(1, FLOATS, np.log),
    "log1p": ScalarFunction(1, FLOATS, np.log1p),
    "tanh": ScalarFunction(1, FLOATS, np.tanh),
    "sigmoid": ScalarFunction(1, FLOATS, _sigmoid),
    "erf": ScalarFunction(1, FLOATS, np.vectorize(math.erf, otypes=[np.float64])),
    "erfc": ScalarFunction(1, FLOATS, np.vectorize(math.erfc, otypes=[np.float64])),
    "sin": ScalarFunction(1, FLOATS, np.sin),
    "cos": ScalarFunction(1, FLOATS, np.cos),
    "atan": ScalarFunction(1, FLOATS, np.arctan),
    "eq": ScalarFunction(2, ALL, np.equal, compares=True),
    "lt": ScalarFunction(2, NUMBERS, np.less, compares=True),
    "le": ScalarFunction(2, NUMBERS, np.less_equal, compares=True),
    "and": ScalarFunction(2, BITS, np.bitwise_and),
    "or": ScalarFunction(2, BITS, np.bitwise_or),
    "xor": ScalarFunction(2, BITS, np.bitwise_xor),
    "not": ScalarFunction(1, BITS, np.invert),
    "shl": ScalarFunction(2, INTEGERS, np.left_shift),
    "shr": ScalarFunction(2, INTEGERS, np.right_shift),
    "select": ScalarFunction(3, ALL, np.where),
}


def widened(array: Array) -> Array:
    """`array` in the dtype that arithmetic on it uses."""
    return array.astype(DType.of(array.dtype).computed_as.numpy, copy=False)


@dataclass(frozen=True)
class Pointwise(Primitive, name="pointwise"):
    """One of `SCALAR_FUNCTIONS`, on operands of one shape."""

    function: str

    def infer(self, guards: Guards, *operands: TensorType) -> TensorType:
        spec, last = SCALAR_FUNCTIONS[self.function], operands[-1]
        expected = [last.dtype] * spec.arity
        if self.function == "select":
            expected[0] = DType.BOOL
        if [x.dtype for x in operands] != expected or last.dtype not in spec.dtypes:
            got = ", ".join(str(x.dtype) for x in operands)
            raise ModelError(f"{self.function} is not defined for operands of dtype {got}")
        if not all(guards.same_shape(x.shape, last.shape) for x in operands):
            raise ShapeError(f"shapes differ: {' and '.join(guards.show(x.shape) for x in operands)}")
        return TensorType(DType.BOOL if spec.compares else last.dtype, last.shape)

    def evaluate(self, *operands: Array) -> Array:
        spec = SCALAR_FUNCTIONS[self.function]
        with np.errstate(all="ignore"):
            result = np.asarray(spec.meaning(*map(widened, operands)))
            return result if spec.compares else result.astype(operands[-1].dtype, copy=False)


@dataclass(frozen=True)
class Cast(Primitive, name="cast"):
    """Floats go to integers toward zero; where the result does not fit, it is unspecified."""

    dtype: DType

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            return widened(x).astype(self.dtype.numpy)


@dataclass(frozen=True)
class Bounded(Primitive, name="bounded"):
    """Its int64 operand, unchanged. An element outside low..high is a fault that names `what`."""

    low: Dim
    high: Dim
    what: str

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        if x.dtype is not DType.I64:
            raise ModelError(f"{self.what}: expected dtype int64, got {x.dtype}")
        return x

    def evaluate(self, x: Array) -> Array:
        assert isinstance(self.low, int) and isinstance(self.high, int)
        outside = x[(x < self.low) | (x > self.high)]
        if outside.size:
            raise out_of_range(self.what, int(outside[0]), self.low, self.high)
        return x
