"""Rules for the ops that meet complex numbers. No rule for reals is used for them, unless it is named here.

The gradient of a pair of reals is the conjugate Wirtinger derivative, which is torch's convention.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from recurro.errors import UnsupportedError
from recurro.frontends.torch.parts import Complex
from recurro.frontends.torch.rules import draws, indexing, reductions, values  # noqa: F401
from recurro.frontends.torch.rules.pointwise import atan2, hypot
from recurro.frontends.torch.rules.products import convolution, product
from recurro.frontends.torch.rules.table import RULES, OpCall, rule
from recurro.frontends.torch.sketch import Operand, Term, dtype_of, where
from recurro.ir.dtype import DType

#: As `RULES`.
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
#: Whole powers up to this one are products.
_MOST_FACTORS = 16


def meets_complex(args: Any, kwargs: Any) -> bool:
    """Whether any argument is a complex tensor, number or dtype."""
    kinds = (x.dtype if isinstance(x, torch.Tensor) else x for x in tree_leaves((args, kwargs)))
    return any(isinstance(x, complex) or (isinstance(x, torch.dtype) and x.is_complex) for x in kinds)


def _term(call: OpCall, result: Any) -> Any:
    if not isinstance(result, Complex):
        return result
    return result.each(lambda part: call.promoted(part).expanded(call.result.shape)).joined()


def _complex_rule(names: str, operands: int = 0) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function gets so many of its first arguments as `Complex`, and may return one."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(call: OpCall, *args: Any, **kwargs: Any) -> Any:
            given = [_promoted(call, x) for x in args[:operands]]
            return _term(call, function(call, *given, *args[operands:], **kwargs))

        COMPLEX_RULES.update(
            (name if name.startswith("prims.") else f"aten.{name}", run) for name in names.split()
        )
        return function

    return register


def _promoted(call: OpCall, x: Operand) -> Complex:
    """The result of a comparison does not tell the precision."""
    return Complex.of(call.sketch, x, call.dtype if call.dtype.is_float else DType.F64)


def _by_parts(names: str, *places: int) -> None:
    """For ops that only move and add the arguments at those places."""

    def run(real_rule: Callable[..., Any], call: OpCall, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("reduce") not in (None, "add") or isinstance(kwargs.get("alpha"), complex):
            raise UnsupportedError("it multiplies complex numbers by index")

        def part_of(x: Any, name: str) -> Any:
            if isinstance(x, list):
                return [part_of(y, name) for y in x]
            return getattr(_promoted(call, x) if isinstance(x, Term) else complex(x), name)

        real, imag = (
            real_rule(call, *(part_of(x, name) if n in places else x for n, x in enumerate(args)), **kwargs)
            for name in ("real", "imag")
        )
        if real is NotImplemented or call.result.is_complex():
            return real if real is NotImplemented else Complex(real, imag)
        real = real.to(dtype_of(call.result.dtype))
        return real | imag.to(DType.BOOL) if call.dtype is DType.BOOL else real

    for name in names.split():
        _complex_rule(name)(
            functools.partial(run, RULES[name if name.startswith("prims.") else f"aten.{name}"])
        )


def _real_valued(names: str) -> None:
    """For ops that make a tensor, and take at most a shape from another."""
    for name in names.split():
        _complex_rule(name)(functools.partial(_with_no_imag, RULES[f"aten.{name}"]))


def _with_no_imag(real_rule: Callable[..., Term], call: OpCall, *args: Any, **kwargs: Any) -> Any:
    real = real_rule(call, *args, **kwargs)
    return Complex(real, call.promoted(0)) if call.result.is_complex() else real


_by_parts("clone prims.clone lift_fresh_copy _unsafe_view _to_copy prims.convert_element_type", 0)
_by_parts("scalar_tensor cat prims.cat stack flip prims.rev roll repeat tril triu diag_embed", 0)
_by_parts("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", 0)
_by_parts("embedding index_select gather index _unsafe_index sum prims.sum mean cumsum", 0)
_by_parts("full full_like fill copy", 1)
_by_parts("new_full", 2)
_by_parts("where.self prims.where", 1, 2)
_by_parts("masked_fill constant_pad_nd index_put _unsafe_index_put", 0, 2)
_by_parts("scatter scatter_add index_add", 0, 3)
_real_valued("zeros zeros_like new_zeros zero ones ones_like new_ones eye")
_real_valued("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")


def _noise(names: str, scale: float) -> None:
    @_complex_rule(names)
    def draw(call: OpCall, *_: Any, **__: Any) -> Any:
        real_rule = RULES[f"aten.{names.split()[0]}"]
        return (
            Complex(real_rule(call) * scale, real_rule(call) * scale)
            if call.result.is_complex()
            else real_rule(call)
        )


_noise("rand rand_like", 1)
_noise("randn randn_like", math.sqrt(0.5))


def _polar(radius: Term, angle: Term) -> Complex:
    return Complex(radius * angle.apply("cos"), radius * angle.apply("sin"))


rule("complex")(lambda call, real, imag: _term(call, Complex(real, imag)))
rule("polar")(lambda call, radius, angle: _term(call, _polar(radius, angle)))
rule("angle")(lambda call, x: where(x.equals(x), where(x < 0, math.pi, call.promoted(0)), call.promoted(x)))


def _scaled(call: OpCall, z: Complex, factor: Any) -> Complex:
    return z if isinstance(factor, int | float) and factor == 1 else z * _promoted(call, factor)


_complex_rule("add prims.add", 2)(lambda call, a, b, alpha=1: a + _scaled(call, b, alpha))
_complex_rule("sub prims.sub", 2)(lambda call, a, b, alpha=1: a - _scaled(call, b, alpha))
_complex_rule("rsub", 2)(lambda call, a, b, alpha=1: b - _scaled(call, a, alpha))
_complex_rule("neg prims.neg", 1)(lambda call, z: z.turned(2))
_complex_rule("mul prims.mul", 2)(lambda call, a, b: a * b)
_complex_rule("div prims.div", 2)(lambda call, a, b, rounding_mode=None: a / b)
_complex_rule("reciprocal prims.reciprocal", 1)(lambda call, z: _promoted(call, 1) / z)
_complex_rule("addcmul", 3)(lambda call, x, a, b, value=1: x + _scaled(call, a * b, value))
_complex_rule("addcdiv", 3)(lambda call, x, a, b, value=1: x + _scaled(call, a / b, value))
_complex_rule("lerp", 3)(lambda call, start, end, weight: start + (end - start) * weight)
_complex_rule("conj_physical _conj_physical prims.conj_physical", 1)(lambda call, z: z.conjugate())
_complex_rule("isnan", 1)(lambda call, z: ~equal(call, z, z))
_complex_rule("ne prims.ne", 2)(lambda call, a, b: ~equal(call, a, b))
_complex_rule("angle", 1)(lambda call, z: atan2(call, z.imag, z.real))


@_complex_rule("eq prims.eq", 2)
def equal(call: OpCall, a: Complex, b: Complex) -> Term:
    """A Python number is first rounded to the tensor's precision."""
    dtype = dtype_of(torch.result_type(a.real.like, 1j if b.real.like is None else b.real.like))
    return a.real.to(dtype).equals(b.real) & a.imag.to(dtype).equals(b.imag)


