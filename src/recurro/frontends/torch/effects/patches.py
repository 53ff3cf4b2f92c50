"""Finds monkey patches of torch that a script cannot stand for.

A script does not look inside the functions that it calls, so it misses a patch of what they call in turn. And
torch names a call by what is now in the function's place, so the script would run a wrapper a second time.
"""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from recurro.frontends.torch.effects.mentions import mentions_of
from recurro.frontends.torch.effects.routes import Interrupted
from recurro.frontends.torch.lines import USER, Line, origins

_OF_TENSOR = vars(torch.Tensor)


class Callee(NamedTuple):
    """A name in one of torch's namespaces, and what it had when it was first seen, or else None."""

    space: Mapping[str, Any]
    name: str
    value: Any


def require_unpatched(callees: Iterable[Callee]) -> None:
    for space, name, value in callees:
        if space.get(name) is not value:
            raise Interrupted(f"the patch of torch's {name}")


@functools.lru_cache(1024)
def callees_of(function: Any) -> tuple[Callee, ...]:
    """What a function in a script may call by name. It raises `Interrupted` if any of that is not torch's."""
    _require_torchs(function)
    found: dict[tuple[int, str], Callee] = {}
    if isinstance(function, types.FunctionType):
        _add_callees(function, found)
    return tuple(found.values())


def _add_callees(function: types.FunctionType, found: dict[tuple[int, str], Callee]) -> None:
    variables, attributes, _ = mentions_of(function.__code__)
    methods = [name for name in attributes if callable(getattr(torch.Tensor, name, None))]
    waiting: list[tuple[Mapping[str, Any], Iterable[str]]] = [(_OF_TENSOR, methods)]
    waiting.append((function.__globals__, variables & function.__globals__.keys()))
    modules = set()
    for space, names in waiting:
        for name in sorted(names):
            value = space.get(name)
            if isinstance(value, types.ModuleType):
                if value.__name__.partition(".")[0] == "torch" and value not in modules:
                    modules.add(value)
                    waiting.append((vars(value), attributes & vars(value).keys()))
            elif (callable(value) or space is _OF_TENSOR) and (id(space), name) not in found:
                _require_torchs(value)
                found[id(space), name] = Callee(space, name, value)
                if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
                    _add_callees(value, found)


def _require_torchs(function: Any) -> None:
    called = function if isinstance(function, types.FunctionType) else type(function).__call__
    code = getattr(called, "__code__", None)
    if code is not None and origins[code.co_filename] is USER:
        raise Interrupted(f"the patch of torch at {Line(code.co_filename, code.co_firstlineno)}")
