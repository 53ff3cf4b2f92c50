"""Writes calls into a new FX graph, and switches torch's modes between them as they need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from recurro.torch.backend.reading.flow import Mode, axis_order


class Printer:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.mode = Mode(torch.is_grad_enabled())
        self._entered: list[fx.Node] = []
        #: The nodes that may go if nothing uses them.
        self._optional: list[fx.Node] = []

    def switch(self, mode: Mode) -> None:
        while self.mode.autocasts != mode.autocasts[: len(self._entered)]:
            self.call(torch.amp._exit_autocast, self._entered.pop())
            self.mode = self.mode._replace(autocasts=self.mode.autocasts[:-1])
        self._entered += [
            self.call(torch.amp._enter_autocast, *x) for x in mode.autocasts[len(self._entered) :]
        ]
        if mode.has_gradients != self.mode.has_gradients:
            self.call(torch._C._set_grad_enabled, mode.has_gradients)
        self.mode = mode

    def node(self, kind: str, target: Any, args: Any, kwargs: Any, *, is_optional: bool = False) -> fx.Node:
        node = self.graph.create_node(kind, target, tuple(args), dict(kwargs))
        self._optional += [node] * is_optional
        return node

    def call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.node("call_function", function, args, {})

    def view(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.node("call_function", function, args, {}, is_optional=True)

    def like(self, node: fx.Node, example: torch.Tensor) -> fx.Node:
        """A row-major tensor with its axes in memory as in the example, on which a later `view` may count."""
        order = axis_order(example)
        return node if order is None else self.call(with_axes_in_order, node, order)

    def finish(self, root: fx.GraphModule) -> fx.GraphModule:
        for node in reversed(self._optional):
            if not node.users:
                self.graph.erase_node(node)
        return fx.GraphModule(root, self.graph)


def with_axes_in_order(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
