"""Rules for the ops that choose among their operands, or bend at a point."""

from typing import Any

import torch

from recurro.frontends.torch.rules.kinks import At, kinked, slopes
from recurro.frontends.torch.rules.table import OpCall, rule
from recurro.frontends.torch.sketch import Operand, Term, where
from recurro.ir.dtype import DType

aten = torch.ops.aten


def _bent(y: Term, x: Term, at: Operand, written: float, op: Any, *arguments: Any) -> Term:
    """Where `x` equals `at`, the formula `y` has the `written` slope, but gets that of `op(*arguments)`."""
    return kinked(y, x.equals(at), [x], [written], slopes(op, *arguments))


def _clamped(call: OpCall, op: Any, x: Term, low: Operand, high: Operand) -> Term:
    """`op` takes both bounds."""
    x, bounds = call.promoted(x), (low, high)
    low, high = (None if bound is None else call.promoted(bound) for bound in bounds)
    y = x if low is None else where(_or_nan(x < low, low, bounds[0]), low, x)
    y = y if high is None else where(_or_nan(y > high, high, bounds[1]), high, y)
    # Each has a place, an example of x and the bounds there, and the slopes of the formula.
    if low is None or high is None:
        ties = [(x.equals(high if low is None else low), (0, 0, 0), (1, 0, 0))]
    else:
        apart, together = low < high, low.equals(high)
        ties = [
            (apart & x.equals(low), (0, 0, 1), (1, 0, 0)),
            (apart & x.equals(high), (1, 0, 1), (1, 0, 0)),
            (together & (x < low), (-1, 0, 0), (0, 1, 0)),
            (together & x.equals(low), (0, 0, 0), (1, 0, 0)),
            (together & (x > low), (1, 0, 0), (0, 0, 1)),
        ]
    operands = [x, *(call.promoted(bound) if isinstance(bound, Term) else bound for bound in bounds)]
    for at, example, written in ties:
        arguments = (
            At(n) if isinstance(operand, Term) else None if operand is None else n
            for operand, n in zip(operands, example, strict=True)
        )
        y = kinked(y, at, operands, written, slopes(op, *arguments))
    return y


def _or_nan(passes: Term, bound: Term, given: Operand) -> Term:
    """A bound that is NaN always wins. `given` is the bound as the op took it."""
    return passes | ~bound.equals(bound) if isinstance(given, Term) or given != given else passes


def _above(x: Any, low: Any, _: None) -> Any:
    return aten.clamp_min(x, low)


def _below(x: Any, _: None, high: Any) -> Any:
    return aten.clamp_max(x, high)


rule("clamp")(lambda call, x, min=None, max=None: _clamped(call, aten.clamp, x, min, max))
rule("clamp_min")(lambda call, x, min: _clamped(call, _above, x, min, None))
rule("clamp_max")(lambda call, x, max: _clamped(call, _below, x, None, max))


def _extreme(name: str, wins: str) -> None:
    @rule(f"{name}imum", f"{name}.other", f"prims.{name}imum")
    def extreme(call: OpCall, a: Operand, b: Operand) -> Term:
        a, b = call.promoted(a), call.promoted(b)
        asked = slopes(getattr(aten, f"{name}imum"), At(0), At(0))
        return kinked(a.pair(name, b), a.equals(b), [a, b], [0.5, 0.5], asked)

    @rule(f"f{name}")
    def skipping_nan(call: OpCall, a: Term, b: Term) -> Term:
        a, b = call.promoted(a), call.promoted(b)
        y = where(a.pair(wins, b, DType.BOOL) | ~b.equals(b), a, b)
        return kinked(y, a.equals(b), [a, b], [1, 0], slopes(getattr(aten, f"f{name}"), At(0), At(0)))


_extreme("max", "greater_or_equal")
_extreme("min", "less_or_equal")


@rule("abs", "prims.abs")
def absolute(call: OpCall, x: Term) -> Term:
    x = call.promoted(x)
    return _bent(x.apply("abs"), x, 0, 0, aten.abs, At(0))


def _between(x: Term, low: float, high: float) -> Term:
    """It has no gradient at a bound."""
    below, above = x.pair("less_or_equal", low, DType.BOOL), x.pair("greater_or_equal", high, DType.BOOL)
    return where(below, low, where(above, high, x))


@rule("hardtanh")
def hardtanh(call: OpCall, x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    x = call.promoted(x)
    y = _bent(_between(x, min_val, max_val), x, min_val, 0, aten.hardtanh, At(-1))
    return _bent(y, x, max_val, 0, aten.hardtanh, At(1))


@rule("hardsigmoid")
def hardsigmoid(call: OpCall, x: Term) -> Term:
    x = x.wide()
    y = _bent(_between(x + 3, 0, 6) / 6, x, -3, 0, aten.hardsigmoid, At(-3))
    return _bent(y, x, 3, 0, aten.hardsigmoid, At(3))


@rule("hardswish")
def hardswish(call: OpCall, x: Term) -> Term:
    x = x.wide()
    y = _bent(x * _between(x + 3, 0, 6) / 6, x, -3, 0, aten.hardswish, At(-3))
    return _bent(y, x, 3, 1, aten.hardswish, At(3))


def _beyond(x: Term, threshold: float, value: float) -> Term:
    return where(x.pair("less_or_equal", threshold, DType.BOOL), value, x)


@rule("threshold")
def threshold(call: OpCall, x: Term, threshold: float, value: float) -> Term:
    x = x.wide()
    return _bent(_beyond(x, threshold, value), x, threshold, 0, aten.threshold, At(0), 0, 1)


@rule("relu")
def relu(call: OpCall, x: Term) -> Term:
    x = x.wide()
    return _bent(_beyond(x, 0, 0), x, 0, 0, aten.relu, At(0))


def _leaky(name: str, example: Any) -> None:
    @rule(name)
    def leaky(call: OpCall, x: Term, negative_slope: Operand = 0.01) -> Term:
        x = x.wide()
        is_whole_at_zero = slopes(getattr(aten, name), At(0), example)[0] == 1
        return where(~(x < 0) if is_whole_at_zero else x > 0, x, x * negative_slope)


_leaky("leaky_relu", 0.5)
_leaky("_prelu_kernel", At(0.5))
