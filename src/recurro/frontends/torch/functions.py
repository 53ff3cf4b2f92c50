"""Records results that have a backward pass of their own, as those of a `torch.autograd.Function` do.

A backward pass is recorded right after its forward pass, between `begin_backward` and `end_backward`. Those
two are calls like torch's own, so a script can hold them. On a recorder they make one `custom_gradient`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.overrides import handle_torch_function, has_torch_function

from recurro.errors import ModelError
from recurro.frontends.torch.recorder import Recorder, active
from recurro.frontends.torch.sketch import OpenGraph, Term, hint_of

#: Takes a gradient for each result, and gives one for each argument. None stands for no gradient.
Backward: TypeAlias = Callable[..., Sequence[Any]]


class _OpenPass(NamedTuple):
    """A backward pass that is being recorded into `region`, and the values of its forward pass."""

    exit: ExitStack
    region: OpenGraph
    results: list[Term]


_open: weakref.WeakKeyDictionary[Recorder, list[_OpenPass]] = weakref.WeakKeyDictionary()


def is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def with_backward(
    results: Sequence[Any], arguments: Sequence[Any], backward: Backward, constant: Sequence[Any] = ()
) -> list[Any]:
    """The results, whose gradients now reach the arguments through `backward`, unless they are `constant`."""
    varying = [x for x in results if is_differentiable(x) and not any(x is y for y in constant)]
    if not varying:
        return list(results)
    varying = list({id(x): x for x in varying}.values())
    seeds = dict(zip(map(id, varying), begin_backward(varying), strict=True))
    # As in torch, a tensor that is returned twice gets its whole gradient in its last place.
    given = [seeds.pop(id(x)) if id(x) in seeds else _no_gradient(x) for x in reversed(results)]
    pairs = zip(arguments, backward(*reversed(given)), strict=True)
    reached = [(x, _fitted(found, x)) for x, found in pairs if found is not None and is_differentiable(x)]
    made = end_backward(varying, [x for x, _ in reached], [found for _, found in reached])
    replaced = dict(zip(map(id, varying), made, strict=True))
    return [replaced.get(id(x), x) for x in results]


def _no_gradient(result: Any) -> torch.Tensor | None:
    return torch.zeros_like(result) if isinstance(result, torch.Tensor) else None


def _fitted(gradient: Any, argument: torch.Tensor) -> torch.Tensor:
    """Autograd sums a gradient over the axes along which its argument was broadcast, and converts it."""
    if not isinstance(gradient, torch.Tensor):
        raise ModelError(f"a backward must return tensors or None, but returned a {type(gradient).__name__}")
    got, wanted = (list(map(hint_of, x.shape)) for x in (gradient, argument))
    if len(got) < len(wanted) or any(n not in (1, m) for n, m in zip(wanted[::-1], got[::-1], strict=False)):
        raise ModelError(f"a backward returned a gradient of shape {got} for an argument of shape {wanted}")
    fitted: torch.Tensor = gradient if got == wanted else gradient.sum_to_size(argument.shape)
    return fitted if fitted.dtype == argument.dtype else fitted.to(argument.dtype)


def begin_backward(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """Gives a gradient for each result. The calls from here to `end_backward` are the backward pass."""
    if (recorder := active.recorder) is not None:
        return _opened(recorder, results)
    if has_torch_function(results):
        return list(handle_torch_function(begin_backward, results, results))
    return [torch.zeros_like(x) for x in results]


def end_backward(
    results: list[torch.Tensor], arguments: list[torch.Tensor], gradients: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Gives the results again, with the backward pass that has found these gradients of the arguments."""
    if (recorder := active.recorder) is not None:
        return _closed(recorder, results, arguments, gradients)
    if has_torch_function(results):
        return list(handle_torch_function(end_backward, results, results, arguments, gradients))
    # A script runs without a recorder to learn what requires gradients, and to fill caches that need none.
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in arguments)
    return [x.detach().requires_grad_(is_tracked).clone() for x in results]


def _opened(recorder: Recorder, results: list[torch.Tensor]) -> list[torch.Tensor]:
    stack, values = ExitStack(), [replace(recorder.term(x), like=None) for x in results]
    region = stack.enter_context(recorder.sketch.region(is_loop=False))
    _open.setdefault(recorder, []).append(_OpenPass(stack, region, values))
    # What the pass computes from a result must lie in the region, where that has a gradient again.
    for x, value in zip(results, values, strict=True):
        recorder.memory.bind(recorder.twin(x), replace(value, depth=recorder.sketch.depth))
    pairs = zip(results, values, strict=True)
    return [recorder.tensor(region.input(value.dtype), x.shape, x.dtype) for x, value in pairs]


def _closed(
    recorder: Recorder,
    results: list[torch.Tensor],
    arguments: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> list[torch.Tensor]:
    stack, region, values = _open[recorder].pop()
    with recorder.labelled("autograd.Function"):
        with stack:
            body = region.close(list(map(recorder.term, gradients)))
        for x, value in zip(results, values, strict=True):
            recorder.memory.bind(recorder.twin(x), value)
        if arguments and torch.is_grad_enabled():
            operands, dtypes = [*values, *map(recorder.term, arguments)], [x.dtype for x in values]
            terms = recorder.sketch.emit_region(
                "custom_gradient", operands, dtypes, body, results=len(values)
            )
        else:
            terms = [x.detached() for x in values]
    return [recorder.tensor(term, x.shape, x.dtype) for term, x in zip(terms, results, strict=True)]
