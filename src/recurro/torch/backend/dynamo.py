"""Lets through the loops that Dynamo would not hand to a back end. Other back ends see no change.

A graph break inside a loop makes Dynamo give up the whole function. Some breaks are common in loops, and not
needed by a back end that leaves autograd to torch. Each function here stands in for one of Dynamo's or
torch's, which it gets as its first argument.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decompositions
from torch._dynamo import exc, symbolic_convert
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, builtin
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._higher_order_ops.associative_scan import associative_scan
from torch.utils._pytree import tree_flatten, tree_unflatten

from recurro.frontends.torch.lines import Line
from recurro.torch.backend.reading.layer_steps import forward_for_one_step, is_plain_step
from recurro.torch.backend.reports import report_left

_LAYERS = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
#: A longer `associative_scan` stays torch's, since Dynamo would take too long over its steps.
_LONGEST_SCAN = 512


def let_loops_through(backend: Callable[..., Any]) -> None:
    def is_ours() -> bool:
        translator = getattr(symbolic_convert.tls, "current_tx", None)
        given = translator and translator.output.compiler_fn
        given = getattr(getattr(given, "__self__", None), "backend_compile_fn", given)  # under DDP
        wrapped = getattr(given, "_torchdynamo_orig_backend", None)
        return getattr(wrapped, "compiler_fn", wrapped) is backend

    def around(original: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return own(original, *args, **kwargs) if is_ours() else original(*args, **kwargs)

        return either

    # torch 2.11 has no class for `setattr` alone.
    setter = getattr(builtin, "SetAttrBuiltinVariable", None)
    for owner, name, own in (
        (VariableBuilder, "wrap_module", _wrap_module),
        (UserFunctionVariable, "call_function", _call_function),
        (setter or builtin.BuiltinVariable, "_call_setattr" if setter else "call_setattr", _set_attribute),
        (AutogradFunctionVariable, "call_apply", _apply),
        (AutogradFunctionVariable, "var_getattr", _class_attribute),
        (DDPOptimizer, "compile_fn", _compile_whole),
        (decompositions, "one_layer_lstm", _lstm_layer),
    ):
        setattr(owner, name, around(getattr(owner, name), own))
    base, comparisons = symbolic_convert.InstructionTranslatorBase, symbolic_convert.compare_op_handlers
    base.raise_loop_graph_break = staticmethod(around(base.raise_loop_graph_break, _give_up))
    for sign in ("==", "!="):
        comparisons[sign] = around(comparisons[sign], functools.partial(_compare, sign))


def _wrap_module(wrap: Any, builder: Any, value: Any, *others: Any, **keywords: Any) -> Any:
    """Dynamo breaks its graph as soon as it meets one of torch's recurrent layers."""
    if not isinstance(value, _LAYERS):
        return wrap(builder, value, *others, **keywords)
    with torch._dynamo.config.patch(allow_rnn=True):
        return wrap(builder, value, *others, **keywords)


def _forward_for(forward: Any, layer: Any, input: Any, hx: Any = None) -> Any:
    """What Dynamo is to trace in place of such a layer's `forward`.

    The graph still breaks at a whole sequence, which Dynamo would go through by steps for each new length.
    """
    x, module = _example_of(input) if input.is_tensor() else None, layer.value
    if x is None or x.ndim not in (2, 3) or x.shape[x.ndim == 3 and module.batch_first] != 1:
        if not torch._dynamo.config.allow_rnn:
            exc.unimplemented(
                gb_type=f"{type(module).__name__} takes a whole sequence",
                context=str(module),
                explanation="torch's own layer runs outside the graph.",
                hints=["recurro.torch.replace compiles such layers."],
            )
        return forward
    parts = (
        []
        if hx is None or hx.is_python_constant()
        else [hx]
        if hx.is_tensor()
        else getattr(hx, "items", [hx])
    )
    is_plain = all(part.is_tensor() for part in parts) and is_plain_step(
        module, x, list(map(_example_of, parts))
    )
    return forward_for_one_step if is_plain else forward


def _lstm_layer(run: Any, x: Any, state: Any, *others: Any, **keywords: Any) -> Any:
    """In torch 2.11 the states that it gives Dynamo have an axis too many."""
    y, last = run(x, state, *others, **keywords)
    return y, tuple(new.view(old.shape) for new, old in zip(last, state, strict=True))


