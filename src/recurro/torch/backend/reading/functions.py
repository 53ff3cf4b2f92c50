"""Applies a `torch.autograd.Function` that Dynamo has traced into a forward and a backward graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from recurro.torch.backend.reading.numbers import performed


def applies_function(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "autograd_function_apply"


class GraphFunction:
    """Dynamo's own op makes a new class in each call, which costs several times what the Function does.

    Dynamo traces each call anew. Those whose `text` is equal do the same.
    """

    __name__ = "an autograd.Function"

    def __init__(
        self,
        forward: fx.GraphModule,
        backward: fx.GraphModule,
        non_differentiable_idx: Sequence[int],
        saved_for_backward_idx: Sequence[int] = (),
        dirty_idx: Sequence[int] = (),
    ) -> None:
        self.forward, self.backward = forward, backward
        self.constant, self.dirty = tuple(non_differentiable_idx), tuple(dirty_idx)
        #: The positions of the saved values that autograd checks for later writes.
        self.checked = tuple(saved_for_backward_idx)
        self.text = repr((_text_of(forward), _text_of(backward), self.constant, self.dirty, self.checked))

    def apply(self, *arguments: Any) -> Any:
        return _Applied.apply(self, *arguments)

    @functools.cached_property
    def passes(self) -> tuple[_Plain, _Plain]:
        return _Plain(self.forward), _Plain(self.backward)


class _Applied(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: GraphFunction, *arguments: Any) -> Any:
        results, saved = function.passes[0](*arguments)
        listed = results if isinstance(results, tuple | list) else [results]
        context.mark_dirty(*(listed[n] for n in function.dirty))
        context.mark_non_differentiable(*(listed[n] for n in function.constant))
        kept = [n for n, x in enumerate(saved) if n in function.checked or any(x is y for y in listed)]
        context.save_for_backward(*(saved[n] for n in kept))
        context.function, context.kept = function, kept
        context.others = [None if n in kept else x for n, x in enumerate(saved)]
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        saved = list(context.others)
        for n, x in zip(context.kept, context.saved_tensors, strict=True):
            saved[n] = x
        return None, *context.function.passes[1](*gradients, *saved)


class _Plain:
    """Runs one of the graphs in the caller's gradient mode.

    Dynamo has written the switches of autograd's own modes into it, which would hide a backward pass from
    second derivatives.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = list(module.graph.nodes)
        switches = [x for x in nodes if x.target is torch._C._set_grad_enabled]
        is_wrapped = len(switches) == 2 and [x.args[0] for x in switches] == [False, True]
        self._module, self._nodes = module, [x for x in nodes if not (is_wrapped and x in switches)]

    def __call__(self, *arguments: Any) -> Any:
        values, given = dict[fx.Node, Any](), iter(arguments)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            for node in self._nodes[:-1]:
                if node.op == "placeholder":
                    values[node] = next(given)
                elif node.op == "get_attr":
                    values[node] = getattr(self._module, str(node.target))
                else:
                    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = performed(node.op, node.target, args, kwargs)
        return fx.map_arg(self._nodes[-1].args[0], values.__getitem__)


def _text_of(module: fx.GraphModule) -> list[Any]:
    """What a graph does, whatever its nodes are called."""
    numbers = {node: (n,) for n, node in enumerate(module.graph.nodes)}

    def target(node: fx.Node) -> Any:
        if node.op != "get_attr":
            return node.op != "placeholder" and node.target
        held = getattr(module, str(node.target))
        return _text_of(held) if isinstance(held, fx.GraphModule) else id(held)

    return [(target(x), fx.map_arg((x.args, x.kwargs), numbers.__getitem__)) for x in numbers]
