"""Rewrites the two kinds of call that most often make a loop's first step unlike the others.

A first state is often `zeros_like` of what that step has just computed, which only lends its shape. And a sum
often starts from a Python number.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from recurro.torch.backend.reading.flow import axis_order, is_ordinary

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_LIKE = {getattr(torch, f"{name}_like"): fill for name, fill in _FILLS.items()}
_NEW = {f"new_{name}": fill for name, fill in _FILLS.items()}
_SUMS = (operator.add, operator.iadd)


def fill_of(node: fx.Node) -> float | None:
    """The number with which the node fills a row-major tensor, if that is all that it does."""
    table, at = (_NEW, 2) if node.op == "call_method" else (_LIKE, 1)
    example = node.meta.get("example_value")
    if node.target not in table or not _is_plain(example) or example.requires_grad:
        return None
    fill = node.kwargs.get("fill_value", node.args[at] if node.args[at:] else table[node.target])
    fill = fill if table[node.target] is None else table[node.target]
    return fill if isinstance(fill, int | float) else None


def starts_of_sums(graph: fx.Graph) -> Iterator[tuple[fx.Node, Any]]:
    """Each `number + x` whose line then adds to its result again, with the operator that does."""
    for node in graph.nodes:
        if (
            node.target in _SUMS
            and type(node.args[0]) in (int, float)
            and _is_plain(node.meta["example_value"])
        ):
            for user in node.users:
                is_next = user.target in _SUMS and user.args[0] is node
                if is_next and user.meta.get("stack_trace") == node.meta.get("stack_trace"):
                    yield node, user.target


def _is_plain(example: Any) -> bool:
    return is_ordinary(example) and axis_order(example) is None
