"""Decides which functions without Python code are pure: they give the same every time, and change nothing.

One that is not known here is taken to have effects, which costs time but never an answer.
"""

import array
import builtins
import collections
import functools
import inspect
import random
import re
import types
from typing import Any

import numpy as np
import torch

from recurro.frontends.torch.effects.mentions import BUILT_IN

#: Their contents can be copied, compared and put back.
CONTAINERS = (dict, list, set, collections.deque, bytearray, array.array, np.ndarray)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_IMMUTABLE = (str, bytes, int, float, complex, tuple, frozenset, range, slice, re.Pattern, re.Match)
_BUILTINS = """abs all any ascii bin callable chr dir divmod format getattr globals hasattr hash hex id
    isinstance issubclass iter len locals max min next oct ord pow print repr round setattr sorted sum vars"""
_PURE = {
    *(vars(builtins)[name] for name in _BUILTINS.split()),
    *(object.__getattribute__, object.__new__, tuple.__new__, dict.fromkeys),
}
_MODULES = ("torch", "numpy", "math", "cmath", "itertools", "_functools", "_abc", "_warnings", "typing")
_OPERATORS = re.compile(r"(?!i[^ns]|setitem|delitem|call)")
_READERS = re.compile(r"get|keys|values|items|copy|index|count|__(getitem|len|contains|iter)__")


def owner_of(function: Any) -> Any:
    """The object that a method is bound to, or else None."""
    if isinstance(function, functools.partial):
        return owner_of(function.func)
    is_method = isinstance(function, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType)
    return function.__self__ if is_method else None


def changes_its_owner(method: Any) -> bool:
    """Tells whether `method` may write to the container that it is bound to. Arrays are watched whatever is
    called.
    """
    owner = owner_of(method)
    return (
        isinstance(owner, CONTAINERS)
        and not isinstance(owner, np.ndarray)
        and not isinstance(method, types.MethodType)
        and not _READERS.fullmatch(getattr(method, "__name__", ""))
    )


def changes_unasked(value: Any) -> bool:
    """Tells whether code that only seems to read `value` may write to it, as through `out=` or a
    missing key.
    """
    return isinstance(value, np.ndarray | collections.defaultdict)


def leaves_no_mark(function: Any) -> bool:
    """Tells whether another function could take the place of this one unseen, with the same route
    and script.
    """
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        return function.__module__.partition(".")[0] in ("builtins", "numpy")
    if not isinstance(owner_of(function), types.NoneType | types.ModuleType):
        return False
    module = getattr(function, "__module__", None) or type(function).__module__
    is_python = inspect.isfunction(function) or inspect.isfunction(type(function).__call__)
    is_method = inspect.ismethoddescriptor(function) and hasattr(function, "__objclass__")
    return not is_python and not is_method and module.partition(".")[0] not in ("torch", "_operator")


def writes_in_torchscript(module: torch.nn.Module) -> bool:
    is_scripted = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
    return is_scripted and "prim::SetAttr" in str(module.inlined_graph)


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def iterators_in(value: Any) -> list[Any]:
    """Gives `value` if it is an iterator, or those in it if it is a container. C code may advance them
    unseen.
    """
    found, waiting, seen = [], [value], set()
    while waiting:
        part = waiting.pop()
        if is_iterator(part):
            found.append(part)
        elif type(part) in (dict, list, tuple, collections.deque) and id(part) not in seen:
            seen.add(id(part))
            waiting += part.values() if isinstance(part, dict) else part
    return found


def is_transparent(function: Any) -> bool:
    """Tells whether a call of `function` has no effect except through the Python code that it runs, and on
    its owner.
    """
    while isinstance(function, functools.partial | types.MethodType):
        if isinstance(function, types.MethodType):
            function = function.__func__
        elif function.func in (next, setattr) or changes_its_owner(function.func):
            return False  # What it would change is not on the stack.
        else:
            function = function.func
    if isinstance(function, type | types.FunctionType | functools._lru_cache_wrapper):
        return True
    if isinstance(getattr(type(function), "__call__", None), types.FunctionType):  # noqa: B004
        return True
    owner = owner_of(function)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return True
    if is_iterator(owner) or isinstance(owner, torch.Generator):
        return False
    if isinstance(owner, (*_IMMUTABLE, *CONTAINERS, types.MappingProxyType, torch.Tensor)):
        return True
    kind = getattr(function, "__objclass__", type(function if owner is None else owner))
    if owner is None and kind in CONTAINERS and _READERS.fullmatch(getattr(function, "__name__", "")):
        return True
    module = getattr(function, "__module__", None) or (owner if isinstance(owner, type) else kind).__module__
    if module in ("_operator", "operator"):
        return bool(_OPERATORS.match(getattr(function, "__name__", "get")))
    if module.partition(".")[0] in _MODULES:
        return not module.startswith("numpy.random")
    return issubclass(kind, _IMMUTABLE) or (isinstance(function, BUILT_IN) and function in _PURE)