def _is_zero(z: Complex) -> Term:
    return z.real.equals(0) & z.imag.equals(0)


def _unless_zero(z: Complex, function: Callable[[Complex], Complex]) -> Complex:
    """At 0 both it and its gradient are 0."""
    zero = _is_zero(z)
    return function(Complex(where(zero, 1, z.real), z.imag)).each(lambda part: where(zero, 0, part))


@_complex_rule("abs prims.abs", 1)
def magnitude(call: OpCall, z: Complex) -> Term:
    return _unless_zero(z, lambda z: Complex(hypot(call, z.real, z.imag), z.imag)).real


@_complex_rule("sgn", 1)
def direction(call: OpCall, z: Complex) -> Complex:
    return _unless_zero(z, lambda z: z / Complex(hypot(call, z.real, z.imag), call.promoted(0)))


@_complex_rule("linalg_vector_norm norm", 1)
def norm(call: OpCall, z: Complex, *args: Any, **kwargs: Any) -> Term:
    return reductions.norm(call, replace(magnitude(call, z), like=z.real.like), *args, **kwargs)


@_complex_rule("exp prims.exp", 1)
def exp(call: OpCall, z: Complex) -> Complex:
    return _polar(z.real.apply("exp"), z.imag)


@_complex_rule("expm1 prims.expm1", 1)
def expm1(call: OpCall, z: Complex) -> Complex:
    half = (z.imag * 0.5).apply("sin")
    return Complex(z.real.apply("expm1") * z.imag.apply("cos") - half * half * 2, exp(call, z).imag)


