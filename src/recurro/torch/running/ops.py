"""The two ops that stand for a layer in torch's graphs, and their place in autograd.

`recurro::forward` gives a program's outputs, then the values that it saves for the gradients of the inputs
at `wrt`. `recurro::backward` takes the inputs, those results, and the outputs' gradients, which may be None.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from recurro.errors import UnsupportedError
from recurro.frontends.torch import internals
from recurro.torch.running.programs import LayerProgram, program_for
from recurro.torch.running.sources import source_of
from recurro.torch.running.tensors import Tensors

_library = torch.library.Library("recurro", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_library.define("forward(str program, Tensor[] inputs, int[] wrt) -> Tensor[]", tags=_TAGS)
_library.define(
    "backward(str program, Tensor[] inputs, int[] wrt, Tensor?[] results, Tensor?[] seeds) -> Tensor[]",
    tags=_TAGS,
)
FORWARD, BACKWARD = torch.ops.recurro.forward.default, torch.ops.recurro.backward.default
#: Torch's `kVmapNumLevels`.
_VMAP_LEVELS = 64


class SecondDerivativeError(UnsupportedError, RuntimeError):
    """A RuntimeError too, as torch raises for cuDNN's layers."""


def program_of(key: str) -> LayerProgram:
    return program_for(key, source_of)


def _forward(key: str, inputs: Tensors, wrt: Sequence[int]) -> list[torch.Tensor]:
    return program_of(key).step(inputs, tuple(wrt)).forward(inputs)


def _backward(key: str, inputs: Tensors, wrt: Sequence[int], *others: Any) -> list[torch.Tensor]:
    return program_of(key).step(inputs, tuple(wrt)).backward(inputs, *others)


def _blank_forward(key: str, inputs: Tensors, wrt: Sequence[int]) -> list[torch.Tensor]:
    return program_of(key).blank_results(inputs, tuple(wrt))


def _blank_backward(key: str, inputs: Tensors, wrt: Sequence[int], *_: Any) -> list[torch.Tensor]:
    return [inputs[n].new_empty(inputs[n].shape) for n in wrt]


@register_flop_formula(torch.ops.recurro.forward, get_raw=True)
def _forward_flops(key: str, inputs: Tensors, wrt: Sequence[int], **_: Any) -> int:
    return program_of(key).flops(inputs, tuple(wrt), None)


@register_flop_formula(torch.ops.recurro.backward, get_raw=True)
def _backward_flops(
    key: str, inputs: Tensors, wrt: Sequence[int], results: Tensors, seeds: Tensors, **_: Any
) -> int:
    return program_of(key).flops(inputs, tuple(wrt), seeds)


@dataclass(frozen=True)
class _Call:
    """What an op takes beside its tensors."""

    program: LayerProgram
    wrt: tuple[int, ...]

    def below_autograd(self, op: Any, inputs: Tensors, *others: Tensors) -> tuple[Any, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(op(self.program.key, list(inputs), list(self.wrt), *map(list, others)))


class _Function(torch.autograd.Function):
    """Its arguments are a `_Call` and tensors."""

    @classmethod
    def call(cls, key: str, wrt: Sequence[int], *tensors: Any) -> list[torch.Tensor]:
        call, present = _Call(program_of(key), tuple(wrt)), [x for x in tensors if x is not None]
        if any(map(is_legacy_batchedtensor, present)):
            return cls._over_gradients(call, tensors)
        return list((cls.apply if _are_tracked(present) else cls.forward)(call, *tensors))

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], call: _Call, *tensors: Any) -> tuple[Any, int]:
        return cls._over_slices(call, info.batch_size, list(zip(tensors, axes[1:], strict=True))), 0

    @classmethod
    def _over_gradients(cls, call: _Call, tensors: Tensors) -> list[torch.Tensor]:
        """For `is_grads_batched`, which uses torch's older vmap. That one asks a function for no rule."""
        opened = [_unbatched(x) if x is not None and is_legacy_batchedtensor(x) else (0, x) for x in tensors]
        level, batched = max(opened, key=lambda pair: pair[0])
        pairs = [(y, 0) if own == level else (x, None) for x, (own, y) in zip(tensors, opened, strict=True)]
        return [torch._add_batch_dim(y, 0, level) for y in cls._over_slices(call, len(batched), pairs)]

    @classmethod
    def _over_slices(cls, call: _Call, size: int, pairs: Sequence[tuple[Any, int | None]]) -> tuple[Any, ...]:
        """Calls it on each slice of the tensors that are paired with an axis, and stacks the results."""
        slices = ([x if at is None else x.select(at, n) for x, at in pairs] for n in range(size))
        results = (cls.call(call.program.key, call.wrt, *each) for each in slices)
        return tuple(map(torch.stack, zip(*results, strict=True)))


