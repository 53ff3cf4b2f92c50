"""Checks that a run of a cell's Python follows a route that is known to have no effects.

A route is a list of marks: the id of the code of each frame that starts, and the offset of each instruction
that runs, in the user's code and in the standard library on its behalf.
"""

from __future__ import annotations

import dis
import functools
import gc
import re
import sys
import types
from collections.abc import Iterable
from typing import Any, Self, TypeAlias

from recurro.frontends.torch.lines import LIBRARY, STANDARD, origins

#: Routes that start alike. Each mark leads to the tree of those that may follow it. Keys that are not
#: numbers are free for notes on that place.
Tree: TypeAlias = dict[Any, Any]

#: A block is left by shuffles of the stack, three times None, and a call.
_LETTERS = dict.fromkeys(("NOP", "NOT_TAKEN", "SWAP", "POP_TOP", "PRECALL", "EXTENDED_ARG"), "s") | {
    "CALL": "c"
}
_EXIT = re.compile("s*nnns*c")


class Interrupted(BaseException):
    """The exception that stops a run which kernels may not stand for. It passes any `except Exception` of the
    cell's.

    Its message, if it has one, says what the cell did.
    """


class FirstStepDiffers(Interrupted):
    """The first step is unlike the second, but kernels may yet stand for all after it."""


def grown(tree: Tree, marks: Iterable[int]) -> Tree:
    """Adds a route to `tree`, and gives the place where it ends."""
    for mark in marks:
        tree = tree.setdefault(mark, {})
    return tree


class Watch:
    """A context in which `_start` hears of each frame that starts, as a function of `sys.settrace` does."""

    def __init__(self) -> None:
        #: It is raised again at the end, in case the cell has caught it.
        self.interruption: tuple[str, ...] | None = None
        self._collects = False
        self._outer: Any = None

    def __enter__(self) -> Self:
        self._collects = gc.isenabled()
        if self._collects:  # Finalizers would turn up on the route.
            gc.disable()
        self._begin()
        return self

    def __exit__(self, *_: Any) -> None:
        self._finish()
        if self._collects:
            gc.enable()
        if self.interruption is not None:
            raise Interrupted(*self.interruption)

    def interrupted(self, *reason: str) -> Interrupted:
        if self.interruption is None:
            self.interruption = reason
        return Interrupted(*reason)

    def let_go(self) -> None:
        """Stops referring to the objects that the run made for itself."""

    def _start(self, frame: types.FrameType, event: str, _: Any) -> Any:
        raise NotImplementedError

    def _begin(self) -> None:
        self._outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events until one frame has asked.
        sys.settrace(self._start)

    def _finish(self) -> None:
        sys.settrace(self._outer)


class Route(Watch):
    """A watch that interrupts the run at the first mark that is not in the `tree` of known routes."""

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        #: How far the run has come. If it has left the tree, `fork` is where, and `stray` is the mark.
        self.place = tree
        self.fork: Tree | None = None
        self.stray: int | None = None

    def _start(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if origins[frame.f_code.co_filename] is LIBRARY or not is_watched(frame):
            return None
        self._pass(id(frame.f_code), None)
        return followed(frame, self._step)

    def _step(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event == "opcode":
            try:
                self.place = self.place[frame.f_lasti]
            except KeyError:
                self._pass(frame.f_lasti, frame.f_code)

    def _pass(self, mark: int, code: types.CodeType | None) -> None:
        """Moves on by one `mark`: an offset in `code`, or without that, the id of a code object
        that starts.
        """
        if mark in self.place:
            self.place = self.place[mark]
            return
        if self.interruption is None:
            self.fork, self.stray, self.place = self.place, mark, {}
            self.interruption = ()
        if code is None or mark not in exits_of(code):
            raise Interrupted


@functools.lru_cache(1024)
def exits_of(code: types.CodeType) -> frozenset[int]:
    """Gives the offsets between a `with` block's end and its `__exit__`, which an exception there
    would skip.
    """
    instructions = list(dis.get_instructions(code))
    letters = "".join(
        "n" if x.opname == "LOAD_CONST" and x.argval is None else _LETTERS.get(x.opname, "-")
        for x in instructions
    )
    return frozenset(
        x.offset for run in _EXIT.finditer(letters) for x in instructions[run.start() : run.end()]
    )


def origin_of(frame: types.FrameType) -> str:
    if frame.f_code.co_filename != "<string>":
        return origins[frame.f_code.co_filename]
    # The methods of a dataclass or a named tuple have no file.
    is_tuple = frame.f_globals.get("__name__", "").startswith("namedtuple_")
    return STANDARD if is_tuple else origins[frame.f_globals.get("__file__") or "<string>"]


def is_watched(frame: types.FrameType) -> bool:
    """Tells whether a frame belongs to the route: it runs the user's code, or the standard library's on its
    behalf.
    """
    origin, caller = origin_of(frame), frame.f_back
    if origin is STANDARD:
        return caller is not None and caller.f_trace_opcodes and caller.f_trace is not None
    return origin is not LIBRARY


def followed(frame: types.FrameType, tracer: Any) -> Any:
    frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = tracer, False, True
    return tracer
