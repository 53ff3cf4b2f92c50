"""Finds all that a run of a cell's Python can have read, and writes a function that tests it for changes.

A run without effects depends only on its tensors' types, on torch's modes, and on the objects that it can
reach from the cell: through containers, and through the variables and attributes that its code names. While
those stay the same, another run would make the same calls of torch.
"""

from __future__ import annotations

import collections
import functools
import importlib.util
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from recurro.frontends.torch.effects.mentions import (
    ATOMS,
    BY_ANY_NAME,
    PROBES,
    is_fixed,
    is_python,
    mentions_of,
)
from recurro.frontends.torch.effects.patches import callees_of
from recurro.frontends.torch.effects.watcher import Effects
from recurro.frontends.torch.lines import LIBRARY, USER, origins
from recurro.frontends.torch.nests import Nest, flatten

#: More tests than these would take about as long as a rehearsal.
_MOST_TESTS = 4096
#: A namespace of more names than these, as torch's base classes have, is not listed in each call.
_MOST_LISTED = 64
_CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)
_BASES = frozenset([*_CONTAINERS, object, type, int, float, str, types.SimpleNamespace])
#: The attributes of each kind of wrapper that lead to what it calls.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    torch.distributions.constraints.dependent_property: ("fget", "fset", "__dict__"),
    slice: ("start", "stop", "step"),
}
#: `Module.__getattr__` looks in these.
_TABLES = ("_parameters", "_buffers", "_modules")
#: `Function.apply` looks these up.
_PASSES = ("forward", "setup_context", "backward", "vjp", "boxed_grads_call")
#: Torch reads an operand that has one of these, where no run is watched.
_CONVERSIONS = ("__getitem__", "__index__", "__float__", "__array__")
_REFLECTION = frozenset(["__globals__", "__builtins__", "__subclasses__", "__closure__", "__getattribute__"])
#: recurro gives these to a tensor that a cell has kept.
_OF_COPIES = frozenset(["__deepcopy__", "__reduce_ex__"])
_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])
_SOURCE = """
def test(cell, given, any_floats=False):
    try:
        if not ({tests}):
            return None
    except (LookupError, AttributeError, ValueError):
        return None
    return [{tensors}]
"""

#: Code objects by their ids.
Codes: TypeAlias = Mapping[int, types.CodeType]
#: Takes a cell and its arguments. It gives None if anything has changed, and else the tensors among the
#: arguments, made contiguous, and then those that the cell holds now. With `any_floats`, floats may differ.
FootprintTest: TypeAlias = Callable[..., list[torch.Tensor] | None]


class UnboundedError(Exception):
    """The run can reach something whose changes no test would see, such as an array or a clock."""


def codes_of(runs: Sequence[Effects]) -> Codes:
    return {key: code for run in runs for key, code in run.codes.items()}


def footprint_test(
    cell: Any,
    nest: Nest,
    held: Sequence[torch.Tensor],
    runs: Sequence[Effects],
    called: Sequence[Any],
    replaced: Sequence[Any],
) -> FootprintTest:
    """Writes the test for these runs, which were given the cell and the arguments in `nest`.

    The `called` functions are those of their scripts. The tensors that the cell has `held` may be replaced by
    others, so it is for the caller to check the types of those, and of the arguments. Each call puts
    new containers in the places of the `replaced` values, so only their contents are tested.
    """
    codes, leaves, places = codes_of(runs), set(map(id, called)), list(map(id, held))
    names = _Names(set(), set())
    while True:  # Code that is reached brings names, by which more is reached.
        walk = _Walk(codes, leaves, set(places), set(map(id, replaced)), names)
        try:
            walk.value("cell", cell)
            walk.inside(torch.Tensor)
            walk.callees(called)
            if id(torch.nn.Module.__setattr__.__code__) in codes:
                walk.inside(torch.nn.modules.module._global_buffer_registration_hooks)
            given = walk.arguments("given", nest)
        except (RecursionError, ReferenceError, ImportError):
            raise UnboundedError from None
        if walk.found == names:
            break
        names = walk.found
    unreached = codes.keys() & {mark for run in runs for mark in run.marks} - walk.reached
    if unreached or names.all & _REFLECTION or not walk.tensors.keys() >= set(places):
        raise UnboundedError
    are_distinct = f"len({{{', '.join(f'id({x})' for x in walk.tensors.values())}}}) == {len(walk.tensors)}"
    source = _SOURCE.format(
        tests=" and ".join([*walk.tests, are_distinct]),
        tensors=", ".join([*(f"{x}.contiguous()" for x in given), *map(walk.tensors.__getitem__, places)]),
    )
    variables = {"same": _same, "kind_of": _kind_of, "plain": _PLAIN, **walk.pinned}
    exec(source, variables)
    test: FootprintTest = variables.pop("test")
    return test


