"""The way from a layer to its kernels: straight for plain eager calls, and else through the ops.

A trip through torch's dispatcher costs more than a small layer does.
"""

from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor

from recurro.frontends.torch import internals
from recurro.torch import ops
from recurro.torch.steps import Step, Tensors

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


def run(key: str, inputs: list[torch.Tensor]) -> Tensors:
    """The outputs of a program. Other tensors may follow them."""
    wrt = [n for n, x in enumerate(inputs) if x.requires_grad] if torch.is_grad_enabled() else []
    results: Tensors = (ops.FORWARD if torch.compiler.is_compiling() else _eager)(key, inputs, wrt)
    return results


@torch.compiler.disable
def _eager(key: str, inputs: list[torch.Tensor], wrt: list[int]) -> Any:
    if inputs[0].is_meta or not _are_plain(inputs):
        return ops.tracked_forward(key, inputs, wrt)
    program = ops.program_of(key)
    step = program.step(inputs, tuple(wrt))
    return _Eager.apply((program, step), *inputs) if wrt else step.forward(inputs)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, found: tuple[Any, Step], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.program, context.step = _, step = found
        # A checkpoint may run one of its two passes through the ops, so its hooks must see what those save.
        context.packed = not internals.has_saved_tensor_hooks()
        results = step.forward(inputs, context.packed)
        context.set_materialize_grads(False)
        # The caller may write to an output that is not kept, as to a last state between two chunks.
        unread = step.unread_outputs if context.packed else step.unread
        # So may an optimiser to a bias, which torch's own layers do not save either.
        idle = step.unread_inputs if context.packed else ()
        context.idle = {n: inputs[n] for n in idle if type(inputs[n]) is torch.nn.Parameter}
        context.save_for_backward(
            *[None if n in context.idle else x for n, x in enumerate(inputs)],
            *[None if n in unread else y for n, y in enumerate(results)],
        )
        return tuple(results[: step.count])

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        step, saved = context.step, context.saved_tensors
        inputs, results = list(saved[: len(step.types)]), saved[len(step.types) :]
        for n, x in context.idle.items():
            inputs[n] = x
        given = [x for x in seeds if x is not None]
        tensors = [x for x in saved if x is not None] + given
        if torch.is_grad_enabled() or not _are_plain(tensors) or any(map(is_legacy_batchedtensor, given)):
            results = step.unpacked(results) if context.packed else results
            found = ops.tracked_backward(context.program.key, inputs, step.wrt, results, seeds)
        else:
            found = step.backward(inputs, results, seeds, context.packed)
        gradients: list[torch.Tensor | None] = [None] * (1 + len(inputs))
        unreached = step.unreached(seeds)
        for n, gradient in zip(step.wrt, found, strict=True):
            gradients[1 + n] = None if n in unreached else gradient
        return tuple(gradients)


def hold_their_elements(tensors: Tensors) -> bool:
    """Whether each is dense, and none is of a subclass that computes torch's ops in its own way, as a sharded
    or a quantized tensor does. Such a class knows nothing of our ops. Those that torch traces with do."""
    for x in tensors:
        kind = type(x)
        if x.layout != torch.strided or (kind not in _PLAIN and _has_own_ops(kind)):
            return False
    # `torch.func.functionalize` takes no autograd.Function.
    is_transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    return not (is_transformed and any(map(torch._is_functional_tensor, tensors)))


@torch.compiler.assume_constant_result
def _has_own_ops(kind: Any) -> bool:
    is_traced = issubclass(kind, internals.TRACED)
    return not is_traced and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _are_plain(tensors: Tensors) -> bool:
    """Whether no mode, transform, subclass or profiler wants to hear of the op."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
        or internals.is_in_forward_mode()
    ):
        return False
    return _PLAIN.issuperset(map(type, tensors)) and not any(map(is_functorch_wrapped_tensor, tensors))
