"""Tells whether a function that Dynamo is compiling has changed what a cell reads, before calling it."""

import gc
import types
from typing import Any

import torch
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from recurro.frontends.torch.effects.watcher import Effects


def has_pending_writes(
    side_effects: Any, cell: Any, modules: list[Any], routes: list[Effects], followed: set[Any]
) -> bool:
    """Whether the compiled function has written to something that the cell may read.

    Dynamo puts such writes off until its graph has run, so the rehearsal saw the old values. `followed` has
    the attributes, by the ids of their modules, that the compiled code reads for itself, as it
    does the parameters and buffers of the `modules`.
    """
    existing = (AttributeMutationExisting, ValueMutationExisting)
    written = [
        (key, x)
        for key, x in side_effects.id_to_variable.items()
        if isinstance(x.mutation_type, existing) and side_effects.is_modified(x)
    ]
    if not written:
        return False
    codes = [code for route in routes for code in route.codes.values()]
    names = {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    by_name = any(route.looks_up_names for route in routes)
    reached = _reachable([cell, *(x for route in routes for x in route.read)], names, by_name)
    tables = {id(getattr(x, name)) for x in modules for name in ("_parameters", "_buffers")}
    for key, variable in written:
        attributes, owner = side_effects.store_attr_mutations.get(variable), reached.get(key)
        if type(variable).__name__ == "NewGlobalVariable":
            if names.intersection(attributes):
                return True
        elif owner is not None and key not in tables:
            if not attributes or isinstance(owner, dict | list | set | types.CellType):
                return True
            for name, value in attributes.items():
                is_same = value.is_python_constant() and _is_stored(owner, name, value.as_python_constant())
                if (by_name or name in names) and (key, name) not in followed and not is_same:
                    return True
    return False


def _is_stored(owner: Any, name: str, value: Any) -> bool:
    own = getattr(owner, "__dict__", {})
    return name in own and type(own[name]) is type(value) and own[name] == value


def _reachable(roots: list[Any], names: set[str], by_name: bool) -> dict[int, Any]:
    """The objects that the roots refer to, by id, through the attributes in `names`, or any if `by_name`."""
    found: dict[int, Any] = {}
    while roots:
        value = roots.pop()
        if id(value) in found or isinstance(value, torch.Tensor | types.FrameType | types.CodeType):
            continue
        own, is_code = getattr(value, "__dict__", {}), isinstance(value, type | types.ModuleType)
        found[id(value)] = value
        roots += [x for name, x in list(own.items()) if name in names or (by_name and not is_code)]
        if is_code:
            roots += getattr(value, "__mro__", ())
        elif isinstance(value, types.FunctionType):
            roots += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            found[id(own)] = own
            roots += gc.get_referents(value)
    return found
