"""Notes which attributes of modules a cell reads and writes, to tell later whether its trace holds."""

from __future__ import annotations

import enum
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.lines import calling_line
from recurro.frontends.torch.nests import tensors_in

#: Objects such as configurations are followed this far from the module that holds them.
_MAX_DEPTH = 4
_PLAIN = (
    type(None),
    bool,
    int,
    float,
    str,
    bytes,
    range,
    slice,
    np.generic,
    enum.Enum,
    torch.dtype,
    torch.device,
)
_OPAQUE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
#: Of what `Module.__call__` looks at, these alone change a cell's results.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_WATCHED = {"training", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_ABSENT = "<absent>"
_lock = threading.RLock()

ATTRIBUTE, ITEM, FIXED = range(3)
EQUAL, SAME, TYPE, LENGTH, TENSOR, ARRAY = range(6)


class Read(NamedTuple):
    """The attribute or item `key` of the value that is number `owner`, or `key` itself if it is FIXED."""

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
        value = (
            getattr(found[owner], key, _ABSENT)
            if way == ATTRIBUTE
            else found[owner][key]
            if way == ITEM
            else key
        )
        if test == EQUAL:
            holds = type(value) is type(expected) and value == expected
        elif test == TENSOR:
            holds = isinstance(value, torch.Tensor) and (value.dtype, value.shape) == expected
        elif test == TYPE:
            holds = type(value) is expected
        elif test == LENGTH:
            holds = isinstance(value, (dict, list, tuple)) and _extent(value) == expected
        elif test == ARRAY:
            holds = isinstance(value, np.ndarray) and np.array_equal(value, expected)
        else:
            holds = value is expected or (isinstance(value, types.MethodType) and value == expected)
        if not holds:
            return None
        found.append(value)
    return found


class Watch:
    def __init__(self) -> None:
        #: By the module's id: the module, and the names read before they were written.
        self._read: dict[int, tuple[torch.nn.Module, dict[str, None]]] = {}
        self._written: dict[tuple[int, str], tuple[torch.nn.Module, Any]] = {}
        #: The Python attributes that the cell both read and wrote, each with the line that wrote it.
        self.updated: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Modules are watched through their base class, since a cell may reach them in any way."""
        thread, base = threading.get_ident(), torch.nn.Module

        def read(module: torch.nn.Module, name: str) -> Any:
            if threading.get_ident() == thread and (id(module), name) not in self._written:
                self._read.setdefault(id(module), (module, {}))[1][name] = None
            return object.__getattribute__(module, name)

        def write(module: torch.nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() == thread:
                self._note_write(module, name, value)
            plain_write(module, name, value)

        with _lock:
            plain_write = base.__setattr__
            base.__getattribute__, base.__setattr__ = read, write
            try:
                yield
            finally:
                del base.__getattribute__
                base.__setattr__ = plain_write
                self._take_back_tensors()

    def reads(self, cell: Any, tensors: Iterable[torch.Tensor]) -> tuple[tuple[Read, ...], tuple[int, ...]]:
        """What was read, and the places of these tensors among the values that `found_again` gives."""
        listing = _Listing({key: list(names) for key, (_, names) in self._read.items()}, cell)
        for value in (*(module for module, _ in self._read.values()), *(tensors := list(tensors))):
            if id(value) not in listing.places:
                listing.add(0, FIXED, value, value, 0)
        return tuple(listing.reads), tuple(listing.places[id(x)] for x in tensors)

    def _note_write(self, module: torch.nn.Module, name: str, value: Any) -> None:
        own = vars(module)
        was_read = name in self._read.get(id(module), (module, {}))[1]
        is_registered = name in own.get("_buffers", ()) or name in own.get("_parameters", ())
        if is_registered or (was_read and tensors_in(value)):
            what = f"the write to the {'buffer' if is_registered else 'attribute'} {name!r}"
            raise UnsupportedError(
                f"cannot trace {what} at {calling_line(None)}: keep what changes in the state"
            )
        if was_read:
            self.updated.append(f"{name!r} at {calling_line(None)}")
        self._written.setdefault((id(module), name), (module, own.get(name, _ABSENT)))

    def _take_back_tensors(self) -> None:
        """A fake tensor that the cell has put aside means nothing after the trace."""
        for (_, name), (module, before) in self._written.items():
            if tensors_in(vars(module).get(name)):
                vars(module).update({name: before}) if before is not _ABSENT else vars(module).pop(name)


class _Listing:
    def __init__(self, names: dict[int, list[str]], cell: Any) -> None:
        self.reads: list[Read] = []
        self.places: dict[int, int] = {}
        self._names = names
        self.add(0, ATTRIBUTE, "cell", cell, 0)

    def add(self, owner: int, way: int, key: Any, value: Any, depth: int) -> None:
        place, is_new = len(self.reads) + 1, id(value) not in self.places
        test, expected = _test(value, depth)
        self.reads.append(Read(owner, way, key, test, expected))
        if test in (TENSOR, TYPE):
            self.places.setdefault(id(value), place)
        if test == LENGTH:
            for item in value if isinstance(value, dict) else range(len(value)):
                self.add(place, ITEM, item, value[item], depth + 1)
        elif test == TYPE and is_new and isinstance(value, torch.nn.Module):
            for name in filter(lambda name: _is_data(value, name), self._names.get(id(value), ())):
                self.add(place, ATTRIBUTE, name, getattr(value, name, _ABSENT), 0)
        elif test == TYPE and is_new:
            for name, field in vars(value).items():
                self.add(place, ATTRIBUTE, name, field, depth + 1)


def _test(value: Any, depth: int) -> tuple[int, Any]:
    if isinstance(value, torch.Tensor):
        return TENSOR, (value.dtype, tuple(value.shape))
    if isinstance(value, torch.nn.Module):
        return TYPE, type(value)
    if isinstance(value, np.ndarray):
        return ARRAY, value.copy()
    if isinstance(value, _PLAIN) and value == value:
        return EQUAL, value
    if type(value) in (list, tuple, set) and all(isinstance(x, _PLAIN) for x in value):
        return EQUAL, type(value)(value)
    if depth < _MAX_DEPTH and isinstance(value, list | tuple | dict):
        return LENGTH, _extent(value)
    if (
        depth < _MAX_DEPTH
        and hasattr(value, "__dict__")
        and not callable(value)
        and not isinstance(value, _OPAQUE)
    ):
        return TYPE, type(value)
    return SAME, value


def _extent(container: Any) -> tuple[Any, ...] | int:
    return tuple(container) if isinstance(container, dict) else len(container)


def _is_data(module: torch.nn.Module, name: str) -> bool:
    """A method is code, and a property's own reads have been noted."""
    if name.startswith("__") or (name in _BOOKKEEPING and name not in _WATCHED):
        return False
    return name in vars(module) or not hasattr(getattr(type(module), name, None), "__get__")