@_complex_rule("log prims.log", 1)
def log(call: OpCall, z: Complex) -> Complex:
    return Complex(hypot(call, z.real, z.imag).apply("log"), atan2(call, z.imag, z.real))


@_complex_rule("pow prims.pow", 1)
def power(call: OpCall, z: Complex, exponent: Operand) -> Complex:
    if isinstance(exponent, int | float) and abs(exponent) <= _MOST_FACTORS and exponent == int(exponent):
        one = _promoted(call, 1)
        whole = functools.reduce(Complex.__mul__, [z] * abs(int(exponent)) or [one])
        return whole if exponent >= 0 else one / whole
    w, zero = _promoted(call, exponent), _is_zero(z)
    y = exp(call, w * log(call, Complex(where(zero, 1, z.real), z.imag)))
    at_zero = where(w.real > 0, 0, where(_is_zero(w), 1, call.promoted(math.nan)))
    return Complex(where(zero, at_zero, y.real), where(zero, at_zero * 0, y.imag))


_complex_rule("sqrt prims.sqrt", 1)(lambda call, z: power(call, z, 0.5))
_complex_rule("rsqrt prims.rsqrt", 1)(lambda call, z: power(call, z, -0.5))


@_complex_rule("sinh prims.sinh", 1)
def sinh(call: OpCall, z: Complex) -> Complex:
    return Complex(z.real.apply("sinh") * z.imag.apply("cos"), z.real.apply("cosh") * z.imag.apply("sin"))


@_complex_rule("cosh prims.cosh", 1)
def cosh(call: OpCall, z: Complex) -> Complex:
    return Complex(z.real.apply("cosh") * z.imag.apply("cos"), z.real.apply("sinh") * z.imag.apply("sin"))


@_complex_rule("tanh prims.tanh", 1)
def tanh(call: OpCall, z: Complex) -> Complex:
    """Both `sinh` and `cosh` are divided by the real part's cosh, which might overflow."""
    ratio, sine, cosine = z.real.apply("tanh"), z.imag.apply("sin"), z.imag.apply("cos")
    return Complex(ratio * cosine, sine) / Complex(cosine, ratio * sine)


_complex_rule("sin prims.sin", 1)(lambda call, z: sinh(call, z.turned(1)).turned(3))
_complex_rule("cos prims.cos", 1)(lambda call, z: cosh(call, z.turned(1)))
_complex_rule("tan prims.tan", 1)(lambda call, z: tanh(call, z.turned(1)).turned(3))
_complex_rule("sigmoid", 1)(
    lambda call, z: _scaled(call, tanh(call, _scaled(call, z, 0.5)) + _promoted(call, 1), 0.5)
)


@_complex_rule("mm bmm mv dot", 2)
def matrix_product(call: OpCall, a: Complex, b: Complex) -> Complex:
    return a.times(b, functools.partial(product, call))


_complex_rule("vdot", 2)(lambda call, a, b: matrix_product(call, a.conjugate(), b))


@_complex_rule("addmm baddbmm addmv", 3)
def product_and_sum(
    call: OpCall, x: Complex, a: Complex, b: Complex, beta: Any = 1, alpha: Any = 1
) -> Complex:
    return _scaled(call, matrix_product(call, a, b), alpha) + _scaled(call, x, beta)


@_complex_rule("convolution", 2)
def convolved(
    call: OpCall, x: Complex, weight: Complex, bias: Term | None, *settings: Sequence[int]
) -> Complex:
    y = x.times(weight, lambda a, b: convolution(call, a, b, None, *settings))
    if bias is None:
        return y
    return y + _promoted(call, bias).each(lambda part: part.unsqueezed(*range(2 - call.result.ndim, 0)))
