"""Makes calls whose Python numbers may change, from step to step or from call to call."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.scalars import NumberTensor, call_with_scalars, takes_scalar

_OPERATORS: dict[Any, Any] = {
    **{getattr(operator, x): getattr(torch, x) for x in ("add", "sub", "mul", "pow")},
    **{getattr(operator, x): getattr(torch.Tensor, f"{x[1:]}_") for x in ("iadd", "isub", "imul", "ipow")},
    operator.truediv: torch.div,
    operator.itruediv: torch.Tensor.div_,
    operator.mod: torch.remainder,
    operator.floordiv: torch.floor_divide,
}
#: Each comparison, and the one that gives the same for swapped operands.
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_COMPARISONS = {getattr(operator, name): name for name in _MIRRORS}


def may_change(kind: str, target: Any, place: int | str, number: Any, keywords: Sequence[str]) -> bool:
    """Whether a tensor can stand for the number at this position or keyword of an FX node's call."""
    function = _function_of(kind, target)
    return takes_scalar(function, 1 if target in _COMPARISONS else place, number, keywords)


def performed(kind: str, target: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """What an FX node's call gives. A `NumberTensor` may stand for a number in it."""
    if not any(type(x) is NumberTensor for x in (*args, *kwargs.values())):
        return (
            getattr(args[0], target)(*args[1:], **kwargs)
            if kind == "call_method"
            else target(*args, **kwargs)
        )
    for place, x in (*enumerate(args), *kwargs.items()):
        if isinstance(x, NumberTensor) and not may_change(kind, target, place, x.kind(), list(kwargs)):
            raise UnsupportedError("no tensor can stand for the number in it that keeps changing")
    if target in _COMPARISONS and isinstance(args[0], NumberTensor):
        return call_with_scalars(getattr(torch, _MIRRORS[_COMPARISONS[target]]), args[::-1], kwargs)
    return call_with_scalars(_function_of(kind, target), args, kwargs)


def _function_of(kind: str, target: Any) -> Any:
    if kind == "call_method":
        return getattr(torch.Tensor, target, None)
    return getattr(torch, _COMPARISONS[target]) if target in _COMPARISONS else _OPERATORS.get(target, target)
