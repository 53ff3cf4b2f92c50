"""Keeps the inner values of an op on 16-bit floats in float32, so that only its result is rounded."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar
from typing import cast as typed

from recurro.ops.array import cast
from recurro.ops.builder import Tensor

F = TypeVar("F", bound=Callable[..., Tensor])


def widen(x: Tensor) -> Tensor:
    return cast(x, x.dtype.computed_as)


def rounded_once(build: F) -> F:
    """Runs a builder on widened operands. Its result gets the dtype of the first."""

    @functools.wraps(build)
    def wrapped(first: Tensor, *others: Any, **attributes: Any) -> Tensor:
        operands = (widen(x) if isinstance(x, Tensor) else x for x in (first, *others))
        return cast(build(*operands, **attributes), first.dtype)

    return typed(F, wrapped)
