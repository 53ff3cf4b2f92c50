"""Gives an op the installed torch's gradient at a tie or a kink, where torch's releases differ."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from recurro.frontends.torch.sketch import Operand, Term, where


class At(NamedTuple):
    """An argument that is a tensor of this one number."""

    value: float


@functools.cache
def slopes(op: Any, *arguments: Any) -> tuple[float, ...]:
    """Asks torch for the gradient of `op` with respect to each of the arguments that is an `At`."""

    def ask() -> tuple[float, ...]:
        tensors = {
            n: torch.tensor([x.value], dtype=torch.float64, device="cpu", requires_grad=True)
            for n, x in enumerate(arguments)
            if isinstance(x, At)
        }
        y = op(*(tensors.get(n, x) for n, x in enumerate(arguments)))
        # The node is called by itself, since autograd's engine would start threads that forbid a fork.
        gradients = y.grad_fn(torch.ones_like(y))
        listed = gradients if isinstance(gradients, tuple) else (gradients,)
        pairs = zip(y.grad_fn.next_functions, listed, strict=True)
        found = {id(node.variable): float(g.detach()) for (node, _), g in pairs if node is not None}
        return tuple(found[id(x)] for x in tensors.values())

    with ThreadPoolExecutor(1) as fresh:  # A new thread is in none of the modes of the trace.
        return fresh.submit(ask).result()


def kinked(
    y: Term, at: Term, operands: Sequence[Operand], written: Sequence[float], asked: Sequence[float]
) -> Term:
    """Gives `y`, with the `asked` slopes where `at` is true. Its formula has the `written` ones there.

    The slopes are those of the operands that are terms.
    """
    terms = [x for x in operands if isinstance(x, Term)]
    own = [slope for x, slope in zip(operands, written, strict=True) if isinstance(x, Term)]
    if not y.dtype.is_float or all(map(math.isclose, own, asked)):
        return y
    value = y.detached()
    for x, slope in zip(terms, asked, strict=True):
        if slope:
            finite = where(x.apply("abs") < math.inf, x, 0)
            value = value + (finite - finite.detached()) * slope
    return where(at, value, y)
