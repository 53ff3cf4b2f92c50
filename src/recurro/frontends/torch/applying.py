"""Runs a `torch.autograd.Function` as plain Python, forward and then backward, so that a trace sees both.

No mode of torch's hears of `apply`. But `Function.apply` ends by calling `apply` of its base, wherever it was
bound, so that is where `intercepted` steps in.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction

from recurro.errors import ModelError, UnsupportedError
from recurro.frontends.torch.functions import is_differentiable, with_backward

#: A backward may apply its own Function again. So many levels of backward passes serve second derivatives.
_DEEPEST = 2


class FunctionModes:
    """The modes in which a trace runs a Function's two passes. These suit a recorder."""

    def wants_backward(self, arguments: Sequence[torch.Tensor]) -> bool:
        return bool(torch.is_grad_enabled())

    def forward(self) -> Any:
        return torch.no_grad()

    def backward(self) -> Any:
        return torch.autocast("cpu", enabled=False)

    def lacks_backward(self, name: str, arguments: Sequence[torch.Tensor]) -> None:
        """Hears of a Function with no backward. Its results get no gradient, unless this raises."""
        raise UnsupportedError(f"cannot trace the autograd.Function {name}: it has no backward")


class ForwardOnly(FunctionModes):
    """For a file, which holds no gradients."""

    def wants_backward(self, arguments: Sequence[torch.Tensor]) -> bool:
        return False


class _Thread(threading.local):
    passes: FunctionModes | None = None
    depth = 0


_thread, _lock = _Thread(), threading.Lock()
_users = 0


@contextlib.contextmanager
def intercepted(passes: FunctionModes) -> Iterator[None]:
    """Meanwhile this thread's Functions run as plain Python. Those of other threads are left to torch."""
    global _users
    outer, _thread.passes = _thread.passes, passes
    with _lock:
        _users += 1
        if _users == 1:
            _SingleLevelFunction.apply = classmethod(_apply)
    try:
        yield
    finally:
        _thread.passes = outer
        with _lock:
            _users -= 1
            if not _users:
                del _SingleLevelFunction.apply


class _Context(FunctionCtx):
    """The `ctx` of both passes. A trace serves any call, so each float argument needs a gradient."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save: Sequence[Any] = ()
        self.non_differentiable: Sequence[Any] = ()
        self.dirty_tensors: Sequence[Any] = ()

    @property
    def saved_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


def _apply(kind: Any, *arguments: Any, **named: Any) -> Any:
    if _thread.passes is None:
        return super(_SingleLevelFunction, kind).apply(*arguments, **named)
    return applied(_thread.passes, kind, arguments, named)


def applied(passes: FunctionModes, kind: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """What `kind.apply` returns."""
    takes_context = kind.setup_context is Function.setup_context
    if named:
        bound = inspect.signature(kind.forward).bind(*[None] * takes_context, *arguments, **named)
        bound.apply_defaults()
        arguments = bound.args[takes_context:]
    context = _Context(tuple(map(is_differentiable, arguments)))
    with passes.forward():
        returned = kind.forward(context, *arguments) if takes_context else kind.forward(*arguments)
        if not takes_context:
            kind.setup_context(context, arguments, returned)
        results = returned if isinstance(returned, tuple) else (returned,)
        varying = list(filter(is_differentiable, arguments))
        # An argument that is returned as it is must not bring its own gradient along.
        own = {id(x): x.detach() for x in results if any(x is y for y in varying)}
    made = [own.get(id(x), x) for x in results]
    constant = [own.get(id(x), x) for x in context.non_differentiable]
    if varying and _thread.depth < _DEEPEST and passes.wants_backward(varying):
        if kind.backward is not Function.backward or kind.vjp is not Function.vjp:
            made = with_backward(
                made, arguments, lambda *seeds: _backward(passes, kind, context, seeds), constant
            )
        elif not _thread.depth and any(
            is_differentiable(x) and all(x is not y for y in constant) for x in made
        ):
            passes.lacks_backward(kind.__name__, varying)
    dirty = set(map(id, context.dirty_tensors))
    made = [x.copy_(new) if id(x) in dirty else new for x, new in zip(results, made, strict=True)]
    return tuple(made) if isinstance(returned, tuple) else made[0]


def _backward(passes: FunctionModes, kind: Any, context: _Context, seeds: tuple[Any, ...]) -> Sequence[Any]:
    backward, count = kind.backward if kind.vjp is Function.vjp else kind.vjp, len(context.needs_input_grad)
    _thread.depth += 1
    try:
        with passes.backward():
            is_boxed = getattr(kind, "boxed_grads_call", False)
            found = backward(context, list(seeds)) if is_boxed else backward(context, *seeds)
    finally:
        _thread.depth -= 1
    gradients = found if isinstance(found, tuple) else (found,)
    if len(gradients) < count or any(x is not None for x in gradients[count:]):
        raise ModelError(
            f"the backward of {kind.__name__} must return {count} gradients, not {len(gradients)}"
        )
    return gradients[:count]
