"""Watches a module's Python while it is exported, which runs it on fake tensors and a cell for one step."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from recurro.errors import UnsupportedError
from recurro.frontends.torch import standard
from recurro.frontends.torch.effects.watcher import Effects
from recurro.frontends.torch.nests import replacing, tensors_in
from recurro.frontends.torch.recorder import Recorder
from recurro.frontends.torch.scans import CellLoop, record_loop
from recurro.frontends.torch.sketch import are_alike


class _Export(threading.local):
    effects: Effects


_export = _Export()


@contextlib.contextmanager
def taken_back() -> Iterator[None]:
    """Puts back what the Python inside writes, so that it leaves no fake tensor behind."""
    effects = _export.effects = Effects()
    try:
        with effects:
            yield
    finally:
        del _export.effects
        effects.let_go()
        effects.undo()


def record_checked(recorder: Recorder, loop: CellLoop) -> tuple[Any, Any]:
    """As `record_loop`. The file serves any length, so it refuses a cell whose later steps might differ."""

    def watched(x: Any, state: Any, static: Any) -> tuple[Any, str | None]:
        outer, effects = _export.effects, Effects()
        try:
            with effects:
                results = standard.step(loop.cell, x, state, static)
        finally:
            effects.let_go()
            outer.journal.notes = effects.journal.notes | outer.journal.notes
            outer.caches = effects.caches | outer.caches
        counts = any(note.counts() for note in effects.journal.notes.values())
        effect = effects.verdict().effect
        if counts or effects.unseen:
            raise _refusal(effect)
        return results, effect

    def cell(x: Any, state: Any, *static: Any) -> Any:
        spare = replacing((x, state), [y.clone() for y in tensors_in((x, state))])
        results, effect = watched(x, state, static)
        if effect is not None:
            first = [recorder.term(y).value for y in tensors_in(results)]
            results, _ = watched(spare[0], spare[1], static)
            second, known = [recorder.term(y).value for y in tensors_in(results)], set[Any]()
            if len(first) != len(second) or not all(
                are_alike(*x, known) for x in zip(first, second, strict=True)
            ):
                raise _refusal(effect)
        return results

    return record_loop(recorder, replace(loop, cell=cell))


def _refusal(effect: str | None) -> UnsupportedError:
    return UnsupportedError(f"cannot export {effect}: keep what changes in the state")