class _Recurrence(_Function):
    @staticmethod
    def forward(call: _Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return call.below_autograd(FORWARD, inputs)

    @staticmethod
    def setup_context(context: Any, arguments: Sequence[Any], results: Tensors) -> None:
        call, *inputs = arguments
        context.call = call
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*results[len(call.program.source.outputs) :])
        unread = call.program.unread(inputs, call.wrt) if call.wrt else ()
        kept = [None if n in unread else y for n, y in enumerate(results, len(inputs))]
        context.save_for_backward(*inputs, *kept)

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, saved = context.call, context.saved_tensors
        key, source = call.program.key, call.program.source
        inputs, results = saved[: len(source.inputs)], saved[len(source.inputs) :]
        needed = tuple([n for n, flag in enumerate(context.needs_input_grad[1:]) if flag])
        if needed != call.wrt and not set(needed) <= set(call.wrt):  # as in a graph captured for inference
            call, results = replace(call, wrt=needed), tracked_forward(key, inputs, needed)
        backward = BACKWARD if torch.compiler.is_compiling() else tracked_backward
        seeds = seeds[: len(source.outputs)]
        found = dict(zip(call.wrt, backward(key, inputs, call.wrt, results, seeds), strict=True))
        reached = set(needed) - call.program.unreached(inputs, call.wrt, seeds)
        return None, *[found[n] if n in reached else None for n in range(len(inputs))]


class _Gradient(_Function):
    """Ties the gradients to all that they depend on, so that a second derivative cannot pass for zero."""

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[torch.Tensor, ...]:
        first, last = len(call.program.source.inputs), len(tensors) - len(call.program.source.outputs)
        return call.below_autograd(BACKWARD, tensors[:first], tensors[first:last], tensors[last:])

    @staticmethod
    def setup_context(context: Any, arguments: Sequence[Any], results: Tensors) -> None:
        pass

    @staticmethod
    def backward(context: Any, *seeds: Any) -> None:
        raise SecondDerivativeError("recurro's layers have no second derivative (double backward)")


def _unbatched(x: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The highest level at which the older vmap has batched x, and x with that level as its first axis.

    Torch shows no levels. But taking off one that a tensor lacks gives an axis of the size asked for.
    """
    for level in reversed(range(_VMAP_LEVELS)):
        if len(opened := torch._remove_batch_dim(x, level, 0, 0)):
            return level, opened
    raise UnsupportedError("cannot run the layer on an empty batch of gradients")


def _are_tracked(tensors: Tensors) -> bool:
    return bool(
        (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        or torch._C._are_functorch_transforms_active()
        or (internals.is_in_forward_mode() and any(forward_ad.unpack_dual(x)[1] is not None for x in tensors))
    )


@torch.compiler.disable
def tracked_forward(key: str, inputs: Tensors, wrt: Sequence[int]) -> list[torch.Tensor]:
    return _Recurrence.call(key, wrt, *inputs)


@torch.compiler.disable
def tracked_backward(
    key: str, inputs: Tensors, wrt: Sequence[int], results: Tensors, seeds: Tensors
) -> list[torch.Tensor]:
    return _Gradient.call(key, wrt, *inputs, *results, *seeds)


for _name, _kernel, _tracked, _blank in (
    ("forward", _forward, tracked_forward, _blank_forward),
    ("backward", _backward, tracked_backward, _blank_backward),
):
    _library.impl(_name, torch.compiler.disable(_kernel), "CompositeExplicitAutograd")
    _library.impl(_name, _tracked, "Autograd")
    torch.library.register_fake(f"recurro::{_name}", _blank, lib=_library)
