"""The way from a layer to its kernels: straight for plain eager calls, and else through the ops.

A trip through torch's dispatcher costs more than a small layer does.
"""

from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from recurro.torch import ops
from recurro.torch.steps import Step, Tensors

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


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
        *outputs, saved = step.forward(inputs, packed=True)
        context.set_materialize_grads(False)
        # The caller may write to an output that is not kept, as to a last state between two chunks.
        kept = [None if n in step.unread else y for n, y in enumerate(outputs)]
        context.save_for_backward(*inputs, *kept, saved)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        step, saved = context.step, context.saved_tensors
        inputs, results = saved[: len(step.types)], saved[len(step.types) :]
        if torch.is_grad_enabled() or not _are_plain(saved + seeds):
            found = ops.tracked_backward(context.program.key, inputs, step.wrt, step.unpacked(results), seeds)
        else:
            found = step.backward(inputs, results, seeds, packed=True)
        gradients: list[torch.Tensor | None] = [None] * (1 + len(inputs))
        unreached = step.unreached(seeds)
        for n, gradient in zip(step.wrt, found, strict=True):
            gradients[1 + n] = None if n in unreached else gradient
        return tuple(gradients)


def _are_plain(tensors: Tensors) -> bool:
    """Whether no mode, transform, subclass or profiler wants to hear of the op."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    return all(type(x) in _PLAIN and (x is None or not is_functorch_wrapped_tensor(x)) for x in tensors)
