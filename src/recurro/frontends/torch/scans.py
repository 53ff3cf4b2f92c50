"""Records a cell's run along a sequence as one scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from recurro.errors import InputError, ModelError, RecurroError
from recurro.frontends.torch import standard
from recurro.frontends.torch.nests import constants, flatten, in_order_of, replacing, tensors_in
from recurro.frontends.torch.parts import rejoined, split
from recurro.frontends.torch.recorder import Recorder
from recurro.frontends.torch.sketch import ClosedGraph, Size, Term, dtype_of, hint_of, is_fixed, where

#: A state takes the dtypes that the cell returns for it, which settle within this many traces.
_MAX_TRACES = 4
_TENSORS = "tensors, alone or in tuples, lists or dicts"


@dataclass(frozen=True)
class CellLoop:
    """cell(x_t, state, *static) -> (y_t, state), along the first axis of `x`, or the second."""

    cell: Callable[..., Any]
    x: Any
    state: Any
    static: Sequence[Any] = ()
    lengths: torch.Tensor | None = None
    reverse: bool = False
    batch_first: bool = False

    @property
    def steps(self) -> Size:
        return tensors_in(self.x)[0].shape[self.batch_first]

    @property
    def batch(self) -> Size:
        return tensors_in(self.x)[0].shape[not self.batch_first]

    @property
    def sequences(self) -> list[torch.Tensor]:
        return [x.transpose(0, 1) if self.batch_first else x for x in tensors_in(self.x)]

    def step(self, current: list[torch.Tensor], state: list[torch.Tensor]) -> tuple[Any, Any]:
        x, given = replacing(self.x, current), replacing(self.state, state)
        return checked_results(given, call_cell(self.cell, x, given, self.static))

    def stacked(self, y: Any, stacks: list[torch.Tensor]) -> Any:
        return replacing(y, [x.transpose(0, 1) if self.batch_first and x.ndim > 1 else x for x in stacks])


def require_tensors(state: Any) -> None:
    if stray := _stray_type(state):
        raise InputError(
            f"state: expected {_TENSORS}, got a Python {stray}, which could not change from step to "
            "step. Make it a tensor, or pass it in static"
        )


def call_cell(cell: Callable[..., Any], x: Any, state: Any, static: Sequence[Any]) -> Any:
    try:
        return standard.step(cell, x, state, static)
    except Exception as error:
        if not isinstance(error, RecurroError):
            error.add_note(f"The cell was called with x_t of {_shown(x)} and a state of {_shown(state)}.")
        raise


class WideningError(ModelError):
    """A step has made a wider state than it was given, as only the first may."""


def checked_pair(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ModelError(f"the cell must return (y_t, state), but returned {_shown(returned)}")
    return returned[0], returned[1]


def checked_results(given: Any, returned: Any) -> tuple[Any, Any]:
    """What a cell returned for the state `given`, as y_t and a state with the keys in the same order."""
    if stray := _stray_type(checked_pair(returned)):
        raise ModelError(f"the cell must return {_TENSORS}, but returned a Python {stray}")
    last = in_order_of(given, returned[1])
    if [x.shape for x in tensors_in(given)] != [x.shape for x in tensors_in(last)]:
        shapes = f"was given {_shown(given)} and returned {_shown(last)}"
        error = WideningError if _widens(given, last) else ModelError
        raise error(f"the state must keep its shapes, but the cell {shapes}")
    return returned[0], last


def _widens(old: Any, new: Any) -> bool:
    """Whether each part of the old state is None, is empty, or can be broadcast to the new one's."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        narrow, wide = (list(map(hint_of, reversed(x.shape))) for x in (old, new))
        fits = all(n in (1, m) for n, m in zip(narrow, wide, strict=False))
        return 0 in narrow or (fits and len(narrow) <= len(wide))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_widens(x, new[key]) for key, x in old.items())
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(_widens, old, new))
    return old is None


