"""The table of rules.

A rule takes a `OpCall`, then the op's arguments with a term in place of each tensor. It gives a term, or one
for each result, and NotImplemented leaves the op to its decomposition. Rules are written so that the gradient
is torch's also at ties and kinks, which zero states make common. `kinks` asks torch what that is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from recurro.frontends.torch.sketch import Operand, Sketch, Term, dtype_of
from recurro.ir.dtype import DType

F = TypeVar("F", bound=Callable[..., Any])

#: By "aten.add", or by "aten.max.dim" for one overload.
RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class OpCall:
    """`result` is the op's first result, as a fake tensor. A graph that is for a file `exports`."""

    sketch: Sketch
    result: torch.Tensor
    exports: bool

    @property
    def dtype(self) -> DType:
        """The dtype in which the result is computed."""
        return dtype_of(self.result.dtype).computed_as

    def promoted(self, operand: Operand) -> Term:
        return self.sketch.term(operand, self.dtype)


def rule(*names: str) -> Callable[[F], F]:
    """A name is ATen's, unless it starts with "prims."."""

    def register(function: F) -> F:
        RULES.update((name if name.startswith("prims.") else f"aten.{name}", function) for name in names)
        return function

    return register


def axes_of(x: Term, dims: Any) -> list[int]:
    """The axes that a reduction's `dim` names. None and an empty list name all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []
