"""Refuses hooks on the states of single steps, where they would see a part of the gradient.

What reaches such a state from the later steps never leaves the loop's kernels.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from recurro.errors import UnsupportedError


def refuse_hooks(
    results: Sequence[torch.Tensor], states: Sequence[tuple[torch.Tensor, bool]], line: str
) -> None:
    """The backward pass of the loop that gave `results` raises an error if any of the `states` has a hook.

    Each says whether it is a last step's. Such a hook sees all that there is, if no other result is used.
    """
    node = next((y.grad_fn for y in results if y.grad_fn is not None), None)
    tracked = [(x, is_last) for x, is_last in states if x.requires_grad]
    if node is None or not tracked:
        return
    for x, _ in tracked:  # Its table of hooks then exists, and outlives it.
        x.register_hook(id).remove()
    watched = [
        (x._backward_hooks, weakref.ref(x), x.output_nr if is_last else None) for x, is_last in tracked
    ]

    def check(gradients: Sequence[Any]) -> None:
        used = {n for n, gradient in enumerate(gradients) if gradient is not None}
        for table, ref, own in watched:
            if (table or getattr(ref(), "retains_grad", False)) and used - {own}:
                raise UnsupportedError(
                    f"a hook or retain_grad asks for the gradient of one step of the loop at {line}, which "
                    "runs as one scan. Call the model without torch.compile for that"
                )

    node.register_prehook(check)