def _compare(sign: str, compare: Any, translator: Any, operands: Any, keywords: Any) -> Any:
    """`h == None`, at which torch 2.11 breaks the graph, and of which later ones leave a node."""
    if (
        operands[0].is_tensor()
        and operands[1].is_python_constant()
        and operands[1].as_python_constant() is None
    ):
        return ConstantVariable.create(sign == "!=")
    return compare(translator, operands, keywords)


def _set_attribute(store: Any, function: Any, translator: Any, target: Any, name: Any, value: Any) -> Any:
    """`h.requires_grad = True`, for a tensor that the graph has just made."""
    is_flag = name.is_python_constant() and name.as_python_constant() == "requires_grad"
    if is_flag and target.is_tensor() and target.source is None and value.is_python_constant():
        example, flag = _example_of(target), value.as_python_constant()
        if example.grad_fn is None and example.is_floating_point():
            example.requires_grad_(flag)
            translator.output.create_proxy("call_method", "requires_grad_", (target.as_proxy(), flag), {})
            target.requires_grad = flag
            return ConstantVariable.create(None)
    return store(function, translator, target, name, value)


def _apply(apply: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo drops a Function's backward where no argument needs gradients. In a loop that is often so in the
    first step alone, which would then differ from the others."""
    args = [x.realize() for x in args]  # A number that changes must be read before the passes are traced.
    floats = [x for x in args if x.is_tensor() and x.dtype.is_floating_point]
    has_backward = variable.fn_cls.backward is not torch.autograd.Function.backward
    if not floats or any(x.requires_grad for x in floats) or not has_backward or not _is_in_loop(translator):
        return apply(variable, translator, args, kwargs)
    floats[0].requires_grad = True
    try:
        return apply(variable, translator, args, kwargs)
    finally:
        floats[0].requires_grad = False


def _class_attribute(read: Any, variable: Any, translator: Any, name: str) -> Any:
    """`Spike.slope`, where `Spike` is a Function."""
    value = getattr(variable.fn_cls, name, None)
    if variable.source is None or not isinstance(value, int | float | torch.Tensor):
        return read(variable, translator, name)
    # Dynamo fails on a symbolic number that a Function's own pass is the first to read.
    with torch._dynamo.config.patch(specialize_float=True, specialize_int=True):
        return VariableBuilder(translator, AttrSource(variable.source, name))(value).realize()


def _is_in_loop(translator: Any) -> bool:
    return translator is not None and (translator.maybe_has_backedge() or _is_in_loop(translator.parent))


def _call_function(call: Any, variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    own = function = getattr(variable, "fn", None)
    if any(function is kind.forward for kind in _LAYERS):
        own = _forward_for(function, *variable.self_args(), *args, **kwargs)
    # Models turn to this when they are compiled, though only Inductor makes it fast.
    elif function is associative_scan and translator.f_code is not _scan_by_steps.__code__:
        own = _scan_by_steps
    if own is function:
        return call(variable, translator, args, kwargs)
    return call(UserFunctionVariable(own), translator, [*variable.self_args(), *args], kwargs)


def _scan_by_steps(
    combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, nest = tree_flatten(xs)
    if not 0 < leaves[0].shape[dim] <= _LONGEST_SCAN:
        return associative_scan(combine_fn, xs, dim, reverse, combine_mode)
    axis, way = dim % leaves[0].ndim, -1 if reverse else 1
    steps = list(zip(*[x.unbind(axis)[::way] for x in leaves], strict=True))
    state, results = tree_unflatten(steps[0], nest), [steps[0]]
    for step in steps[1:]:
        state = combine_fn(state, tree_unflatten(step, nest))
        results.append(tuple(tree_flatten(state)[0]))
    return tree_unflatten([torch.stack(column[::way], axis) for column in zip(*results, strict=True)], nest)


def _compile_whole(_: Any, optimizer: Any, *arguments: Any, **settings: Any) -> Any:
    """Under DistributedDataParallel, Dynamo cuts a graph up so that gradients come one part after another.

    Ours do anyway, and a cut would go through the loop.
    """
    return optimizer.backend_compile_fn(*arguments, **settings)


def _give_up(skip: Any, code: Any, error: Any) -> None:
    """Dynamo then runs the function that holds the loop as plain Python, without a word."""
    frames = list(getattr(error, "real_stack", None) or ())
    lines = [Line(x.filename, x.lineno) for x in frames] or [Line(code.co_filename, code.co_firstlineno)]
    cause = str(error).partition("\n")[0]
    report_left(lines[0], f"torch.compile breaks its graph in the loop, at {lines[-1]}: {cause}")
    skip(code, error)


def _example_of(variable: Any) -> torch.Tensor:
    return variable.as_proxy().node.meta["example_value"]
