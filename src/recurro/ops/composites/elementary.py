"""The elementwise ops that are one scalar function each."""

from collections.abc import Callable

from recurro.ops.builder import Operand, Tensor, pointwise
from recurro.ops.composite import ELEMENTWISE, composite


def _unary(name: str, onnx: str, function: str | None = None) -> Callable[[Tensor], Tensor]:
    @composite(name, onnx=onnx)
    def build(x: Tensor) -> Tensor:
        return pointwise(function or name, x)

    return build


def _binary(name: str, onnx: str, function: str | None = None) -> Callable[[Tensor, Operand], Tensor]:
    @composite(name, onnx=onnx, method=ELEMENTWISE)
    def build(a: Tensor, b: Tensor) -> Tensor:
        return pointwise(function or name, a, b)

    return build  # type: ignore[return-value]  # A node's operands are tensors; a builder may pass a number.


@composite("erfc", method=None)
def erfc(x: Tensor) -> Tensor:
    return pointwise("erfc", x)


def mirrored(x: Tensor) -> Tensor:
    """|x| with the slope 1 at 0. A smooth function that is built on it keeps its derivatives there."""
    return pointwise("select", x < 0, -x, x)


absolute = _unary("abs", "Abs")
neg = _unary("neg", "Neg")
floor = _unary("floor", "Floor")
ceil = _unary("ceil", "Ceil")
round_to_even = _unary("round", "Round")
sqrt = _unary("sqrt", "Sqrt")
exp = _unary("exp", "Exp")
expm1 = _unary("expm1", "Expm1")
log = _unary("log", "Log")
log1p = _unary("log1p", "Log1p")
tanh = _unary("tanh", "Tanh")
sigmoid = _unary("sigmoid", "Sigmoid")
erf = _unary("erf", "Erf")
sin = _unary("sin", "Sin")
cos = _unary("cos", "Cos")
atan = _unary("atan", "Atan")
logical_not = _unary("logical_not", "Not", "not")
bitwise_not = _unary("bitwise_not", "BitwiseNot", "not")

add = _binary("add", "Add")
sub = _binary("sub", "Sub")
mul = _binary("mul", "Mul")
div = _binary("div", "Div")
equal = _binary("equal", "Equal", "eq")
less = _binary("less", "Less", "lt")
less_or_equal = _binary("less_or_equal", "LessOrEqual", "le")
logical_and = _binary("logical_and", "And", "and")
logical_or = _binary("logical_or", "Or", "or")
logical_xor = _binary("logical_xor", "Xor", "xor")
bitwise_and = _binary("bitwise_and", "BitwiseAnd", "and")
bitwise_or = _binary("bitwise_or", "BitwiseOr", "or")
bitwise_xor = _binary("bitwise_xor", "BitwiseXor", "xor")