@dataclass(frozen=True)
class _Carry:
    """How a state travels: in float32 if it has 16 bits, and with its batch first, as lengths need."""

    dtype: torch.dtype
    axis: int

    @staticmethod
    def of(state: torch.Tensor, batch: Size) -> "_Carry":
        return _Carry(state.dtype, batch_axis(state, batch))

    def packed(self, state: Term) -> Term:
        return _moved(state.to(dtype_of(self.dtype).computed_as), state.rank, self.axis, 0)

    def unpacked(self, recorder: Recorder, carry: Term, shape: Sequence[Size]) -> torch.Tensor:
        return recorder.tensor(_moved(carry, len(shape), 0, self.axis), shape, self.dtype)


def batch_axis(x: torch.Tensor, batch: Size) -> int:
    """The first that is known to be as long as the batch, or else the first of all."""
    same = [str(size) == str(batch) for size in x.shape]
    return same.index(True) if any(same) else 0


def _moved(x: Term, rank: int, axis: int, to: int) -> Term:
    others = [n for n in range(rank) if n != axis]
    return x if axis == to else x.transposed([*others[:to], axis, *others[to:]])


def record_loop(recorder: Recorder, loop: CellLoop) -> tuple[Any, Any]:
    """The outputs and the last state."""
    if not all(x.shape[loop.batch_first] == loop.steps for x in tensors_in(loop.x)):
        raise InputError(f"x: expected sequences of one length, got {_shown(loop.x)}")
    if loop.lengths is not None and loop.lengths.shape != (loop.batch,):
        raise InputError(
            f"lengths: expected one for each of {int(loop.batch)} rows, got {_shown(loop.lengths)}"
        )
    record = _once if is_fixed(loop.steps) and loop.steps == 1 and loop.lengths is None else _scan_of_parts
    return recorder.recur(
        tensors_in(loop.state),
        loop.steps,
        loop.reverse or loop.lengths is not None,
        lambda first: record(recorder, replace(loop, state=replacing(loop.state, first))),
    )


def _once(recorder: Recorder, loop: CellLoop) -> tuple[Any, Any]:
    y, state = loop.step([x[0].clone() for x in loop.sequences], [x.clone() for x in tensors_in(loop.state)])
    return loop.stacked(y, [x.unsqueeze(0) for x in tensors_in(y)]), state


class _Parts(CellLoop):
    """A loop with two real tensors for each complex one of another, whose `step` is its cell."""

    def step(self, current: list[torch.Tensor], state: list[torch.Tensor]) -> tuple[Any, Any]:
        y, following = self.cell(current, state)
        return y, following


class _TurnsComplexError(Exception):
    """Its arguments are the tensors of a next state, of which some were real before."""


def _scan_of_parts(recorder: Recorder, loop: CellLoop) -> tuple[Any, Any]:
    """Scans reals alone. A real state becomes complex beforehand, if the cell makes it so."""
    xs, first, returned = tensors_in(loop.x), tensors_in(loop.state), list[Any]()

    def step(current: list[torch.Tensor], state: list[torch.Tensor]) -> tuple[Any, Any]:
        returned[:] = loop.step(rejoined(current, xs), rejoined(state, first))
        yields, following = map(tensors_in, returned)
        changes = [new.is_complex() - old.is_complex() for old, new in zip(first, following, strict=True)]
        if -1 in changes:
            raise ModelError("the state must keep its dtypes, but the cell makes a complex tensor real")
        if any(changes):
            raise _TurnsComplexError(*following)
        return split(yields), split(following)

    parts = _Parts(step, split(xs), split(first), (), loop.lengths, loop.reverse, loop.batch_first)
    try:
        stacks, last = _scan(recorder, parts)
    except _TurnsComplexError as error:
        first = [x.to(y.dtype) if y.is_complex() else x for x, y in zip(first, error.args, strict=True)]
        return _scan_of_parts(recorder, replace(loop, state=replacing(loop.state, first)))
    y, state = returned
    return replacing(y, rejoined(stacks, tensors_in(y))), replacing(state, rejoined(last, first))