class _Names(NamedTuple):
    """The attributes that `all` the code names, and those that the user's `own` does."""

    all: set[str]
    own: set[str]


class _Walk:
    """One pass over the objects that the attributes in `names` lead to. Its `tests` are expressions."""

    def __init__(
        self, codes: Codes, called: set[int], held: set[int], replaced: set[int], names: _Names
    ) -> None:
        self.tests: dict[str, None] = {}
        #: The objects that the tests compare with, and by id the variable that has each tensor.
        self.pinned: dict[str, Any] = {}
        self.tensors: dict[int, str] = {}
        #: The ids of the code that has been met, and the names that it has.
        self.reached: set[int] = set()
        self.found = _Names(set(names.all), set(names.own))
        self._codes, self._called, self._held, (self._names, self._own_names) = codes, called, held, names
        self._is_whole = not BY_ANY_NAME.isdisjoint(names.all)
        #: Whether the code may ask for an attribute that is missing.
        self._probes = self._is_whole or PROBES in names.all
        self._variables: dict[int, str] = {}
        self._seen: set[int] = set()
        self._replaced = replaced

    def arguments(self, at: str, nest: Nest) -> list[str]:
        """Tests the structure of containers that are new in each call. Gives the tensors' variables."""
        if nest is None:
            variable = f"a{len(self.tests)}"
            self._test(f"type({variable} := {at}) in plain")
            return [variable]
        kind, keys, children = nest
        if kind is None:
            self.value(at, keys)
            return []
        variable = self._container(at, nest)
        places = map(self._pin, keys) if kind is dict else range(len(children))
        return [
            x
            for n, child in zip(places, children, strict=True)
            for x in self.arguments(f"{variable}[{n}]", child)
        ]

    def _container(self, at: str, nest: Nest) -> str:
        """Tests its type and its keys, and gives the variable that has it."""
        variable, (kind, keys, children) = f"a{len(self.tests)}", nest
        self._test(f"type({variable} := {at}) is {self._pin(kind)}")
        self._test(
            f"(*{variable},) == {self._pin(keys)}" if kind is dict else f"len({variable}) == {len(children)}"
        )
        self.inside(kind)
        return variable

    def callees(self, called: Sequence[Any]) -> None:
        """Tests that nothing beneath the script's functions has been patched."""
        for function in called:
            for space, name, value in callees_of(function):
                self._test(f"{self._pin(space)}.get({self._pin(name)}) is {self._pin(value)}")

    def value(self, at: str, value: Any) -> None:
        """Tests that the expression `at` still gives this value, and that nothing inside it has changed."""
        if isinstance(value, torch.Tensor):
            self._tensor(at, value)
        elif _is_atom(value):
            other = f" or any_floats and type(x) is {self._pin(type(value))}" * isinstance(value, float)
            self._test(f"((x := {at}) is {self._pin(value)}{other} or same(x, {self._pin(value)}))")
            if self._is_whole and isinstance(value, str):
                self.found.own.add(value)
        elif id(value) in self._replaced and (nest := flatten(value, []))[0] is type(value):
            variable = self._container(at, nest)
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                self._replaced.add(id(part))
                self.value(f"{variable}[{self._pin(key)}]", part)
        else:
            self._test(f"{at} is {self._pin(value)}")
            self.inside(value)

    def inside(self, value: Any) -> None:
        if id(value) in self._seen or is_fixed(value) or _is_atom(value):
            return
        self._seen.add(id(value))
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value)
        elif kind is types.ModuleType:
            self._module(value)
        elif kind in _PARTS:
            for name in _PARTS[kind]:
                self.value(f"{self._pin(value)}.{name}", getattr(value, name))
        elif isinstance(value, type):
            self._class(value)
        elif kind is not types.MemberDescriptorType and id(value) not in self._called:
            self._instance(value)

    def _tensor(self, at: str, tensor: torch.Tensor) -> None:
        """No tensor is kept alive, and one of the same type may take its place."""
        if (variable := self.tensors.get(id(tensor))) is not None:
            self._test(f"{at} is {variable}")
            return
        own = vars(tensor).keys() - _OF_COPIES
        if type(tensor) not in _PLAIN or (own if self._is_whole else own & self._names):
            raise UnboundedError
        variable = self.tensors[id(tensor)] = f"t{len(self.tensors)}"
        self._test(f"type({variable} := {at}) is {self._pin(type(tensor))}")
        if id(tensor) not in self._held:
            self._test(f"kind_of({variable}) == {self._pin(_kind_of(tensor))}")
        if self._probes:
            self._test(f"{variable}.__dict__.keys() <= {self._pin(own | _OF_COPIES)}")

    def _function(self, function: types.FunctionType) -> None:
        at, code = self._pin(function), function.__code__
        if self._names & vars(function).keys() or (self._probes and origins[code.co_filename] is USER):
            self._attributes(f"{at}.__dict__", vars(function), self._names)
        if id(code) not in self._codes or id(function) in self._called:
            return
        self._test(f"{at}.__code__ is {self._pin(code)}")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:
                self.value(f"{at}.{name}", getattr(function, name))
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:  # A run that had read an empty one would have failed.
                continue
            self.value(f"{self._pin(cell)}.cell_contents", contents)
        self._code(code, function)

    def _code(self, code: types.CodeType, function: Any) -> None:
        mentions, variables = mentions_of(code), function.__globals__
        if mentions.imports and origins[code.co_filename] is not USER:
            raise UnboundedError
        for name in sorted(mentions.imports):
            self._import(importlib.util.resolve_name(name, variables.get("__package__")))
        self.reached.add(id(code))
        self.found.all.update(mentions.attributes, mentions.variables & BY_ANY_NAME)
        if origins[code.co_filename] is LIBRARY:
            self._library(variables, mentions.variables, mentions.attributes)
        else:
            self.found.own.update(mentions.attributes)
            for name in sorted(mentions.variables - variables.keys()):
                self._test(f"{self._pin(name)} not in {self._pin(variables)}")
                self._entries(self._pin(function.__builtins__), function.__builtins__, [name])
            self._entries(self._pin(variables), variables, mentions.variables)
        for inner in code.co_consts:
            if id(inner) in self._codes:
                self._code(inner, function)

    def _import(self, name: str) -> None:
        """A module that has not been imported lies on a branch that no run took."""
        for each in dict.fromkeys([name.partition(".")[0], name]):
            self.value(f"{self._pin(sys.modules)}.get({self._pin(each)})", sys.modules.get(each))

    def _library(self, space: dict[str, Any], names: frozenset[str], attributes: frozenset[str]) -> None:
        """A library's function takes from a module only the `attributes` that it names itself."""
        for name in sorted(space.keys() & names):
            at, value = f"{self._pin(space)}[{self._pin(name)}]", space[name]
            if type(value) is types.ModuleType:
                self._test(f"{at} is {self._pin(value)}")
                self._library(vars(value), attributes, attributes - {name})
            else:
                self.value(at, value)

    def _module(self, module: types.ModuleType) -> None:
        space = vars(module)
        if origins[space.get("__file__") or "<frozen"] is USER:
            self._attributes(self._pin(space), space, space.keys() if self._is_whole else self._names)
        else:
            self._entries(self._pin(space), space, self._own_names)
            if self._probes:
                self._test(
                    f"{self._pin(space)}.keys().isdisjoint({self._pin(self._own_names - space.keys())})"
                )

    def _class(self, kind: type) -> None:
        at = self._pin(kind)
        self._test(f"{at}.__bases__ is {self._pin(kind.__bases__)}")
        if kind is torch.Tensor:
            called = {name for name, x in vars(kind).items() if id(x) in self._called}
            self._attributes(self._pin(vars(kind)), vars(kind), self._own_names | called)
            return
        if not is_python(kind) or "__getattribute__" in vars(kind):
            raise UnboundedError
        if issubclass(kind, torch.autograd.Function):
            self.found.all.update(_PASSES)
        for base in (*kind.__bases__, type(kind)):
            if base not in _BASES:
                self.inside(base)
        is_whole = self._is_whole and not kind.__module__.startswith("torch.")
        names = [name for name in vars(kind) if name in self._names or (is_whole and name != "_abc_impl")]
        # Python calls the special methods without naming them.
        names = [name for name in names if not name.startswith("__")]
        names += [name for name, x in vars(kind).items() if name.startswith("__") and self._may_have_run(x)]
        self._attributes(self._pin(vars(kind)), vars(kind), names)

    def _may_have_run(self, method: Any) -> bool:
        if isinstance(method, types.FunctionType):
            return id(method.__code__) in self._codes
        return self._may_have_run(method.__func__) if isinstance(method, classmethod) else callable(method)

    def _instance(self, value: Any) -> None:
        at, kind = self._pin(value), type(value)
        if kind not in _BASES:
            if not all(base in _BASES or is_python(base) for base in kind.__mro__):
                raise UnboundedError
            self._test(f"type({at}) is {self._pin(kind)}")
            self.inside(kind)
        if isinstance(value, _CONTAINERS):
            self._items(value)
        if kind in _CONTAINERS:
            return
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                is_slot = isinstance(slot, types.MemberDescriptorType) and not name.startswith("__")
                if is_slot and (self._is_whole or name in self._names):
                    if not hasattr(value, name):
                        raise UnboundedError
                    self.value(f"{self._pin(slot)}.__get__({at})", slot.__get__(value))
        if not kind.__dictoffset__:
            return
        own, tables = vars(value), _TABLES if isinstance(value, torch.nn.Module) else ()
        self._test(f"{at}.__dict__ is {self._pin(own)}")
        is_operand = not tables and any(hasattr(kind, name) for name in _CONVERSIONS)
        is_whole = self._is_whole or is_operand or isinstance(value, types.SimpleNamespace)
        names = own.keys() if is_whole else self._names
        self._attributes(self._pin(own), own, names)
        for name in tables:
            if name not in names:
                self._test(f"{self._pin(own)}[{self._pin(name)}] is {self._pin(own[name])}")
                self._attributes(self._pin(own[name]), own[name], names)

    def _items(self, container: Any) -> None:
        """A subclass's own methods are not run, so its contents are read by those of its base."""
        base: Any = next(base for base in _CONTAINERS if isinstance(container, base))
        at, parts = self._pin(container), list(base.__iter__(container))
        if base is type(container) and not parts:
            self._test(f"not {at}")
            return
        listed = at if base is type(container) else f"{self._pin(base)}.__iter__({at})"
        variable = f"a{len(self.tests)}"
        self._test(f"len({variable} := [*{listed}]) == {len(parts)}")
        for n, part in enumerate(parts):
            self.value(f"{variable}[{n}]", part)
            if issubclass(base, dict):
                self.value(f"dict.__getitem__({at}, {variable}[{n}])", dict.__getitem__(container, part))

    def _attributes(self, at: str, space: Mapping[str, Any], names: Iterable[str]) -> None:
        """Also tests that no attribute has come or gone, since a new one may hide another."""
        if len(space) > _MOST_LISTED:  # A new attribute would come last.
            self._test(f"len({at}) == {len(space)} and next(reversed({at})) is {self._pin([*space][-1])}")
        else:
            self._test(f"[*{at}] == {self._pin(list(space))}" if space else f"not {at}")
        self._entries(at, space, names)

    def _entries(self, at: str, space: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in sorted(space.keys() & names):
            self.value(f"{at}[{self._pin(name)}]", space[name])

    def _pin(self, value: Any) -> str:
        variable = self._variables.setdefault(id(value), f"v{len(self._variables)}")
        self.pinned[variable] = value
        return variable

    def _test(self, test: str) -> None:
        self.tests[test] = None
        if len(self.tests) > _MOST_TESTS:
            raise UnboundedError


_kind_of = operator.attrgetter("shape", "dtype", "device")


def _is_atom(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, np.number | np.bool_)


def _same(new: Any, old: Any) -> bool:
    """The text tells the zeros apart, and makes NaN equal itself."""
    return type(new) is type(old) and repr(new) == repr(old)
