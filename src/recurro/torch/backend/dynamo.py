"""Lets through the loops that Dynamo would not hand to a back end. Other back ends see no change.

A graph break inside a loop makes Dynamo give up the whole function. Two breaks are common in loops, and
neither is needed by a back end that leaves autograd to torch: one at torch's own LSTM, GRU and RNN, and one
where a first state is made to require gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, builtin
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from recurro.frontends.torch.lines import Line
from recurro.torch.backend.reports import report_left
from recurro.torch.layers import GRU, LSTM, RNN

_LAYERS = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)


def let_loops_through(backend: Callable[..., Any]) -> None:
    def is_ours(translator: Any) -> bool:
        wrapped = getattr(translator.output.compiler_fn, "_torchdynamo_orig_backend", None)
        return getattr(wrapped, "compiler_fn", wrapped) is backend

    @_around(VariableBuilder, "wrap_module")
    def wrap_module(wrap: Any, builder: Any, value: Any, *others: Any, **keywords: Any) -> Any:
        if not (isinstance(value, _LAYERS) and is_ours(builder.tx)):
            return wrap(builder, value, *others, **keywords)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap(builder, value, *others, **keywords)

    @_around(UnspecializedNNModuleVariable, "call_function")
    def call_module(call: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(variable.value, _LAYERS) and is_ours(translator):
            _break_at_a_sequence(variable.value, translator, args[0] if args else kwargs.get("input"))
        return call(variable, translator, args, kwargs)

    # torch 2.11 has no class for `setattr` alone.
    own = getattr(builtin, "SetAttrBuiltinVariable", None)

    @_around(own or builtin.BuiltinVariable, "_call_setattr" if own else "call_setattr")
    def set_attribute(store: Any, function: Any, translator: Any, target: Any, name: Any, value: Any) -> Any:
        is_flag = name.is_python_constant() and name.as_python_constant() == "requires_grad"
        if is_flag and is_ours(translator) and _is_fresh_leaf(target) and value.is_python_constant():
            flag = value.as_python_constant()
            target.as_proxy().node.meta["example_value"].requires_grad_(flag)
            translator.output.create_proxy("call_method", "requires_grad_", (target.as_proxy(), flag), {})
            target.requires_grad = flag
            return ConstantVariable.create(None)
        return store(function, translator, target, name, value)

    skip = InstructionTranslatorBase.raise_loop_graph_break

    def give_up(translator: Any, code: Any, error: Any) -> None:
        if is_ours(InstructionTranslator.current_tx()):
            frames = getattr(error, "real_stack", None)
            place = f" at {Line(frames[-1].filename, frames[-1].lineno)}" if frames else ""
            reason = f"torch.compile breaks its graph in the loop{place}: {str(error).partition(chr(10))[0]}"
            report_left(Line(code.co_filename, translator.lineno), reason)
        skip(code, error)

    InstructionTranslatorBase.raise_loop_graph_break = give_up


def _around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in place of a method, which it gets as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        method = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(method)(lambda *args, **kwargs: function(method, *args, **kwargs))
        )

    return replace


def _break_at_a_sequence(layer: Any, translator: Any, x: Any) -> None:
    """Dynamo would go through torch's layer step by step, and again for each new length."""
    if isinstance(layer, LSTM | GRU | RNN) or torch._dynamo.config.allow_rnn:
        return
    if x is not None and x.is_tensor():
        shape = x.as_proxy().node.meta["example_value"].shape
        if len(shape) < 2 or shape[len(shape) == 3 and layer.batch_first] == 1:
            return
    if not (translator.one_graph or translator.error_on_graph_break):
        exc.unimplemented(
            gb_type=f"{type(layer).__name__} takes a whole sequence",
            context=str(layer),
            explanation="torch's own layer runs outside the graph.",
            hints=["recurro.torch.replace compiles such layers."],
        )


def _is_fresh_leaf(variable: Any) -> bool:
    """Whether it is a tensor of floats that the graph has made, and that has no history."""
    if not variable.is_tensor() or variable.source is not None:
        return False
    example = variable.as_proxy().node.meta["example_value"]
    return bool(example.grad_fn is None and example.is_floating_point())
