"""Lists the names by which a piece of code can come by a value, and tells which values hide nothing."""

import builtins
import collections
import dis
import functools
import operator
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

#: Code that has one of these may read an attribute that it does not name, or ask for one that is missing.
BY_ANY_NAME = frozenset(
    ["getattr", "hasattr", "vars", "__dict__", "__match_args__", "format", "format_map", "AttributeError"]
)
#: Among the attributes, it stands for a use of one of those with a literal name, which may be missing.
PROBES = "(a probe)"
#: These are `getattr(x.y, "name", default)`, `__dict__.get("name")`, `__dict__["name"]` and
#: `"name" in x.__dict__`, with a `_letter` for each instruction.
_PROBE = re.compile(r"gva*s(2|[vs]3)|d(ms(1|[vs]2)|s\[)|(?<=sv)di")
_SKIPPED = ("EXTENDED_ARG", "PRECALL")
#: Their values are all that there is to them, and never change.
ATOMS = (bool, int, float, complex, str, bytes, range, torch.Size, torch.device)
_SINGLE = (types.NoneType, types.EllipsisType, types.NotImplementedType, torch.dtype, torch.layout)
_OPAQUE = (*_SINGLE, torch.memory_format, torch.finfo, torch.iinfo, np.ufunc, np.dtype)
_BUILTINS = """abs all any callable divmod format getattr hasattr isinstance issubclass iter len max min next
    pow repr round sorted sum vars"""
#: What these depend on beside their arguments is among the modes of a call.
_OF_MODES = """is_grad_enabled is_inference_mode_enabled get_default_dtype no_grad enable_grad
    set_grad_enabled autocast"""
_FIXED = [
    *(vars(builtins)[name] for name in _BUILTINS.split()),
    *(getattr(torch, name) for name in _OF_MODES.split()),
    *(
        torch.Size,
        torch.device,
        torch.dtype,
        torch.finfo,
        torch.iinfo,
        torch._VF,
        torch._C._get_tracing_state,
    ),
    *(object.__new__, tuple.__new__, functools.reduce, functools.partial),
    *(
        torch.nn.Module.__getattr__,
        torch.nn.Module.__setattr__,
        torch.autograd.Function,
        vars(torch.autograd.Function)["apply"].__func__,
        torch._C._functions.DelayedError,
        collections.OrderedDict,
        collections.deque,
        types.SimpleNamespace,
        types.GenericAlias,
    ),
]
_FIXED_IDS = frozenset(map(id, _FIXED))
#: The functions of these modules depend on their arguments alone, or are calls in a script.
_OF_ARGUMENTS = ("math", "cmath", "_operator", "_warnings", "torch._C._nn", "torch._C._special")
_TENSOR_METHODS = torch.Tensor.__deepcopy__.__code__.co_filename
BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


class Mentions(NamedTuple):
    """The global variables that some code loads, all its other names and strings, and the modules that it
    imports, whose names start with a dot for each level if they are relative."""

    variables: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(1024)
def mentions_of(code: types.CodeType) -> Mentions:
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _SKIPPED]
    probes = {x.start() for x in _PROBE.finditer("".join(map(_letter, instructions)))}
    named = [
        ("LOAD_ATTR", PROBES) if n in probes else (x.opname, x.argval)
        for n, x in enumerate(instructions)
        if isinstance(x.argval, str)
    ]
    if any(x.opname == "MATCH_CLASS" and x.arg for x in instructions):  # a pattern with positional parts
        named.append(("LOAD_ATTR", "__match_args__"))
    return Mentions(
        frozenset(name for op, name in named if op in ("LOAD_GLOBAL", "LOAD_NAME")),
        frozenset(
            [*(name for op, name in named if "ATTR" in op or "METHOD" in op), *_strings(code.co_consts)]
        ),
        frozenset(
            "." * level.argval + x.argval
            for level, x in zip(instructions, instructions[2:], strict=False)
            if x.opname == "IMPORT_NAME"
        ),
    )


def _letter(instruction: dis.Instruction) -> str:
    op, value = instruction.opname, instruction.argval
    if instruction.is_jump_target:  # What is on the stack may come from elsewhere.
        return "-"
    if op == "LOAD_GLOBAL":
        return "g" if value in ("getattr", "hasattr") else "v"
    if op in ("LOAD_ATTR", "LOAD_METHOD"):
        return {"__dict__": "d", "get": "m"}.get(value, "a")
    if op in ("LOAD_CONST", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF"):
        return "s" if op == "LOAD_CONST" and isinstance(value, str) else "v"
    if op == "CONTAINS_OP":
        return "i"
    if op == "CALL" and value < 4:
        return str(value)
    return "[" if op == "BINARY_SUBSCR" or instruction.argrepr == "[]" else "-"


def _strings(constants: Any) -> Iterator[str]:
    for value in constants:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | frozenset):
            yield from _strings(value)


def is_fixed(value: Any) -> bool:
    """Tells whether the same object will do the same in a later call, whatever else has changed."""
    if id(value) in _FIXED_IDS or isinstance(value, (*_OPAQUE, _FIELD)):
        return True
    if isinstance(value, type):
        return value.__module__ in ("builtins", "itertools", "numpy") and not is_python(value)
    if isinstance(value, types.FunctionType):
        return bool(value.__code__.co_filename == _TENSOR_METHODS)
    if isinstance(value, types.BuiltinFunctionType):
        is_op = value is getattr(torch._C._VariableFunctions, value.__name__, None)
        return is_op or (value.__module__ in _OF_ARGUMENTS and value is not operator.call)
    owner = getattr(value, "__objclass__", None) if isinstance(value, BUILT_IN) else None
    return owner in (torch._C.TensorBase, dict, list, tuple, str)


def is_python(kind: type) -> bool:
    """Tells whether a class adds no code in C to its bases, so that all its state lies in attributes."""
    return not any(
        isinstance(value, (*BUILT_IN, types.GetSetDescriptorType))
        and getattr(value, "__objclass__", getattr(value, "__self__", None)) is kind
        for name, value in vars(kind).items()
        if name not in ("__dict__", "__weakref__")
    )
