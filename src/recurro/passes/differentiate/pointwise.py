"""The derivative of each scalar function. At a kink it takes the value that PyTorch does."""

import math
from collections.abc import Callable, Mapping

from recurro.ops.array import where
from recurro.ops.builder import Tensor, pointwise

#: For each operand, its gradient from the result's gradient, the result and the operands. None is zero.
Partials = tuple[Callable[..., Tensor] | None, ...]


def _share(g: Tensor, lesser: Tensor, greater: Tensor) -> Tensor:
    """What `greater` gets of the gradient of the maximum."""
    return where(greater < lesser, 0, where(pointwise("eq", lesser, greater), g * 0.5, g))


def _base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if b.filled_with == 2:
        return g * (a + a)
    return where(pointwise("eq", b, 0), 0, g * (b * pointwise("pow", a, b - 1)))


def _exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(pointwise("and", pointwise("eq", a, 0), b >= 0), 0, g * (y * pointwise("log", a)))


PARTIALS: Mapping[str, Partials] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "rem": (lambda g, y, a, b: g, lambda g, y, a, b: g * pointwise("round", (y - a) / b)),
    "pow": (_base, _exponent),
    "min": (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
    "max": (lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: where(x < 0, -g, where(x > 0, g, 0)),),
    "floor": (None,),
    "ceil": (None,),
    "round": (None,),
    "detach": (None,),
    "instead": (None, lambda g, y, x, z: g),
    "rescale": (lambda g, y, x, z: g, lambda g, y, x, z: g * x),
    "sqrt": (lambda g, y, x: g / (y + y),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "erf": (lambda g, y, x: g * (pointwise("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
    "erfc": (lambda g, y, x: g * (pointwise("exp", -(x * x)) * (-2 / math.sqrt(math.pi))),),
    "sin": (lambda g, y, x: g * pointwise("cos", x),),
    "cos": (lambda g, y, x: -g * pointwise("sin", x),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "select": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
}
