"""Finds the global and enclosed variables that a function of the user's mentions."""

import dis
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from recurro.frontends.torch.lines import LIBRARIES, Line

_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
_CHANGERS = ("append", "appendleft", "extend", "insert", "next", "pop", "popleft", "setdefault", "update")


def is_users(value: Any) -> bool:
    """Whether a function, a class or a module is not from torch, NumPy, recurro or the standard library."""
    if isinstance(value, types.FunctionType):
        path = value.__code__.co_filename
    else:
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        path = vars(module or types).get("__file__") or ""
        if not path:
            return module is sys.modules["__main__"]
    is_standard = path.startswith(_STANDARD) and not path.startswith(_INSTALLED)
    return not is_standard and not path.startswith((*LIBRARIES, *np.__path__))


def global_names(function: types.FunctionType) -> list[str]:
    loaded = (x.argval for x in _instructions(function.__code__) if x.opname == "LOAD_GLOBAL")
    return [name for name in dict.fromkeys(loaded) if name in function.__globals__]


def attribute_names(function: types.FunctionType) -> list[str]:
    loaded = (x for x in _instructions(function.__code__) if x.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return list(dict.fromkeys(x.argval for x in loaded))


def drawing_line(function: types.FunctionType) -> Line | None:
    """The first that mentions the shared random generator of Python or of NumPy."""
    for x in _instructions(function.__code__):
        value = function.__globals__.get(x.argval) if x.opname == "LOAD_GLOBAL" else None
        is_draw = isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState)
        if is_draw or value is random or value is np.random or (x.argval == "random" and "LOAD" in x.opname):
            return _line(function, x)
    return None


def writing_lines(function: types.FunctionType) -> list[Line]:
    """Those that may change a Python value which outlives the call."""
    return [
        _line(function, x)
        for x in _instructions(function.__code__)
        if x.opname in _STORES
        or (x.opname == "STORE_DEREF" and x.argval in function.__code__.co_freevars)
        or (x.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and x.argval in _CHANGERS)
    ]


def _line(function: types.FunctionType, x: dis.Instruction) -> Line:
    return Line(function.__code__.co_filename, (x.positions and x.positions.lineno) or 0, None)


def random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
