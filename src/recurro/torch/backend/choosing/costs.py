"""Knows the few ops that torch does so much faster, at some sizes, that a scan with them would lose."""

from typing import Any

import torch

from recurro.frontends.torch.sketch import hint_of
from recurro.ir.graph import Node
from recurro.torch.backend.reading.flow import CallFlow, call_of, element_count

#: On a GPU a scatter takes its indices in order, at a quarter of a microsecond each.
_MOST_INDICES = 512
#: On the CPU a sort is a network of comparisons.
_LONGEST_SORT, _LARGEST_TOP = 256, 31
_SCATTERS = ("index_add", "index_put", "index_copy", "index_reduce", "set_item", "scatter")
#: The gradient of these is a scatter.
_GATHERS = ("getitem", "index_select", "embedding", "gather", "grid_sample")


def slowness(flow: CallFlow, node: Node) -> str | None:
    """Why torch should run this node, if it should."""
    call = call_of(node)
    args, kwargs = call.filled([flow.examples[x] for x in node.operands])
    tensors = [flow.examples[x] for x in node.operands if flow.is_tensor(x)]
    if not tensors:
        return None
    if tensors[0].is_cuda:
        is_scatter = call.name.startswith(_SCATTERS)
        is_scatter |= call.name in _GATHERS and any(x.requires_grad for x in tensors)
        is_slow = (
            is_scatter and _indices(call.name, tensors, _argument(args, kwargs, 1, "dim", 0)) > _MOST_INDICES
        )
    elif call.name in ("sort", "argsort"):
        axis = _argument(args, kwargs, 1, "dim", -1)
        is_slow = tensors[0].ndim > 0 and hint_of(tensors[0].shape[axis]) > _LONGEST_SORT
    else:
        is_slow = call.name == "topk" and hint_of(_argument(args, kwargs, 1, "k", 0)) > _LARGEST_TOP
    return f"torch's {call.name} is faster than recurro's at this size" if is_slow else None


def _argument(args: Any, kwargs: Any, position: int, name: str, default: int) -> Any:
    return args[position] if args[position:] else kwargs.get(name, default)


def _indices(name: str, tensors: list[torch.Tensor], axis: Any) -> int:
    """How many may fall on one element."""
    if name == "grid_sample":
        return 2 * element_count(tensors[1]) if tensors[0].requires_grad else 0
    indices = [x for x in tensors if x.dtype in (torch.int32, torch.int64) and x.ndim]
    if name.startswith(("scatter", "gather")):
        return max((hint_of(x.shape[axis]) for x in indices), default=0)
    return max(map(element_count, indices), default=0)