def _scan(recorder: Recorder, loop: CellLoop) -> tuple[Any, Any]:
    sequences, first, lengths = loop.sequences, tensors_in(loop.state), loop.lengths
    is_masked = recorder.exports and lengths is not None  # ONNX's Scan takes no lengths
    if lengths is not None:  # A cell that mixes rows, or looks up a table, would see the padding.
        inside = torch.arange(loop.steps).unsqueeze(1) < lengths
        sequences = [cleared(x, inside) for x in sequences]
    if is_masked:
        sequences, lengths = [*sequences, inside], None
    carries = [_Carry.of(x, loop.batch) for x in first]
    for _ in range(_MAX_TRACES):
        body, y, state = _body(recorder, loop, sequences, carries, is_masked)
        given, carries = carries, [_Carry.of(x, loop.batch) for x in tensors_in(state)]
        if given == carries:
            break
    else:
        raise ModelError("the state must keep its dtypes, but the cell changes them at every step")
    yields = tensors_in(y)
    with recorder.labelled("Recurrent"):
        packed = [carry.packed(recorder.term(x)) for carry, x in zip(carries, first, strict=True)]
        results = recorder.sketch.emit_region(
            "masked_scan",
            [None if lengths is None else recorder.term(lengths), *packed, *map(recorder.term, sequences)],
            [*(x.dtype for x in packed), *(dtype_of(x.dtype) for x in yields)],
            body,
            sequences=len(sequences),
            reverse=loop.reverse,
        )
        last = [
            c.unpacked(recorder, term, x.shape) for c, term, x in zip(carries, results, first, strict=False)
        ]
        stacks = [
            recorder.tensor(_moved(term, 1 + x.ndim, 1, 1 + _rows(loop, x)), (loop.steps, *x.shape), x.dtype)
            for term, x in zip(results[len(first) :], yields, strict=True)
        ]
    return loop.stacked(y, stacks), replacing(state, last)


def cleared(x: torch.Tensor, inside: torch.Tensor) -> torch.Tensor:
    """Zero where `inside` is false, if it has a step and a row as that has."""
    if x.ndim < 2 or str(x.shape[1]) != str(inside.shape[1]):
        return x
    return torch.where(inside.reshape(*inside.shape, *[1] * (x.ndim - 2)), x, x.new_zeros(()))


def _body(
    recorder: Recorder, loop: CellLoop, sequences: list[torch.Tensor], carries: list[_Carry], is_masked: bool
) -> tuple[ClosedGraph, Any, Any]:
    with recorder.sketch.region() as region:
        before = [region.input(dtype_of(carry.dtype).computed_as) for carry in carries]
        first = zip(carries, before, tensors_in(loop.state), strict=True)
        given = [carry.unpacked(recorder, term, x.shape) for carry, term, x in first]
        current = [recorder.tensor(region.input(dtype_of(x.dtype)), x.shape[1:], x.dtype) for x in sequences]
        running = recorder.term(current.pop()) if is_masked else None
        y, state = loop.step(current, given)
        following, yields = tensors_in(state), tensors_in(y)
        if loop.lengths is not None:
            _require_rows(loop, [*following, *yields])
        after = [carry.packed(recorder.term(x)) for carry, x in zip(carries, following, strict=True)]
        stored = (_moved(recorder.term(x).to(dtype_of(x.dtype)), x.ndim, _rows(loop, x), 0) for x in yields)
        results = [*after, *stored]
        if running is not None:
            kept = zip([*following, *yields], results, [*before, *[0] * len(yields)], strict=True)
            results = [where(running.unsqueezed(*range(1, x.ndim)), new, old) for x, new, old in kept]
        return region.close(results), y, state


def _rows(loop: CellLoop, y: torch.Tensor) -> int:
    """The axis of a yield that must come first."""
    return 0 if loop.lengths is None else batch_axis(y, loop.batch)


def _require_rows(loop: CellLoop, results: list[torch.Tensor]) -> None:
    batch = hint_of(loop.batch)
    for x in results:
        if not x.ndim or hint_of(x.shape[batch_axis(x, loop.batch)]) != batch:
            raise InputError(
                f"lengths: rows stop at different steps, so each tensor of y_t and of the state needs an "
                f"axis for the batch of {batch}, but one has shape {_shown(x)}"
            )


def _stray_type(given: Any) -> str | None:
    """The name of the type of the first thing in it that is neither a tensor, a container nor None."""
    strays = [type(x).__name__ for x in constants(flatten(given, [])) if x is not None]
    return strays[0] if strays else None


def _shown(given: Any) -> str:
    """With shapes in place of tensors."""
    return f"{replacing(given, [list(map(hint_of, x.shape)) for x in tensors_in(given)])!r:.200}"
