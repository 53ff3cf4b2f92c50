"""Refuses hooks on the states of single steps, where they would see a part of the gradient.

What reaches such a state from the later steps never leaves the loop's kernels.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from recurro.errors import UnsupportedError


def refuse_hooks(results: Sequence[torch.Tensor], states: Sequence[torch.Tensor], line: str) -> None:
    """The backward pass of the loop that gave `results` raises an error if any of the `states` has a hook."""
    node = next((y.grad_fn for y in results if y.grad_fn is not None), None)
    tracked = [x for x in states if x.requires_grad]
    if node is None or not tracked:
        return
    for x in tracked:  # Its table of hooks then exists, and outlives it.
        x.register_hook(id).remove()
    tables, tensors = [x._backward_hooks for x in tracked], list(map(weakref.ref, tracked))

    def check(_: Any) -> None:
        if any(tables) or any((x := ref()) is not None and x.retains_grad for ref in tensors):
            raise UnsupportedError(
                f"a hook or retain_grad asks for the gradient of one step of the loop at {line}, which "
                "runs as one scan. Call the model without torch.compile for that"
            )

    node.register_prehook(check)
