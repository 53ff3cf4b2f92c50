"""Finds the side effects of a cell's step, by looking at what each of its instructions touches."""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.effects.journal import Journal
from recurro.frontends.torch.effects.operands import CALLS, FRESH, UNKNOWN, Operands
from recurro.frontends.torch.effects.purity import (
    CONTAINERS,
    GENERATORS,
    changes_its_owner,
    changes_unasked,
    is_transparent,
    iterators_in,
    leaves_no_mark,
    owner_of,
    writes_in_torchscript,
)
from recurro.frontends.torch.effects.questions import names_a_subclass, question
from recurro.frontends.torch.effects.routes import Interrupted, Watch, exits_of, followed, is_watched
from recurro.frontends.torch.lines import STANDARD, USER, Line, calling_line, origins

_SETATTR, _MODULE_CALL = torch.nn.Module.__setattr__.__code__, torch.nn.Module._call_impl.__code__
#: How far below the top of the stack each instruction finds the container that it writes to.
_ITEM_STORES = {"STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "STORE_SLICE": 2}
_WRITE, _CALL = "the write to a Python value", "the call of a function that may give another value"
_RANDOM = "it is random; draw with torch, or draw outside the cell and pass the numbers in x or static"
#: A program that has turned the collector off may have millions of young objects, and every call would list
#: them. Past this many, one collection of that generation costs less. Other programs have far fewer.
_MOST_YOUNG = 200_000


def young_objects() -> dict[int, Any]:
    """By id, the objects in the garbage collector's youngest generation.

    While the collector is off, those that join them are the ones made since. Holding these keeps their ids
    from being used again.
    """
    if gc.get_count()[0] > _MOST_YOUNG:
        gc.collect(0)
    return {id(x): x for x in gc.get_objects(0)}


class Verdict(NamedTuple):
    """What watching one step has found.

    `effect` names something by which a next step may differ. A step that only `writes` what was there already
    has none.
    """

    effect: str | None
    writes: bool


class Effects(Watch):
    """A watch that finds what a run does besides calling torch.

    If it is `tentative`, the run is interrupted before any effect that its `journal` could not take back. It
    is also interrupted before it asks of a `rehearsal`'s stand-in what that cannot answer.
    """

    def __init__(self, rehearsal: Any = None, *, tentative: bool = False) -> None:
        super().__init__()
        #: The route that the run has taken.
        self.marks: list[int] = []
        #: Whether a later run on this route must touch the same, whatever values it meets.
        self.is_repeatable = True
        #: The code of each frame. The ids in the route mean something only while these live.
        self.codes: dict[int, types.CodeType] = {}
        #: What the run took from global variables, and whether it may have computed an attribute's name.
        self.read: list[Any] = []
        self.looks_up_names = False
        #: The functions with a cache that it came by, each with the number of misses until then.
        self.caches: dict[Any, int] = {}
        #: The first effect of which the journal knows nothing.
        self.unseen: str | None = None
        #: The first write to a module's attribute whose tensor the run had used.
        self.carrying: str | None = None
        #: The place on the route where the run was interrupted before an effect.
        self._stop: int | None = None
        self._tentative, self.journal, self._rehearsal = tentative, Journal(), rehearsal
        self._has_stepped = self._is_importing = False
        self._earlier = young_objects() if tentative else {}
        self._own_cells: set[str] = set()

    def _finish(self) -> None:
        super()._finish()
        self._earlier = {}

    def let_go(self) -> None:
        self.journal.drop_the_dead()
        self.is_repeatable &= not self.journal.notes

    def first_effect(self) -> int | None:
        """Gives the place on a finished run's route before which it touched nothing, or None if it
        never did.
        """
        places = [note.position for note in self.journal.notes.values()]
        return min(places if self._stop is None else [*places, self._stop], default=None)

    def undo(self) -> None:
        """Takes back the writes of a run that has ended, and empties the caches that it added to."""
        self.journal.undo()
        for function, misses in self.caches.items():
            if function.cache_info().misses != misses:
                function.cache_clear()

    def verdict(self, alike: Callable[[Any, Any], bool] = operator.is_) -> Verdict:
        """Judges a run that has ended, and refuses a draw from a random generator."""
        notes = list(self.journal.notes.values())
        changed = [note for note in notes if note.has_changed(alike)]
        for note in changed:
            if isinstance(note.target, GENERATORS):
                raise UnsupportedError(f"cannot trace random at {note.line}: {_RANDOM}")
        effect = f"{_WRITE} at {changed[0].line}" if changed else self.unseen
        writes = any(not changes_unasked(note.target) for note in notes)
        was_watched = self.codes and (self._has_stepped or not self.marks)  # Not so at a debugger's prompt.
        return Verdict(effect if was_watched else "Python that could not be watched", writes)

    def _start(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._is_importing:
            return None
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            self._is_importing, frame.f_trace_lines = True, False
            return self._importing
        self.codes[id(frame.f_code)] = frame.f_code
        if frame.f_code is _SETATTR:
            self._set_on_module(*map(frame.f_locals.get, ("self", "name", "value")))
        elif frame.f_code is _MODULE_CALL and writes_in_torchscript(frame.f_locals["self"]):
            self._happens("the write to an attribute in TorchScript", frame)
        caller: Operands | None = getattr(frame.f_back and frame.f_back.f_trace, "operands", None)
        if caller is not None:
            caller.has_called = True
        if is_watched(frame):
            self.marks.append(id(frame.f_code))
            self._own_cells.update(frame.f_code.co_cellvars)
            return followed(frame, _Frame(self, Operands(frame.f_code), caller))
        frame.f_trace_lines = False
        return None if caller is None else _Frame(self, None, caller)

    def _importing(self, frame: types.FrameType, event: str, _: Any) -> Any:
        """Ignores the frames of an import, which happens once and must never be taken back."""
        self._is_importing = event != "return"
        return self._importing

    def step(self, frame: types.FrameType, operands: Operands) -> None:
        if self.interruption is None:
            try:  # noqa: SIM105 (this runs for every instruction)
                self._look(frame, operands)
            except Interrupted:
                pass
        if self.interruption is not None and frame.f_lasti not in exits_of(frame.f_code):
            raise self.interrupted()

    def _look(self, frame: types.FrameType, operands: Operands) -> None:
        done, self._has_stepped = operands.instruction, True
        if done and done.opname in CALLS and not operands.has_called and operands.call()[0] is UNKNOWN:
            self._happens(_CALL, frame)
        # What the user's code has by a global name, or from a module, is taken to stay the same function.
        may_vary = origins[frame.f_code.co_filename] is USER and not isinstance(
            operands.top(), types.ModuleType
        )
        for value in operands.advance(frame):
            assert done is not None
            self._sees(value, done.opname, frame)
            if may_vary and callable(value) and done.opname != "LOAD_GLOBAL" and leaves_no_mark(value):
                self.is_repeatable = False
        if self._rehearsal is not None and (asked := question(operands, self._rehearsal.is_stand_in)):
            raise self.interrupted(f"the use of {asked} at {_line(frame)}")
        self._prepare(operands, frame)

    def _sees(self, value: Any, opname: str, frame: types.FrameType) -> None:
        """Judges a value that an instruction has loaded.

        A function counts as called once it is loaded, since `map` or `sorted` would call it unseen.
        """
        if value is UNKNOWN or value is FRESH or isinstance(value, torch.Tensor):
            return
        if opname == "LOAD_GLOBAL":
            self.read.append(value)
            self.looks_up_names |= value is getattr or value is vars or "__dict__" in frame.f_code.co_names
        if self._rehearsal is not None and names_a_subclass(value):
            raise self.interrupted(f"the use of a subclass of Tensor at {_line(frame)}")
        for iterator in iterators_in(value):
            self._note(iterator, _line(frame), readable=False)
            if self._tentative and not (
                self._is_own(iterator) if gc.is_tracked(iterator) else "FAST" in opname
            ):
                self._happens("the use of an iterator", frame)
        owner = owner_of(value)
        if changes_unasked(value):
            self._note(value, _line(frame))
            if isinstance(value, collections.defaultdict):
                self._sees(value.default_factory, "", frame)
        elif isinstance(owner, GENERATORS):
            self._note(owner, _line(frame), readable=False)
            self._happens(_CALL, frame)
        elif isinstance(value, functools._lru_cache_wrapper):
            self.caches.setdefault(value, value.cache_info().misses)
        elif callable(value) and not is_transparent(value):
            self._happens(_CALL, frame)
        elif changes_its_owner(value):
            self._note(owner, _line(frame))

    def _prepare(self, operands: Operands, frame: types.FrameType) -> None:
        assert operands.instruction is not None
        name, argument = operands.instruction.opname, operands.instruction.argval
        if name in ("STORE_ATTR", "DELETE_ATTR"):
            self._set_attribute(operands.top(), argument, frame)
        elif name in _ITEM_STORES:
            self._set_item(operands.top(_ITEM_STORES[name]), frame)
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._note(frame.f_globals, _line(frame))
        elif name in ("STORE_DEREF", "DELETE_DEREF") and argument not in self._own_cells:
            self._happens(_WRITE, frame)
        elif name == "BINARY_OP" and operands.instruction.argrepr.endswith("="):
            if isinstance(operands.top(1), CONTAINERS):
                self._note(operands.top(1), _line(frame))
        elif name in CALLS:
            function, first = operands.call()
            if function is setattr:
                self._set_attribute(first, "", frame)
            elif function is next and first is UNKNOWN:
                self._happens(_CALL, frame)

    def _set_attribute(self, target: Any, name: str, frame: types.FrameType) -> None:
        if isinstance(target, torch.Tensor) and hasattr(torch.Tensor, name):
            return  # It is a call of torch.
        stored = inspect.getattr_static(type(target), name, None)
        is_hidden = inspect.isdatadescriptor(stored) and not isinstance(stored, property)
        if is_hidden or not hasattr(target, "__dict__"):
            self._set_unreadable(target, frame)
        else:
            self._note(target, _line(frame), of_attributes=True)

    def _set_item(self, target: Any, frame: types.FrameType) -> None:
        if isinstance(target, CONTAINERS):
            self._note(target, _line(frame))
        elif not isinstance(target, torch.Tensor) and not inspect.isfunction(
            getattr(type(target), "__setitem__", None)
        ):
            self._set_unreadable(target, frame)

    def _set_unreadable(self, target: Any, frame: types.FrameType) -> None:
        if target is UNKNOWN or (self._tentative and not self._is_own(target)):
            self._happens(_WRITE, frame)
        self._note(target, _line(frame), readable=False)

    def _set_on_module(self, module: Any, name: Any, value: Any) -> None:
        """Notes a write to a module's attribute. torch's own code makes those too, as the hook of
        `weight_norm` does.
        """
        line, own = calling_line(None), vars(module)
        self._note(module, line, of_attributes=True)
        for table in (own, own.get("_buffers", {}), own.get("_parameters", {})):
            if name in table:
                if self._rehearsal is not None and self._rehearsal.replaces_what_it_used(table[name], value):
                    self.carrying = self.carrying or f"the write to the attribute {name!r} at {line}"
                if table is not own:
                    self._note(table, line)

    def _note(self, target: Any, line: Line, **how: bool) -> None:
        self.journal.add(target, line, len(self.marks) - 1, **how)

    def _is_own(self, value: Any) -> bool:
        """Tells whether this tentative run has made `value`."""
        return id(value) not in self._earlier and any(x is value for x in gc.get_objects(0))

    def _happens(self, what: str, frame: types.FrameType) -> None:
        if self._tentative:
            self._stop = len(self.marks) - 1
            raise self.interrupted(f"{what} at {_line(frame)}")
        self.unseen = self.unseen or f"{what} at {_line(frame)}"


class _Frame:
    """The trace function of one frame. For a library's frame, which has no `operands`, it only takes the
    result.
    """

    def __init__(self, effects: Effects, operands: Operands | None, caller: Operands | None) -> None:
        self._effects, self.operands, self._caller = effects, operands, caller

    def __call__(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if self.operands is not None:
            if event == "opcode":
                self._effects.marks.append(frame.f_lasti)
                self._effects.step(frame, self.operands)
            else:
                self.operands.forget()
        if event == "return" and self._caller is not None:
            is_result = (
                frame.f_code.co_name != "__init__" and not frame.f_code.co_flags & inspect.CO_GENERATOR
            )
            self._caller.returned = value if is_result else UNKNOWN
        return self


def _line(frame: types.FrameType) -> Line:
    """The line of the user's that `frame` is at, or was called from."""
    while origins[frame.f_code.co_filename] is STANDARD and frame.f_back is not None:
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno or 0)
