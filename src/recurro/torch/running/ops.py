"""The two ops that stand for a layer in torch's graphs, and their place in autograd.

`recurro::forward` gives a program's outputs, then the values that it saves for the gradients of the inputs
at `wrt`. `recurro::backward` takes the inputs, those results, and the outputs' gradients, which may be None.
A higher derivative, or one in forward mode, is another program for the same two ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from recurro.errors import UnsupportedError
from recurro.frontends.derivatives import Derivation
from recurro.frontends.torch import internals
from recurro.ir.dtype import DType
from recurro.torch.running.programs import LayerProgram, program_for
from recurro.torch.running.sources import source_of
from recurro.torch.running.tensors import Tensors, wrt_of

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

    def results(self, inputs: Tensors) -> list[torch.Tensor]:
        """Those of a forward pass that only the backward pass will read."""
        return list(tracked_forward(self.program.key, [x.detach() for x in inputs], self.wrt))

    def gradients(self, inputs: Tensors, results: Tensors, seeds: Tensors) -> dict[int, torch.Tensor]:
        """By position, those of the inputs that the seeds reach."""
        backward = BACKWARD if torch.compiler.is_compiling() else tracked_backward
        found = backward(self.program.key, inputs, self.wrt, results, seeds)
        unreached = self.program.unreached(inputs, self.wrt, seeds)
        return {n: x for n, x in zip(self.wrt, found, strict=True) if n not in unreached}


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
        context.save_for_forward(*inputs)
        context.count = len(results)

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, saved = context.call, context.saved_tensors
        source = call.program.source
        inputs, results = saved[: len(source.inputs)], saved[len(source.inputs) :]
        needed = _positions(context.needs_input_grad[1:])
        if not set(needed) <= set(call.wrt):  # as in a graph captured for inference
            call = replace(call, wrt=needed)
            results = call.results(inputs)
        found = call.gradients(inputs, results, seeds[: len(source.outputs)])
        return None, *[found.get(n) if n in needed else None for n in range(len(inputs))]

    @staticmethod
    def jvp(context: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = _tangents(context.call.program, context.saved_tensors, tangents)
        return tuple(map(found.get, range(context.count)))


class _Gradient(_Function):
    """The backward pass. Its derivatives are those of a program that runs both passes from the inputs and the
    seeds, so none goes through the forward pass's results."""

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[torch.Tensor, ...]:
        first, last = len(call.program.source.inputs), len(tensors) - len(call.program.source.outputs)
        return call.below_autograd(BACKWARD, tensors[:first], tensors[first:last], tensors[last:])

    @staticmethod
    def setup_context(context: Any, arguments: Sequence[Any], results: Tensors) -> None:
        call, *tensors = arguments
        first, last = len(call.program.source.inputs), len(tensors) - len(call.program.source.outputs)
        context.call, context.count, context.seeded = call, len(tensors), _nonzero(tensors[last:])
        # Where the inputs of that program are among the tensors.
        context.places = (*range(first), *(last + n for n in context.seeded))
        context.set_materialize_grads(False)
        context.save_for_backward(*[tensors[n] for n in context.places])
        context.save_for_forward(*[tensors[n] for n in context.places])

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        inputs, used, found = context.saved_tensors, _nonzero(seeds), {}
        needed = _positions([context.needs_input_grad[1 + n] for n in context.places])
        if context.seeded and used and needed:
            how = Derivation(tuple(context.call.wrt[n] for n in used), context.seeded, forward=False)
            call = _Call(context.call.program.derived(how), needed)
            gradients = call.gradients(inputs, call.results(inputs), [seeds[n] for n in used])
            found = {context.places[n]: gradient for n, gradient in gradients.items()}
        return None, *map(found.get, range(context.count))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, found = context.call, {}
        if context.seeded:
            program = call.program.derived(Derivation(call.wrt, context.seeded, forward=False))
            found = _tangents(program, context.saved_tensors, [tangents[n] for n in context.places])
        return tuple(map(found.get, range(len(call.wrt))))


def _tangents(program: LayerProgram, inputs: Tensors, tangents: Tensors) -> dict[int, torch.Tensor]:
    """By position, those of the program's float outputs."""
    if not (given := _nonzero(tangents)):
        return {}
    floats = _positions([DType.of(y.dtype).is_float for y in program.source.outputs])
    tensors = [*inputs, *[tangents[n].to(inputs[n].dtype) for n in given]]
    key = program.derived(Derivation(given, floats, forward=True)).key
    return dict(zip(floats, tracked_forward(key, tensors, wrt_of(tensors)), strict=False))


def _positions(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple([n for n, flag in enumerate(flags) if flag])


def _nonzero(vectors: Tensors) -> tuple[int, ...]:
    """Autograd has zeros that own no memory."""
    return _positions([x is not None and not x._is_zerotensor() for x in vectors])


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
    return _Gradient.call(key, wrt, *inputs, *[y if y is None else y.detach() for y in results], *seeds)


for _name, _kernel, _tracked, _blank in (
    ("forward", _forward, tracked_forward, _blank_forward),
    ("backward", _backward, tracked_backward, _blank_backward),
):
    _library.impl(_name, torch.compiler.disable(_kernel), "CompositeExplicitAutograd")
    _library.impl(_name, _tracked, "Autograd")
    torch.library.register_fake(f"recurro::{_name}", _blank, lib=_library)
