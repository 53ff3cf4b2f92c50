"""Follows the values on a running frame's stack, which Python does not show to a trace function."""

import dis
import functools
import inspect
import threading
import types
from typing import Any

UNKNOWN: Any = object()
#: An iterator or a function that the running code has just made.
FRESH: Any = object()
_NULL = object()

CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
#: These push nothing.
_SINKS = ("POP_", "JUMP", "KW_NAMES", "PRECALL", "NOP", "NOT_TAKEN", "STORE_", "DELETE_", "END_FOR")
_SINKS_TOO = ("_APPEND", "_EXTEND", "_MERGE", "_UPDATE", "_ADD")
#: These pop a value, although they leave the stack deeper.
_SPREADS = (*_ATTRIBUTES, "UNPACK_", "BEFORE_", "LOAD_SPECIAL", "PUSH_EXC_INFO")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ITERATORS = (iter, zip, map, filter, enumerate, reversed)


class Operands:
    """A copy of one frame's value stack, in which whatever cannot be found without running code is
    UNKNOWN.
    """

    def __init__(self, code: types.CodeType) -> None:
        #: The instruction that is about to run, or is running.
        self.instruction: dis.Instruction | None = None
        #: What the last Python function that it called has returned, and whether it called one.
        self.returned: Any = UNKNOWN
        self.has_called = False
        self._instructions = instructions_of(code)
        self._slots: dict[int, Any] = {}
        self._depth = 0

    def top(self, below: int = 0) -> Any:
        return self._slots.get(self._depth - below, UNKNOWN)

    def call(self) -> tuple[Any, Any]:
        """Gives the function and the first argument of the current instruction, which must be a call."""
        base = self._depth + self._effect(False)
        first, second, argument = (self._slots.get(base + n, UNKNOWN) for n in range(3))
        return second if first is _NULL else first, argument

    def second_argument(self) -> Any:
        return self._slots.get(self._depth + self._effect(False) + 3, UNKNOWN)

    def advance(self, frame: types.FrameType) -> list[Any]:
        """Ends the running instruction, and goes on to the frame's present one. Gives what was pushed."""
        done, following = self.instruction, self._instructions[frame.f_lasti]
        pushed = [] if done is None or done is following else self._end(done, following, frame)
        self.instruction, self.returned, self.has_called = following, UNKNOWN, False
        return pushed

    def forget(self) -> None:
        self.instruction, self.returned = None, UNKNOWN
        self._slots.clear()

    def _effect(self, has_jumped: bool) -> int:
        assert self.instruction is not None
        return dis.stack_effect(self.instruction.opcode, self.instruction.arg, jump=has_jumped)

    def _end(self, done: dis.Instruction, following: dis.Instruction, frame: types.FrameType) -> list[Any]:
        name, before = done.opname, self._depth
        values = self._results(done, frame)
        self._depth += self._effect(done.opcode in dis.hasjrel and done.argval == following.offset)
        if name == "SWAP":
            other = before - done.argval + 1
            self._slots[before], self._slots[other] = self.top(done.argval - 1), self.top()
            return []
        if "LOAD" not in name and (name.startswith(_SINKS) or name.endswith(_SINKS_TOO)):
            return []
        first = min(before + (not name.startswith(_SPREADS)), self._depth)
        for n, slot in enumerate(range(self._depth, first - 1, -1)):
            self._slots[slot] = values[max(-1 - n, -len(values))]
        return values

    def _results(self, done: dis.Instruction, frame: types.FrameType) -> list[Any]:
        name, argument = done.opname, done.argval
        if "LOAD_FAST" in name or name == "LOAD_DEREF":
            names, variables = argument if isinstance(argument, tuple) else [argument], frame.f_locals
            return [variables.get(each, UNKNOWN) for each in names]
        if name == "LOAD_GLOBAL":
            return [frame.f_globals.get(argument, frame.f_builtins.get(argument, UNKNOWN))]
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return [argument]
        if name == "COPY":
            return [self.top(argument - 1)]
        if name == "PUSH_NULL":
            return [_NULL]
        if name in ("BEFORE_WITH", "LOAD_SPECIAL") and isinstance(self.top(), _LOCKS):
            return [FRESH]  # The block leaves the lock as it found it.
        if name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            return [FRESH]
        if name in _ATTRIBUTES and not self.has_called:
            return [_attribute(self.top(), argument)]
        if (name == "BINARY_SUBSCR" or done.argrepr == "[]") and not self.has_called:
            return [_item(self.top(1), self.top())]
        if name in CALLS:
            return [self._result_of(*self.call())]
        return [self.returned if name.startswith((*_ATTRIBUTES, "BINARY_", "UNARY_")) else UNKNOWN]

    def _result_of(self, function: Any, argument: Any) -> Any:
        makes_iterator = function is FRESH or inspect.isgeneratorfunction(function)
        if (makes_iterator and not self.has_called) or any(function is x for x in _ITERATORS):
            return FRESH
        if function is getattr and not self.has_called:
            name = self.second_argument()
            return _attribute(argument, name) if isinstance(name, str) else UNKNOWN
        return self.returned


@functools.lru_cache(1024)
def instructions_of(code: types.CodeType) -> dict[int, dis.Instruction]:
    """Gives the code's instructions by their offsets. An EXTENDED_ARG prefix stands for the instruction that
    it extends.
    """
    found: dict[int, dis.Instruction] = {}
    for each in reversed(list(dis.get_instructions(code))):
        found[each.offset] = found[each.offset + 2] if each.opname == "EXTENDED_ARG" else each
    return found


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN or owner is FRESH:
        return UNKNOWN
    stored = inspect.getattr_static(owner, name, UNKNOWN)
    if name == "__dict__" and isinstance(stored, types.GetSetDescriptorType):
        return vars(owner)
    is_bound = callable(stored) or isinstance(stored, staticmethod | classmethod | types.MemberDescriptorType)
    if is_bound and hasattr(type(stored), "__get__"):
        return getattr(owner, name, UNKNOWN)
    return UNKNOWN if hasattr(type(stored), "__get__") else stored


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict) and type(key) in (str, int, bool):
        return dict.get(container, key, UNKNOWN)
    if isinstance(container, list | tuple) and type(key) is int:
        return container[key]
    return UNKNOWN
