"""Rounds a wide layer's weights once in a region of autocast, for a loop that calls it a step at a time.

Such calls wait for memory, and 16-bit weights and gradients halve what they move. torch's own layers keep
their rounded weights in the same way, so a change through `.data` within the region escapes both.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from recurro.frontends.torch.internals import has_saved_tensor_hooks
from recurro.torch.running.eager import are_plain

#: Fewer weights gain too little, and with more rows in all its steps a call waits for arithmetic.
_LEAST_WEIGHTS, _MOST_ROWS = 1 << 20, 128


@dataclass
class _Kept:
    """What a region keeps of one layer. Holding the tensors keeps their ids and addresses from others."""

    weights: Sequence[Tensor]
    versions: list[int]
    first_state: Tensor
    rounded: list[Tensor] = field(default_factory=list)


def may_keep(x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether a call of these sizes gains by weights that an earlier call has rounded."""
    is_step = bool(states) and x.is_cpu and x.shape[0] * x.shape[1] <= _MOST_ROWS
    return is_step and weights[0].dtype == torch.float32 and sum(map(Tensor.numel, weights)) >= _LEAST_WEIGHTS


def kept_weights(weights: list[Tensor], state: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The weights in `dtype`, if this call goes on from another `state` than the region's first call did.

    A lone call would lose by rounding them beforehand, so it gets them as they are. So does a call under a
    checkpoint, which must save the same tensors when it is repeated.
    """
    if not (
        torch.is_autocast_cache_enabled()
        and not (torch.is_inference_mode_enabled() or has_saved_tensor_hooks())
        and are_plain([state, *weights])
        and all(w.requires_grad and w.is_leaf for w in weights)
    ):
        return weights
    table, name = _region(), (dtype, torch.is_grad_enabled(), *map(id, weights))
    versions = [w._version for w in weights]
    if (kept := table.get(name)) is None or kept.versions != versions:
        kept = table[name] = _Kept(tuple(weights), versions, state.detach())
    if kept.first_state.data_ptr() == state.data_ptr():
        return weights
    kept.rounded = kept.rounded or [w.to(dtype) for w in weights]
    return kept.rounded


def _region() -> dict[object, _Kept]:
    """A table that is dropped when the outermost region ends.

    torch has no hook for that. But it then drops the casts that it has made, and the table hangs on one.
    """
    with torch.enable_grad():
        cast = torch.mm(_probe(), _probe()).grad_fn._saved_self
    table: dict[object, _Kept] = vars(cast).setdefault("recurro_weights", {})
    return table


@functools.cache
def _probe() -> Tensor:
    return torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
