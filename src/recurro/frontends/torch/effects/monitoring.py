"""Follows a cell's route through `sys.monitoring`, on Python 3.12 only.

There, `sys.settrace` rewrites every instruction of every function that runs afterwards, both when it is
turned on and off. That costs more than a rehearsal does. This has only the cell's own code rewritten. Later
Pythons do so themselves, and send `sys.settrace` no more instructions of code that another tool has dropped.
"""

import sys
import threading
import types
from typing import Any

from recurro.frontends.torch.effects.routes import Route, Tree, origin_of
from recurro.frontends.torch.lines import LIBRARY, STANDARD, origins

_MONITORING: Any = vars(sys)["monitoring"] if sys.version_info[:2] == (3, 12) else None
#: The other numbers are meant for debuggers, coverage tools, profilers and optimisers.
_TOOL, _NAME = 4, "recurro"
_in_use = threading.Lock()


class _MonitoredRoute(Route):
    """A `Route` that gets its events from `sys.monitoring`.

    The events come from all threads, so only one thread at a time can use them. The others use
    `sys.settrace`.
    """

    def _begin(self) -> None:
        self._thread: int | None = None
        self._codes: list[types.CodeType] = []
        self._is_monitored = _in_use.acquire(blocking=False)
        if not self._is_monitored:
            super()._begin()
            return
        events = _MONITORING.events
        _MONITORING.register_callback(_TOOL, events.INSTRUCTION, self._on_instruction)
        _MONITORING.register_callback(_TOOL, events.PY_START, self._on_start)
        _MONITORING.register_callback(_TOOL, events.PY_RESUME, self._on_start)
        _MONITORING.register_callback(_TOOL, events.PY_THROW, self._on_throw)
        self._thread = threading.get_ident()
        _MONITORING.set_events(_TOOL, events.PY_START | events.PY_RESUME | events.PY_THROW)

    def _finish(self) -> None:
        if not self._is_monitored:
            super()._finish()
            return
        try:
            self._thread = None
            _MONITORING.set_events(_TOOL, 0)
            for code in self._codes:
                _MONITORING.set_local_events(_TOOL, code, 0)
        finally:
            _in_use.release()

    def _on_start(self, code: types.CodeType, _: int) -> Any:
        if origins[code.co_filename] is LIBRARY:
            return _MONITORING.DISABLE
        self._enter(sys._getframe(1))
        return None

    def _on_throw(self, *_: Any) -> None:
        self._enter(sys._getframe(1))

    def _enter(self, frame: types.FrameType) -> None:
        if self._thread == threading.get_ident() and _is_watched(frame):
            self._pass(id(frame.f_code), None)
            self._codes.append(frame.f_code)
            _MONITORING.set_local_events(_TOOL, frame.f_code, _MONITORING.events.INSTRUCTION)

    def _on_instruction(self, code: types.CodeType, offset: int) -> None:
        is_shared = origins[code.co_filename] is STANDARD  # torch may call the same function.
        if self._thread == threading.get_ident() and (not is_shared or _is_watched(sys._getframe(1))):
            self._pass(offset, code)

    def _pass(self, mark: int, code: types.CodeType | None) -> None:
        if (place := self.place.get(mark)) is not None:
            self.place = place
            return
        # As with `sys.settrace`, an interruption ends the watch, so that the cell's handlers can run.
        thread, self._thread = self._thread, None
        super()._pass(mark, code)
        self._thread = thread


def _is_watched(frame: types.FrameType | None) -> bool:
    while frame is not None and origin_of(frame) is STANDARD:
        frame = frame.f_back
    return frame is not None and origin_of(frame) is not LIBRARY


def route_through(tree: Tree) -> Route:
    """Makes the cheapest kind of `Route` that this Python has."""
    if _MONITORING is not None and _MONITORING.get_tool(_TOOL) is None:
        with _in_use:
            if _MONITORING.get_tool(_TOOL) is None:
                _MONITORING.use_tool_id(_TOOL, _NAME)
    is_ours = _MONITORING is not None and _MONITORING.get_tool(_TOOL) == _NAME
    return _MonitoredRoute(tree) if is_ours else Route(tree)
