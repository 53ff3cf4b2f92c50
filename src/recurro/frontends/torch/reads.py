"""Lists the Python values that a trace depends on, and tells later whether they are the same."""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from recurro.frontends.torch.variables import attribute_names, global_names, is_users

#: Objects such as configurations are followed this far from the module or the function that names them.
_MAX_DEPTH = 4
_PLAIN = (type(None), bool, int, float, str, bytes, range, slice, np.generic, enum.Enum)
_PLAIN_IN_TORCH = (torch.dtype, torch.device)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
#: Of what `Module.__call__` looks at, these alone change a cell's results.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_WATCHED = {"training", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
ABSENT = "<absent>"

ATTRIBUTE, ITEM, FIXED, GLOBAL = range(4)
EQUAL, SAME, TYPE, LENGTH, TENSOR, ARRAY, ALIAS = range(7)


class Read(NamedTuple):
    """The attribute or item `key` of the value that is number `owner`.

    If it is FIXED it is `key` itself, and if it is GLOBAL, `key` is a namespace and a name in it.
    """

    owner: int
    way: int
    key: Any
    test: int
    expected: Any


def found_again(reads: tuple[Read, ...], layer: Any) -> list[Any] | None:
    """The layer that has the cell, then each value that was read, or None if one has changed.

    `torch.compile` traces this, and so guards its own code in the same way.
    """
    found = [layer]
    for owner, way, key, test, expected in reads:
        if way == ATTRIBUTE:
            value = getattr(found[owner], key, ABSENT)
        elif way == ITEM:
            value = found[owner][key]
        else:
            value = key if way == FIXED else key[0].get(key[1], ABSENT)
        if test == EQUAL:
            holds = type(value) is type(expected) and value == expected
        elif test == TENSOR:
            holds = isinstance(value, torch.Tensor) and (value.dtype, value.shape) == expected
        elif test == TYPE:
            holds = type(value) is expected
        elif test == LENGTH:
            holds = isinstance(value, (dict, list, tuple)) and _extent(value) == expected
        elif test == ALIAS:
            holds = value is found[expected]
        elif test == ARRAY:
            holds = isinstance(value, np.ndarray) and np.array_equal(
                value, expected, expected.dtype.kind == "f"
            )
        else:
            holds = value is expected or (isinstance(value, types.MethodType) and value == expected)
        if not holds:
            return None
        found.append(value)
    return found


class Listing:
    """`names` has, by a module's id, the attributes that were read. Those in `computed` are tensors, although
    they are properties. Of other objects every attribute is listed, and of functions every variable."""

    def __init__(self, names: Mapping[int, list[str]], computed: Collection[tuple[int, str]]) -> None:
        self.reads: list[Read] = []
        #: By a value's id, its place among those that `found_again` gives.
        self.places: dict[int, int] = {}
        #: Those of the user's that the cell may have called.
        self.functions: list[types.FunctionType] = []
        self._names, self._computed = names, computed

    def add(self, owner: int, way: int, key: Any, value: Any, depth: int = 0) -> None:
        test, expected = _test(value, depth)
        if test in (TENSOR, TYPE) and id(value) in self.places:
            test, expected = ALIAS, self.places[id(value)]
        self.reads.append(Read(owner, way, key, test, expected))
        place = len(self.reads)
        if test in (TENSOR, TYPE):
            self.places[id(value)] = place
        if test == LENGTH:
            for item in value if isinstance(value, dict) else range(len(value)):
                self.add(place, ITEM, item, value[item], depth + 1)
        elif test == TYPE and isinstance(value, torch.nn.Module):
            self._attributes(place, value, filter(_matters, self._names.get(id(value), ())), 0)
        elif test == TYPE:
            self._attributes(place, value, _fields(value), depth + 1)
        elif isinstance(value, types.MethodType):
            self._variable(0, FIXED, value.__self__, value.__self__, value.__func__)
            self._follow(value.__func__)
        else:
            self._follow(value)

    def _attributes(self, place: int, holder: Any, names: Any, depth: int) -> None:
        for name in names:
            code = getattr(type(holder), name, None)
            is_own = name in getattr(holder, "__dict__", ()) or (id(holder), name) in self._computed
            if is_own or isinstance(code, types.MemberDescriptorType) or not hasattr(code, "__get__"):
                self.add(place, ATTRIBUTE, name, getattr(holder, name, ABSENT), depth)
            else:  # What a method or a property reads of its object is listed already.
                self._follow(getattr(code, "fget", code))

    def _follow(self, function: Any) -> None:
        function = getattr(function, "__func__", function)
        if not isinstance(function, types.FunctionType) or function in self.functions:
            return
        if not is_users(function):
            self._follow(getattr(function, "__wrapped__", None))
            return
        self.functions.append(function)
        for name in global_names(function):
            self._variable(0, GLOBAL, (function.__globals__, name), function.__globals__[name], function)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not yet bound.
                value = cell.cell_contents
                self.add(0, FIXED, cell, cell)
                self._variable(len(self.reads), ATTRIBUTE, "cell_contents", value, function)

    def _variable(self, owner: int, way: int, key: Any, value: Any, function: Any) -> None:
        """Libraries are taken not to change. Of a class or a module, only what `function` names counts."""
        if isinstance(value, _CODE) and (isinstance(value, types.BuiltinFunctionType) or not is_users(value)):
            return
        self.add(owner, way, key, value)
        if isinstance(value, type | types.ModuleType) and isinstance(function, types.FunctionType):
            place = len(self.reads)
            for name in filter(vars(value).__contains__, attribute_names(function)):
                if isinstance(part := getattr(value, name), (*_CODE, types.MethodType, property)):
                    self._follow(part)
                else:
                    self.add(place, ATTRIBUTE, name, part, 1)


def _test(value: Any, depth: int) -> tuple[int, Any]:
    if isinstance(value, torch.Tensor):
        return TENSOR, (value.dtype, tuple(value.shape))
    if isinstance(value, torch.nn.Module):
        return TYPE, type(value)
    if isinstance(value, np.ndarray):
        return ARRAY, value.copy()
    if _is_plain(value):
        return EQUAL, value
    if type(value) in (list, tuple, set, dict) and all(map(_is_plain, _parts(value))):
        return EQUAL, type(value)(value)
    if depth < _MAX_DEPTH and isinstance(value, list | tuple | dict):
        return LENGTH, _extent(value)
    is_code = isinstance(value, (*_CODE, types.MethodType))
    return (TYPE, type(value)) if depth < _MAX_DEPTH and not is_code and _fields(value) else (SAME, value)


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN + _PLAIN_IN_TORCH) and bool(value == value)


def _parts(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _extent(container: Any) -> tuple[Any, ...] | int:
    return tuple(container) if isinstance(container, dict) else len(container)


def _fields(value: Any) -> list[str]:
    """Its own attributes, and those of its classes that are the user's."""
    if isinstance(value, functools.partial):
        return ["func", "args", "keywords"]
    if callable(value) and not is_users(type(value)):
        return []
    shared = (name for kind in type(value).__mro__ if is_users(kind) for name in vars(kind))
    names = dict.fromkeys([*getattr(value, "__dict__", ()), *shared])
    return [name for name in names if name == "__call__" or not name.startswith(("__", "_abc_"))]


def _matters(name: str) -> bool:
    return not name.startswith("__") and (name not in _BOOKKEEPING or name in _WATCHED)
