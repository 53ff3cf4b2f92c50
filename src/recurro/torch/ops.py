"""The two ops that every layer runs through, and their place in autograd.

`recurro::forward` gives a program's outputs, then the values that it saves for the gradients of the inputs
at `wrt`. `recurro::backward` takes the inputs, those results, and the outputs' gradients, which may be None.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from recurro.errors import UnsupportedError
from recurro.torch.programs import Program, program_for
from recurro.torch.sources import source_of

_library = torch.library.Library("recurro", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_library.define("forward(str program, Tensor[] inputs, int[] wrt) -> Tensor[]", tags=_TAGS)
_library.define(
    "backward(str program, Tensor[] inputs, int[] wrt, Tensor?[] results, Tensor?[] seeds) -> Tensor[]",
    tags=_TAGS,
)
_FORWARD, _BACKWARD = torch.ops.recurro.forward.default, torch.ops.recurro.backward.default


def run(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The outputs of a program, and after them what it saves."""
    wrt = [n for n, x in enumerate(inputs) if x.requires_grad] if torch.is_grad_enabled() else []
    results: list[torch.Tensor] = _FORWARD(key, inputs, wrt)
    return results


def _program(key: str) -> Program:
    return program_for(key, lambda: source_of(key))


def _forward(key: str, inputs: list[torch.Tensor], wrt: list[int]) -> list[torch.Tensor]:
    return _program(key).run("forward" if wrt else "inference", inputs, tuple(wrt))


def _backward(
    key: str, inputs: list[torch.Tensor], wrt: list[int], results: list[Any], seeds: list[Any]
) -> list[torch.Tensor]:
    seeded = tuple(n for n, seed in enumerate(seeds) if seed is not None)
    return _program(key).run("backward", [*inputs, *results, *(seeds[n] for n in seeded)], tuple(wrt), seeded)


def _blank_forward(key: str, inputs: list[torch.Tensor], wrt: list[int]) -> list[torch.Tensor]:
    return _program(key).blank_results(inputs, tuple(wrt))


def _blank_backward(key: str, inputs: list[torch.Tensor], wrt: list[int], *_: Any) -> list[torch.Tensor]:
    return [inputs[n].new_empty(inputs[n].shape) for n in wrt]


def _below_autograd(op: Any, *arguments: Any) -> list[torch.Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        results: list[torch.Tensor] = op(*arguments)
    return results


def _is_tracked(tensors: Sequence[torch.Tensor | None]) -> bool:
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return tracked or (
        forward_ad._current_level >= 0
        and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    )


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, key: str, wrt: list[int], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        program, results = _program(key), _below_autograd(_FORWARD, key, inputs, wrt)
        count = len(program.source.outputs)
        context.program, context.wrt = program, wrt
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*results[count:])
        # The caller may write to an output that is not kept, as to a last state between two chunks.
        unread = program.unread(inputs, tuple(wrt)) if wrt else ()
        kept = [None if n in unread else y for n, y in enumerate(results, len(inputs))]
        context.save_for_backward(*inputs, *kept)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        key, source, saved = context.program.key, context.program.source, context.saved_tensors
        inputs, results, seeds = (
            saved[: len(source.inputs)],
            saved[len(source.inputs) :],
            seeds[: len(source.outputs)],
        )
        wrt, needed = context.wrt, [n for n, flag in enumerate(context.needs_input_grad[2:]) if flag]
        if not set(needed) <= set(wrt):  # A graph that was captured for inference is being trained.
            wrt, results = needed, _FORWARD(key, inputs, needed)
        found = dict(zip(wrt, _BACKWARD(key, inputs, wrt, results, seeds), strict=True))
        return None, None, *(found[n] if n in needed else None for n in range(len(inputs)))


class _Gradient(torch.autograd.Function):
    """Ties the gradients to all that they depend on, so that a second derivative cannot pass for zero."""

    @staticmethod
    def forward(context: Any, arguments: tuple[Any, ...], *tensors: Any) -> tuple[torch.Tensor, ...]:
        return tuple(_below_autograd(_BACKWARD, *arguments))

    @staticmethod
    def backward(context: Any, *seeds: Any) -> None:
        raise SecondDerivativeError("recurro's layers have no second derivative (double backward)")


class SecondDerivativeError(UnsupportedError, RuntimeError):
    """A RuntimeError too, as torch raises for cuDNN's layers."""


def _tracked_forward(key: str, inputs: list[torch.Tensor], wrt: list[int]) -> list[torch.Tensor]:
    if _is_tracked(inputs):
        return list(_Recurrence.apply(key, wrt, *inputs))
    return _below_autograd(_FORWARD, key, inputs, wrt)


def _tracked_backward(*arguments: Any) -> list[torch.Tensor]:
    tensors = (*arguments[1], *arguments[4])
    if _is_tracked(tensors):
        return list(_Gradient.apply(arguments, *tensors))
    return _below_autograd(_BACKWARD, *arguments)


for _name, _kernel, _tracked, _blank in (
    ("forward", _forward, _tracked_forward, _blank_forward),
    ("backward", _backward, _tracked_backward, _blank_backward),
):
    _library.impl(_name, torch.compiler.disable(_kernel), "CompositeExplicitAutograd")
    _library.impl(_name, torch.compiler.disable(_tracked), "Autograd")
    torch.library.register_fake(f"recurro::{_name}", _blank, lib=_library)
