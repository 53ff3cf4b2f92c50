"""The frames of a recording or of a pool's tick: checks them, and runs them in one lifted call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurro.api.arrays import as_array, require_dict, show_shape
from recurro.api.core import ModelCore
from recurro.api.streaming.frame_forms import FrameForm
from recurro.api.streaming.padding import first_frames, padded
from recurro.api.streaming.states import Shapes, States
from recurro.compiler.segments.lifts import Across
from recurro.compiler.transfers import copied, is_on_gpu, on_host
from recurro.errors import InputError
from recurro.ir.dtype import Array
from recurro.printable import printable
from recurro.runtime.executable import CHECKED_STREAM

#: Frames that lie in another order than executables take are copied about this many bytes at a time.
_PIECE_BYTES = 1 << 22


class Frames:
    """Making one checks the feeds. That is quick if they have the form `last`."""

    def __init__(
        self,
        core: ModelCore,
        states: States,
        across: Across,
        frames: Mapping[str, Any],
        fixed: Mapping[str, Any] | None,
        last: FrameForm | None,
    ) -> None:
        fixed = {} if fixed is None else fixed
        if type(frames) is not dict or type(fixed) is not dict:
            require_dict("frames", frames)
            require_dict("fixed", fixed)
        if not frames:
            raise InputError("frames: expected at least one input with a leading axis of frames, got none")
        self._core, self._states, self._feeds = core, states, {**frames, **fixed}
        feeds, form, self._is_on_gpu = self._feeds, list[object](), False
        if len(feeds) < len(frames) + len(fixed):
            name = next(name for name in frames if name in fixed)
            raise InputError(f"input {name!r} is among both the frames and the fixed inputs")
        for name, x in feeds.items():
            if type(x) is not np.ndarray and x is not None and not isinstance(x, list | tuple):
                feeds[name] = x = as_array(f"input {name!r}", x, None, core.has_gpu)
                self._is_on_gpu |= is_on_gpu(x)
            form.append(
                (name, x.dtype, len(x.shape), x.shape[name in frames :]) if _is_ready(x) else object()
            )
        if last is None or last.key != form:
            last = FrameForm(core, states, across, frames.keys(), feeds, form)
        self.form = last
        lengths = {name: feeds[name].shape[0] for name in frames}
        self.count: int = min(lengths.values())
        if self.count != max(lengths.values()):
            raise InputError(f"frames: expected as many for each input, got {lengths}")

    def starts(self, held: Shapes) -> list[Shapes]:
        """The shapes that the states and contexts which are not held may have, the likeliest first."""
        return self.form.starts(held)

    def run(self, held: Mapping[str, Any], rows: Sequence[Any] = ()) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs, and the new states. Raises an UnsupportedError if the model cannot be lifted.

        With `rows` to read and to write, the states are tables. On a GPU there may be more rows than frames.
        Outputs lie where the feeds do.
        """
        form, feeds, count = self.form, self._feeds, self.count
        if not count:
            feeds = feeds | {
                name: np.zeros((1, *form.shapes[name]), feeds[name].dtype) for name in form.framed
            }
            rows = [np.zeros(1, np.int64) for _ in rows]
        inputs = [feeds[name] if name in feeds else held.get(name) for name in form.inputs]
        inputs += [held[name] for name in self._states.context]
        code = form.code([*inputs, *(x[: count or 1] for x in rows)], held)
        inputs += rows
        if count and rows and len(rows[0]) > count:
            count, gpu = len(rows[0]), self._core.gpu
            assert gpu is not None
            for n in form.lift.frames:
                inputs[n] = padded(inputs[n], count, gpu)
        out: list[Any] = [None] * (len(code.frames) + len(held))
        for name in held if rows else ():
            out[form.following[name]] = held[name]
        for n, shape, dtype in () if count and self._is_on_gpu else code.frames.values():
            out[n] = np.empty((count, *shape), dtype)
        if not count:
            return {name: self._beside_feeds(out[n]) for name, (n, _, _) in code.frames.items()}, dict(held)
        results = code.executable.run(inputs, {**code.sizes, code.counted: count}, out, CHECKED_STREAM)
        outputs = {name: results[n] for name, (n, _, _) in code.frames.items()}
        if count > self.count:
            outputs = {name: first_frames(y, self.count) for name, y in outputs.items()}
        return outputs, {name: results[n] for name, n in form.following.items()}

    def one_by_one(
        self, push: Callable[[int, dict[str, Any]], Mapping[str, Any]], reason: Exception
    ) -> dict[str, Any]:
        """The outputs of push(n, the feeds of frame n), stacked. For a model that cannot be lifted."""
        feeds = {name: on_host(x, None) for name, x in self._feeds.items()}
        if not self.count:
            raise InputError(f"frames: expected at least one, since they run one at a time: {reason}")
        stacks: dict[str, Array] = {}
        for n in range(self.count):
            outputs = push(
                n, {name: x[n, ...] if name in self.form.framed else x for name, x in feeds.items()}
            )
            for name, result in outputs.items():
                if not isinstance(y := on_host(result, None), np.ndarray):
                    raise InputError(f"output {name!r} is not a tensor, so its frames cannot be stacked")
                put_in_stack(stacks, name, self.count, n, y[None])
        if self.form.runner.is_first_time(self.form.lift):
            warnings.warn(printable(f"the frames run one at a time, which is slow: {reason}"), stacklevel=5)
        return {name: self._beside_feeds(stack) for name, stack in stacks.items()}

    def _beside_feeds(self, array: Array) -> Any:
        return copied(array, self._core.gpu, None) if self._is_on_gpu else array


def put_in_stack(stacks: dict[str, Array], name: str, count: int, start: int, frames: Array) -> None:
    """The first frames make that output's stack, for `count` in all."""
    if not start:
        stacks[name] = np.empty((count, *frames.shape[1:]), frames.dtype)
    if frames.shape[1:] != stacks[name].shape[1:]:
        shapes = f"{show_shape(stacks[name].shape[1:])}, and then {show_shape(frames.shape[1:])}"
        raise InputError(f"output {name!r} has shape {shapes}, so its frames cannot be stacked")
    stacks[name][start : start + len(frames)] = frames


def piece_length(frames: Any) -> int | None:
    """The frames to take at a time, if all at once would need a large copy, as overlapping windows do."""
    arrays = list(frames.values()) if isinstance(frames, Mapping) else []
    if not all(isinstance(x, np.ndarray) and x.ndim and len(x) == len(arrays[0]) for x in arrays):
        return None
    size = sum(x.nbytes for x in arrays if not _is_ready(x))
    return len(arrays[0]) * _PIECE_BYTES // size or 1 if size > _PIECE_BYTES and len(arrays[0]) > 1 else None


def _is_ready(x: Any) -> bool:
    """Whether checking it would leave it as it is."""
    if type(x) is np.ndarray:
        return bool(
            x.flags.c_contiguous and x.flags.aligned and x.dtype.isnative and x.dtype.kind not in "UT"
        )
    return hasattr(x, "address")
