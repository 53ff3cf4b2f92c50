"""Notes which attributes of modules a cell reads and writes while it is traced."""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils import parametrize

from recurro.errors import UnsupportedError
from recurro.frontends.torch.lines import calling_line
from recurro.frontends.torch.nests import tensors_in
from recurro.frontends.torch.reads import ABSENT, ATTRIBUTE, FIXED, Listing, Read
from recurro.frontends.torch.recorder import RANDOM
from recurro.frontends.torch.variables import drawing_line, random_state, writing_lines

_lock = threading.RLock()


@contextmanager
def parametrized(module: Any) -> Iterator[list[tuple[int, str]]]:
    """Has torch compute the parametrized weights, so that a trace takes them as it takes parameters.

    It gives each one's module, by id, and name.
    """
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    weights = [(x, name) for x in parts if parametrize.is_parametrized(x) for name in x.parametrizations]
    with parametrize.cached():
        for part, name in weights:
            getattr(part, name)
        yield [(id(part), name) for part, name in weights]


class Watch:
    def __init__(self) -> None:
        #: By the module's id: the module, and the names read before they were written.
        self._read: dict[int, tuple[torch.nn.Module, dict[str, None]]] = {}
        self._written: dict[tuple[int, str], tuple[torch.nn.Module, Any]] = {}
        #: The writes to Python values that a next step might see, with their lines, the likeliest first.
        self.updated: list[str] = []
        self._random = random_state()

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

    def reads(
        self,
        cell: Any,
        given: Iterable[Any],
        tensors: Iterable[torch.Tensor],
        computed: Collection[tuple[int, str]],
    ) -> tuple[tuple[Read, ...], tuple[int, ...]]:
        """What was read of the cell and of the objects that it was `given`, and the places of the tensors
        among the values that `found_again` gives."""
        listing = Listing({key: list(names) for key, (_, names) in self._read.items()}, computed)
        listing.add(0, ATTRIBUTE, "cell", cell)
        for value in (*given, *(module for module, _ in self._read.values()), *(tensors := list(tensors))):
            if id(value) not in listing.places:
                listing.add(0, FIXED, value, value)
        # The state alone would not do, since another thread may have drawn.
        if self._random != random_state() and (
            lines := list(filter(None, map(drawing_line, listing.functions)))
        ):
            raise UnsupportedError(f"cannot trace random at {lines[0]}: {RANDOM}")
        if writes := [str(line) for function in listing.functions for line in writing_lines(function)]:
            self.updated.append(f"a Python value at {' or '.join(list(dict.fromkeys(writes))[:3])}")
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
            self.updated.append(f"the attribute {name!r} at {calling_line(None)}")
        self._written.setdefault((id(module), name), (module, own.get(name, ABSENT)))

    def _take_back_tensors(self) -> None:
        """A fake tensor that the cell has put aside means nothing after the trace."""
        for (_, name), (module, before) in self._written.items():
            if tensors_in(vars(module).get(name)):
                vars(module).update({name: before}) if before is not ABSENT else vars(module).pop(name)
